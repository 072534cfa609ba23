"""The one convolution that every layer calls, in the form that each platform is fast at.

XLA's CPU backend is 30-100x slower on autodiff's own convolution layouts inside a scan, which is where
microbatches and pipeline stages run, so the CPU has gradients of its own. A TPU gets narrow layers in groups.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from codec.nn.kernels import cpu_gradients, platforms
from codec.nn.kernels.geometry import Geometry, nhwc

_GROUP = 4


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
    convolve = _value if platforms.wants_plain_gradients() else _convolve
    return convolve(x, kernel, geometry, platforms.current_precision())


def _plain(x: Array, kernel: Array, geometry: Geometry) -> Array:
    return nhwc(x, kernel, (1, geometry.stride), geometry.padding, geometry.dilation)


def _in_groups(x: Array, kernel: Array, geometry: Geometry) -> Array:
    """The same with neighbours along the width side by side in the channels, and zeros between their taps.

    A TPU pads channels to 128, so 32 would take four times their memory and a sixteenth of the matrix unit.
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


def _forms(kernel: Array, geometry: Geometry) -> tuple[Callable, Callable | None]:
    """The plain form, and the TPU's if it has one for this layer."""
    narrow = kernel.shape[0] > 1 and kernel.shape[3] * _GROUP <= 128 and geometry.dilation[1] == 1
    return partial(_plain, geometry=geometry), partial(_in_groups, geometry=geometry) if narrow else None


def _value(x: Array, kernel: Array, geometry: Geometry, precision: str | None) -> Array:
    plain, grouped = _forms(kernel, geometry)
    with jax.default_matmul_precision(precision):
        return platforms.choose(x, kernel, cpu=plain, gpu=plain, tpu=grouped)


def _forward(x: Array, kernel: Array, geometry: Geometry, precision: str | None) -> tuple[Array, tuple[Array, Array]]:
    return _value(x, kernel, geometry, precision), (x, kernel)


def _backward(
    geometry: Geometry, precision: str | None, operands: tuple[Array, Array], cotangent: Array
) -> tuple[Array, Array]:
    def by_autodiff(form: Callable, x: Array, kernel: Array, cotangent: Array) -> tuple[Array, Array]:
        return jax.vjp(form, x, kernel)[1](cotangent)

    plain, grouped = _forms(operands[1], geometry)
    with jax.default_matmul_precision(precision):
        return platforms.choose(
            *operands,
            cotangent,
            cpu=partial(cpu_gradients.gradients, geometry),
            gpu=partial(by_autodiff, plain),
            tpu=partial(by_autodiff, grouped) if grouped else None,
        )


_convolve = jax.custom_vjp(_value, nondiff_argnums=(2, 3))
_convolve.defvjp(_forward, _backward)
