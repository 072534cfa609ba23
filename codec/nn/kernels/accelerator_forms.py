"""Ways to write a convolution that give the same result, and that a GPU or a TPU runs faster."""

from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array

from codec.nn.kernels.geometry import Geometry, nhwc

Form = Callable[[Array, Array, Geometry], Array]
_GROUP = 4


def is_narrow(kernel: Array, geometry: Geometry) -> bool:
    """Whether `in_groups` can take this convolution, and gains by it."""
    return kernel.shape[0] > 1 and kernel.shape[3] * _GROUP <= 128 and geometry.dilation[1] == 1


def in_groups(x: Array, kernel: Array, geometry: Geometry) -> Array:
    """Puts neighbours along the width side by side in the channels, with zeros between their taps.

    Matrix units want 128 channels. A TPU even pads to that, so 32 would take four times their memory.
    """
    stride, dilation, (vertical, (left, right)) = geometry
    (rows, taps, inputs, outputs), width = kernel.shape, x.shape[2]
    steps, lead = (width + left + right - taps) // stride + 1, -left % _GROUP
    span = -(-(lead + taps + (_GROUP - 1) * stride) // _GROUP)
    starts = range(lead, lead + _GROUP * stride, stride)
    copies = [jnp.pad(kernel, ((0, 0), (start, span * _GROUP - taps - start), (0, 0), (0, 0))) for start in starts]
    kernel = jnp.concatenate(copies, axis=3).reshape(rows, span, _GROUP * inputs, _GROUP * outputs)
    x = jnp.pad(x, ((0, 0), (0, 0), (0, -width % _GROUP), (0, 0))).reshape(*x.shape[:2], -1, _GROUP * inputs)
    left = (left + lead) // _GROUP
    right = (steps - 1) // _GROUP * stride + span - left - x.shape[2]
    y = nhwc(x, kernel, (1, stride), (vertical, (left, right)), dilation)
    return y.reshape(*y.shape[:2], -1, outputs)[:, :, :steps]


def without_dilated_rows(form: Form, x: Array, kernel: Array, geometry: Geometry) -> Array:
    """With a dilation of d along the height, every d-th row makes an image of its own, which needs none.

    XLA does not recognise the kernel's gradient of a convolution that is both dilated and strided. It hands cuDNN an
    ordinary convolution with a kernel as large as the image, which is many times slower.
    """
    (rate, across), ((top, bottom), sides) = geometry.dilation, geometry.padding
    if rate == 1 or top % rate or bottom % rate:
        return form(x, kernel, geometry)
    batch, height, width, inputs = x.shape
    x = jnp.pad(x, ((0, 0), (0, -height % rate), (0, 0), (0, 0)))
    images = x.reshape(batch, -1, rate, width, inputs).swapaxes(1, 2).reshape(batch * rate, -1, width, inputs)
    y = form(images, kernel, Geometry(geometry.stride, (1, across), ((top // rate, bottom // rate), sides)))
    y = y.reshape(batch, rate, *y.shape[1:]).swapaxes(1, 2).reshape(batch, -1, *y.shape[2:])
    return y[:, : height + top + bottom - (len(kernel) - 1) * rate]
