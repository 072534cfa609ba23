"""A convolution's gradients as matrix products and ordinary NHWC convolutions, which a CPU is fast at."""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from codec.nn.kernels import cpu_forms, platforms
from codec.nn.kernels.geometry import Geometry, nhwc

_BAND_VALUES = 1 << 16
"""XLA reads a convolution's whole kernel again for every few outputs. A kernel of this size stays in a core's cache."""


def gradients(geometry: Geometry, x: Array, kernel: Array, cotangent: Array) -> tuple[Array, Array]:
    return _input_gradient(geometry, x, kernel, cotangent), _kernel_gradient(geometry, x, kernel, cotangent)


def _fold(x: Array, kernel: Array, steps: int, geometry: Geometry) -> tuple[Array, Array, Geometry, int]:
    """The same convolution with its stride moved into the channels, and how many zero taps now lead the kernel."""
    stride, (vertical, (left, _)) = geometry.stride, geometry.padding
    rows, taps, inputs, outputs = kernel.shape
    lead = -left % stride
    kernel = jnp.pad(kernel, ((0, 0), (lead, -(lead + taps) % stride), (0, 0), (0, 0)))
    kernel = kernel.reshape(rows, -1, stride * inputs, outputs)
    x = jnp.pad(x, ((0, 0), (0, 0), (0, -x.shape[2] % stride), (0, 0)))
    x = x.reshape(*x.shape[:2], -1, stride * inputs)
    left = (left + lead) // stride
    right = steps + (kernel.shape[1] - 1) * geometry.dilation[1] - x.shape[2] - left
    return x, kernel, Geometry(1, geometry.dilation, (vertical, (left, right))), lead


def _input_gradient(geometry: Geometry, x: Array, kernel: Array, cotangent: Array) -> Array:
    _, kernel, (_, dilation, padding), _ = _fold(x, kernel, cotangent.shape[2], geometry)
    rest = _remaining(_reach(kernel, dilation), padding)
    gradient = cpu_forms.convolve(cotangent, kernel[::-1, ::-1].swapaxes(2, 3), Geometry(1, dilation, rest))
    return gradient.reshape(*x.shape[:2], -1, x.shape[3])[:, :, : x.shape[2]]


def _kernel_gradient(geometry: Geometry, x: Array, kernel: Array, cotangent: Array) -> Array:
    x, folded, (_, dilation, padding), lead = _fold(x, kernel, cotangent.shape[2], geometry)
    reach = _reach(folded, dilation)
    if reach[0] == 0 and padding[0] == (0, 0):
        # One row of taps: a matrix product for each.
        (left, right), zero = padding[1], jnp.zeros((), cotangent.dtype)
        shifts = [(start - left, reach[1] - start - right, 0) for start in range(0, reach[1] + 1, dilation[1])]
        moved = (lax.pad(cotangent, zero, ((0, 0, 0), (0, 0, 0), shift, (0, 0, 0))) for shift in shifts)
        gradient = jnp.stack([jnp.einsum("bhwi,bhwo->io", x, part) for part in moved])
    elif x.shape[3] >= cotangent.shape[3]:
        gradient = _correlate(cotangent, x, dilation, _remaining(reach, padding))[::-1, ::-1].swapaxes(2, 3)
    else:
        gradient = _correlate(x, cotangent, dilation, padding)
    rows, taps, inputs, outputs = kernel.shape
    return gradient.reshape(rows, -1, inputs, outputs)[:, lead : lead + taps]


def _correlate(first: Array, second: Array, strides: tuple[int, int], padding: tuple) -> Array:
    """[rows, taps, first's channels, second's]. It is fastest if `second`, which acts as the kernel, has more."""
    # The examples lie below one another, with zeros between.
    height = max(first.shape[1], second.shape[1]) + max(padding[0])
    image, kernel = (
        jnp.pad(x, ((0, 0), (0, height - x.shape[1]), (0, 0), (0, 0))).reshape(-1, *x.shape[2:])
        for x in (first, second)
    )
    above, below = padding[0][0], padding[0][1] + first.shape[1] - second.shape[1]
    left, right = padding[1]
    bands = math.ceil(kernel.size / _BAND_VALUES) if _bands_are_faster() else 1
    rows = math.ceil(len(kernel) / bands)
    spare, zero = -len(kernel) % rows, jnp.zeros((), image.dtype)
    image = lax.pad(image, zero, ((above, below + spare, 0), (left, right, 0), (0, 0, 0)))
    kernel = jnp.pad(kernel, ((0, spare), (0, 0), (0, 0)))

    def of_band(start: Array | int) -> Array:
        """Each channel of the image is convolved with these rows of the kernel."""
        channels = jnp.moveaxis(lax.dynamic_slice_in_dim(image, start, above + rows + below), 2, 0)
        band = lax.dynamic_slice_in_dim(kernel, start, rows)
        part = nhwc(channels[..., None], band[:, :, None], strides, ((0, 0), (0, 0)), (1, 1))
        return part.astype(jnp.promote_types(part.dtype, jnp.float32))

    if rows == len(kernel):
        total = of_band(0)
    else:
        nothing = jnp.zeros_like(jax.eval_shape(of_band, 0))
        total = lax.fori_loop(0, len(kernel) // rows, lambda index, sum_: sum_ + of_band(index * rows), nothing)
    return jnp.moveaxis(total, 0, 2).astype(first.dtype)


def _bands_are_faster() -> bool:
    """Bands shorten a training step by 5% on a Xeon, and lengthen it by 10% on an EPYC.

    The processes of one run must compile the same program, and their processors may differ.
    """
    return platforms.cpu_is_intels() and jax.process_count() == 1


def _reach(kernel: Array, dilation: tuple[int, int]) -> list[int]:
    return [(size - 1) * rate for size, rate in zip(kernel.shape[:2], dilation, strict=True)]


def _remaining(reach: list[int], padding: tuple) -> tuple:
    """The padding of the convolution that runs the other way."""
    return tuple((span - low, span - high) for span, (low, high) in zip(reach, padding, strict=True))
