"""How a kernel moves over a channels-last image."""

from typing import NamedTuple

from jax import lax
from jaxtyping import Array


class Geometry(NamedTuple):
    stride: int = 1
    """The stride along the width. A strided convolution has no dilation along the width."""
    dilation: tuple[int, int] = (1, 1)
    padding: tuple[tuple[int, int], tuple[int, int]] = ((0, 0), (0, 0))


def nhwc(x: Array, kernel: Array, strides: tuple[int, int], padding: tuple, dilation: tuple[int, int]) -> Array:
    layout = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x, kernel, strides, padding, rhs_dilation=dilation, dimension_numbers=layout)
