"""The one convolution that every layer calls, with gradients that stay fast on the CPU.

XLA's CPU backend is 30-100x slower on autodiff's own convolution layouts inside a scan, which is where
microbatches and pipeline stages run. Here both gradients are matrix products or ordinary NHWC convolutions.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float


class Geometry(NamedTuple):
    stride: int = 1
    """Along the width. A strided convolution has no dilation along the width."""
    dilation: tuple[int, int] = (1, 1)
    padding: tuple[tuple[int, int], tuple[int, int]] = ((0, 0), (0, 0))


def conv1d(
    x: Float[Array, "batch time inputs"],
    kernel: Float[Array, "taps inputs outputs"],
    stride: int = 1,
    dilation: int = 1,
    zeros: tuple[int, int] = (0, 0),
) -> Float[Array, "batch steps outputs"]:
    """With a stride, the length, the kernel and the `zeros` that pad each end are multiples of it."""
    batch, _, inputs = x.shape
    x = x.reshape(batch, -1, stride * inputs)
    kernel = kernel.reshape(-1, stride * inputs, kernel.shape[-1])
    if len(kernel) == 1 and not any(zeros):
        return x @ kernel[0]
    padding = (0, 0), (zeros[0] // stride, zeros[1] // stride)
    return conv2d(x[:, None], kernel[None], Geometry(1, (1, dilation), padding))[:, 0]


def conv2d(
    x: Float[Array, "batch height width inputs"], kernel: Float[Array, "rows taps inputs outputs"], geometry: Geometry
) -> Float[Array, "batch out_height out_width outputs"]:
    return _convolve(x, kernel, geometry)


def _plain(x: Array, kernel: Array, geometry: Geometry) -> Array:
    return _nhwc(x, kernel, (1, geometry.stride), geometry.padding, geometry.dilation)


def _nhwc(x: Array, kernel: Array, strides: tuple[int, int], padding: tuple, dilation: tuple[int, int]) -> Array:
    layout = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x, kernel, strides, padding, rhs_dilation=dilation, dimension_numbers=layout)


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
    gradient = _nhwc(cotangent, kernel[::-1, ::-1].swapaxes(2, 3), (1, 1), rest, dilation)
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
    # Each channel of `first` is an image, in which the examples lie below one another with zeros between.
    height = max(first.shape[1], second.shape[1]) + max(padding[0])
    tall = [jnp.pad(x, ((0, 0), (0, height - x.shape[1]), (0, 0), (0, 0))) for x in (first, second)]
    images = jnp.moveaxis(tall[0], 3, 0).reshape(first.shape[3], -1, first.shape[2], 1)
    vertical = padding[0][0], padding[0][1] + first.shape[1] - second.shape[1]
    kernel = tall[1].reshape(-1, second.shape[2], 1, second.shape[3])
    return jnp.moveaxis(_nhwc(images, kernel, strides, (vertical, padding[1]), (1, 1)), 0, 2)


def _reach(kernel: Array, dilation: tuple[int, int]) -> list[int]:
    return [(size - 1) * rate for size, rate in zip(kernel.shape[:2], dilation, strict=True)]


def _remaining(reach: list[int], padding: tuple) -> tuple:
    """The padding of the convolution that runs the other way."""
    return tuple((span - low, span - high) for span, (low, high) in zip(reach, padding, strict=True))


def _forward(x: Array, kernel: Array, geometry: Geometry) -> tuple[Array, tuple[Array, Array]]:
    return _plain(x, kernel, geometry), (x, kernel)


def _backward(geometry: Geometry, operands: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    def on_cpu(x: Array, kernel: Array, cotangent: Array) -> tuple[Array, Array]:
        return _input_gradient(geometry, x, kernel, cotangent), _kernel_gradient(geometry, x, kernel, cotangent)

    def elsewhere(x: Array, kernel: Array, cotangent: Array) -> tuple[Array, Array]:
        return jax.vjp(partial(_plain, geometry=geometry), x, kernel)[1](cotangent)

    return lax.platform_dependent(*operands, cotangent, cpu=on_cpu, default=elsewhere)


_convolve = jax.custom_vjp(_plain, nondiff_argnums=(2,))
_convolve.defvjp(_forward, _backward)
