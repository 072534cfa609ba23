"""Rearrangements of a convolution that give the same result, and that a GPU or a TPU runs faster.

XLA hands a kernel's gradient to cuDNN only if the convolution has no dilation, and its output is larger than its kernel
along every axis. Otherwise it runs an ordinary convolution with a kernel as large as the image, many times slower.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from codec.nn.kernels.geometry import Geometry, xla_convolution

_GROUP = 4
"""How many neighbours `_in_groups` puts side by side."""
_FEWEST_GROUPS = 8
"""In a narrower image, the zeros that complete the groups would be much of the work."""


class Convolution(NamedTuple):
    """A convolution that is yet to be run. A rearrangement only moves the values of `x`, and adds zeros to them."""

    x: Array
    kernel: Array
    bias: Array
    geometry: Geometry
    restore: Callable[[Array], Array] = lambda y: y
    """Undoes the rearrangements on the result."""

    def run(self) -> Array:
        """Convolve, add the bias, and `restore`. Only in that order does XLA fuse the bias into the convolution."""
        x, kernel, bias, geometry, restore = self
        stride, dilation, padding = geometry
        if len(kernel) == 1 and padding[0] == (0, 0):
            signals, layout = x.reshape(-1, *x.shape[2:]), ("NWC", "WIO", "NWC")
            y = lax.conv_general_dilated(signals, kernel[0], [stride], padding[1:], None, dilation[1:], layout) + bias
            return restore(y.reshape(*x.shape[:2], *y.shape[1:]))
        return restore(xla_convolution(x, kernel, geometry) + bias)


def rearranged(given: Convolution, platform: str) -> Convolution:
    """The same convolution in the shapes that suit the platform, `gpu` or `tpu`."""
    rows, _, _, outputs = given.kernel.shape
    stride, (down, across), ((top, bottom), _) = given.geometry
    if platform == "gpu" and rows == 1 and across > 1 and top == bottom == 0:
        return _in_lines(given)
    if platform == "gpu" and down > 1 and top % down == bottom % down == 0:
        given = _without_dilated_rows(given)
    wide = given.x.shape[2] >= _FEWEST_GROUPS * _GROUP * stride
    if rows > 1 and across == 1 and outputs * _GROUP <= 128 and (wide or platform == "tpu"):
        given = _in_groups(given)
    return given


def _in_groups(given: Convolution) -> Convolution:
    """Puts neighbours along the width side by side in the channels, with zeros between their taps.

    Matrix units want 128 channels. A TPU even pads to that, so 32 would take four times their memory.
    """
    x, kernel, bias, (stride, dilation, (vertical, (left, right))), _ = given
    (rows, taps, inputs, outputs), width = kernel.shape, x.shape[2]
    steps = (width + left + right - taps) // stride + 1
    lead = -left % _GROUP
    span = math.ceil((lead + taps + (_GROUP - 1) * stride) / _GROUP)  # The new kernel's width, in groups.
    starts = range(lead, lead + _GROUP * stride, stride)
    copies = [jnp.pad(kernel, ((0, 0), (start, span * _GROUP - taps - start), (0, 0), (0, 0))) for start in starts]
    # cuDNN adds equally many zeros on both sides, so the input gets the others.
    margin = (left + lead) // _GROUP
    groups = max((steps - 1) // _GROUP * stride + span - 2 * margin, math.ceil(width / _GROUP))
    return Convolution(
        jnp.pad(x, ((0, 0), (0, 0), (0, groups * _GROUP - width), (0, 0))).reshape(*x.shape[:2], groups, -1),
        jnp.concatenate(copies, axis=3).reshape(rows, span, _GROUP * inputs, _GROUP * outputs),
        jnp.tile(bias, _GROUP),
        Geometry(stride, dilation, (vertical, (margin, margin))),
        lambda y: given.restore(y.reshape(*y.shape[:2], -1, outputs)[:, :, :steps]),
    )


def _without_dilated_rows(given: Convolution) -> Convolution:
    """With a dilation of d along the height, every d-th row makes an image of its own, which needs none."""
    x, kernel, bias, (stride, (rate, across), ((top, bottom), sides)), _ = given
    batch, height, width, inputs = x.shape

    def restore(y: Array) -> Array:
        y = y.reshape(batch, rate, *y.shape[1:]).swapaxes(1, 2).reshape(batch, -1, *y.shape[2:])
        return given.restore(y[:, : height + top + bottom - (len(kernel) - 1) * rate])

    x = jnp.pad(x, ((0, 0), (0, -height % rate), (0, 0), (0, 0)))
    images = x.reshape(batch, -1, rate, width, inputs).swapaxes(1, 2).reshape(batch * rate, -1, width, inputs)
    geometry = Geometry(stride, (1, across), ((top // rate, bottom // rate), sides))
    return Convolution(images, kernel, bias, geometry, restore)


def _in_lines(given: Convolution) -> Convolution:
    """With a dilation of d, each row is laid out in lines of d steps. A kernel down the columns then needs none."""
    x, kernel, bias, (_, (_, rate), (_, (left, right))), _ = given
    batch, height, width, inputs = x.shape
    steps = width + left + right - (kernel.shape[1] - 1) * rate
    to_whole_lines = -(left + width + right) % rate
    x = jnp.pad(x, ((0, 0), (0, 0), (left, right + to_whole_lines), (0, 0)))
    return Convolution(
        x.reshape(batch * height, -1, rate, inputs),
        kernel.swapaxes(0, 1),
        bias,
        Geometry(),
        lambda y: given.restore(y.reshape(batch, height, -1, len(bias))[:, :, :steps]),
    )
