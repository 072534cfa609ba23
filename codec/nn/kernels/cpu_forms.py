"""A convolution on a CPU: XLA's own for a small kernel, and a matrix product for a large one."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from codec.nn.kernels.geometry import Geometry, nhwc

_LARGE_KERNEL = 1 << 20
"""XLA's convolution reads its whole kernel again for every few outputs. Above this size a product is up to twice as
fast, although its input is copied once for each tap."""


def is_large(kernel: Array) -> bool:
    return kernel.size > _LARGE_KERNEL


def convolve(x: Array, kernel: Array, geometry: Geometry) -> Array:
    if is_large(kernel):
        return as_one_product(x, kernel, geometry)
    return nhwc(x, kernel, (1, geometry.stride), geometry.padding, geometry.dilation)


def as_one_product(x: Array, kernel: Array, geometry: Geometry) -> Array:
    """What each tap sees lies side by side in the channels."""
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
