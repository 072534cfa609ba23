"""How a kernel moves over a channels-last image."""

from typing import NamedTuple

from jax import lax
from jaxtyping import Array

NHWC = ("NHWC", "HWIO", "NHWC")
Padding = tuple[tuple[int, int], tuple[int, int]]
"""The zeros above and below an image, and those to its left and right."""


class Geometry(NamedTuple):
    stride: int = 1
    """The stride along the width. A strided convolution has no dilation along the width."""
    dilation: tuple[int, int] = (1, 1)
    padding: Padding = ((0, 0), (0, 0))


def xla_convolution(x: Array, kernel: Array, geometry: Geometry) -> Array:
    """XLA's own convolution, which every other implementation equals up to rounding."""
    stride, dilation, padding = geometry
    return lax.conv_general_dilated(x, kernel, (1, stride), padding, rhs_dilation=dilation, dimension_numbers=NHWC)
