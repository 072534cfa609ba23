"""A convolution and its gradients as matrix products and ordinary NHWC convolutions, which a CPU is fast at."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from codec.nn.kernels.geometry import NHWC, Geometry, Padding, xla_convolution

_LARGE_KERNEL = 1 << 20
"""XLA's convolution reads its whole kernel again for every few outputs. Above this size a product is up to twice as
fast, although its input is copied once for each tap."""


def is_large(kernel: Array) -> bool:
    """Whether `as_one_product` is faster than XLA's convolution with this kernel."""
    return kernel.size > _LARGE_KERNEL


def as_one_product(x: Array, kernel: Array, geometry: Geometry) -> Array:
    """Convolve by one matrix product, with the input of each tap copied side by side into the channels (im2col)."""
    stride, (down, across), (vertical, sideways) = geometry
    rows, taps, _, outputs = kernel.shape
    x = lax.pad(x, jnp.zeros((), x.dtype), [(low, high, 0) for low, high in ((0, 0), vertical, sideways, (0, 0))])
    height, width = x.shape[1] - (rows - 1) * down, x.shape[2] - (taps - 1) * across
    patches = [
        x[:, top : top + height, left : left + width : stride]
        for top in range(0, rows * down, down)
        for left in range(0, taps * across, across)
    ]
    return jnp.concatenate(patches, axis=-1) @ kernel.reshape(-1, outputs)


def gradients(geometry: Geometry, x: Array, kernel: Array, cotangent: Array) -> tuple[Array, Array]:
    """The gradients of a convolution's input and kernel, given that of its output."""
    return _input_gradient(geometry, x, kernel, cotangent), _kernel_gradient(geometry, x, kernel, cotangent)


def _without_stride(x: Array, kernel: Array, steps: int, geometry: Geometry) -> tuple[Array, Array, Geometry, int]:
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
    _, kernel, (_, dilation, padding), _ = _without_stride(x, kernel, cotangent.shape[2], geometry)
    backwards = Geometry(1, dilation, _transposed_padding(_reach(kernel, dilation), padding))
    convolve = as_one_product if is_large(kernel) else xla_convolution
    gradient = convolve(cotangent, _transposed(kernel), backwards)
    return gradient.reshape(*x.shape[:2], -1, x.shape[3])[:, :, : x.shape[2]]


def _kernel_gradient(geometry: Geometry, x: Array, kernel: Array, cotangent: Array) -> Array:
    x, unstrided, (_, dilation, padding), lead = _without_stride(x, kernel, cotangent.shape[2], geometry)
    reach = _reach(unstrided, dilation)
    if reach[0] == 0 and padding[0] == (0, 0):
        # One row of taps: a matrix product for each.
        (left, right), zero = padding[1], jnp.zeros((), cotangent.dtype)
        shifts = [(start - left, reach[1] - start - right, 0) for start in range(0, reach[1] + 1, dilation[1])]
        moved = (lax.pad(cotangent, zero, ((0, 0, 0), (0, 0, 0), shift, (0, 0, 0))) for shift in shifts)
        gradient = jnp.stack([jnp.einsum("bhwi,bhwo->io", x, part) for part in moved])
    elif x.shape[3] >= cotangent.shape[3]:
        gradient = _transposed(_correlate(cotangent, x, dilation, _transposed_padding(reach, padding)))
    else:
        gradient = _correlate(x, cotangent, dilation, padding)
    rows, taps, inputs, outputs = kernel.shape
    return gradient.reshape(rows, -1, inputs, outputs)[:, lead : lead + taps]


def _correlate(first: Array, second: Array, strides: tuple[int, int], padding: Padding) -> Array:
    """Correlate each channel of one batch of images with each of another, and sum over the examples.

    Returns [rows, taps, first's channels, second's]. It is fastest if `second`, which acts as the kernel, has more.
    """
    # The examples lie below one another, with zeros between.
    height = max(first.shape[1], second.shape[1]) + max(padding[0])
    image, kernel = (
        jnp.pad(x, ((0, 0), (0, height - x.shape[1]), (0, 0), (0, 0))).reshape(-1, *x.shape[2:])
        for x in (first, second)
    )
    (above, below), (left, right) = padding
    below += first.shape[1] - second.shape[1]
    image = lax.pad(image, jnp.zeros((), image.dtype), ((above, below, 0), (left, right, 0), (0, 0, 0)))
    channels = jnp.moveaxis(image, 2, 0)[..., None]
    sums = lax.conv_general_dilated(channels, kernel[:, :, None], strides, "VALID", dimension_numbers=NHWC)
    return jnp.moveaxis(sums, 0, 2)


def _reach(kernel: Array, dilation: tuple[int, int]) -> list[int]:
    """The distance from a kernel's first tap to its last, along the height and the width."""
    return [(size - 1) * rate for size, rate in zip(kernel.shape[:2], dilation, strict=True)]


def _transposed(kernel: Array) -> Array:
    """The kernel of the convolution that runs the other way, from the outputs to the inputs."""
    return kernel[::-1, ::-1].swapaxes(2, 3)


def _transposed_padding(reach: list[int], padding: Padding) -> Padding:
    """The padding of the convolution that runs the other way."""
    (down, across), ((above, below), (left, right)) = reach, padding
    return (down - above, down - below), (across - left, across - right)
