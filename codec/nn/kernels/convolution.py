"""The one convolution that every layer calls, in the implementation that each platform is fast at.

XLA's CPU backend is 30-100x slower on autodiff's own convolution layouts inside a scan, which is where
microbatches and pipeline stages run, so the CPU has gradients of its own.
A training step that is traced for an accelerator gets the same sums in other shapes.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax.experimental.layout import Layout, with_layout_constraint
from jaxtyping import Array, Float

from codec.nn.kernels import cpu_convolution, platforms
from codec.nn.kernels.accelerator_convolution import Convolution, rearranged
from codec.nn.kernels.geometry import Geometry, xla_convolution

_FEW_STEPS = 16


def conv1d(
    x: Float[Array, "batch time inputs"],
    kernel: Float[Array, "taps inputs outputs"],
    stride: int = 1,
    dilation: int = 1,
    zeros: tuple[int, int] = (0, 0),
    streaming: bool = False,
    bias: Float[Array, "outputs"] | None = None,
) -> Float[Array, "batch steps outputs"]:
    """Convolve `x`, with `zeros` before and after it. Its length, the taps and the zeros are multiples of `stride`."""
    batch, _, inputs = x.shape
    x = x.reshape(batch, -1, stride * inputs)
    kernel = kernel.reshape(-1, stride * inputs, kernel.shape[-1])
    bias = _or_zeros(bias, kernel)
    if len(kernel) == 1 and not any(zeros):
        return x @ kernel[0] + bias
    steps = x.shape[1] - (len(kernel) - 1) * dilation
    geometry = Geometry(1, (1, dilation), ((0, 0), (zeros[0] // stride, zeros[1] // stride)))
    # On any platform, a convolution of a few steps would spend most of its time rearranging a large kernel.
    if streaming and batch * steps <= _FEW_STEPS and cpu_convolution.is_large(kernel):
        return cpu_convolution.as_one_product(x[:, None], kernel[None], geometry)[:, 0] + bias
    return conv2d(x[:, None], kernel[None], geometry, bias)[:, 0]


def conv2d(
    x: Float[Array, "batch height width inputs"],
    kernel: Float[Array, "rows taps inputs outputs"],
    geometry: Geometry,
    bias: Float[Array, "outputs"] | None = None,
) -> Float[Array, "batch out_height out_width outputs"]:
    return activate_and_convolve(lambda x: x, x, kernel, geometry, bias)[1]


def activate_and_convolve(
    activation: Callable[[Array], Array], x: Array, kernel: Array, geometry: Geometry, bias: Array | None
) -> tuple[Array, Array]:
    """The activated input, and its convolution. The activation must leave zeros as they are.

    On an accelerator the activated input is returned as the convolution reads it, reordered and with more zeros, so
    that it is stored only once.
    """
    bias, platform = _or_zeros(bias, kernel), platforms.forced()
    if platform in ("gpu", "tpu"):
        if platform == "gpu":
            kernel = _in_stored_order(kernel)
        convolution = rearranged(Convolution(x, kernel, bias, geometry), platform)
        x = activation(convolution.x)
        return x, convolution._replace(x=x).run()
    convolve = _convolve if platforms.wants_plain_gradients() else _with_own_gradients
    x = activation(x)
    return x, convolve(x, kernel, geometry, platforms.current_precision()) + bias


@jax.custom_jvp
def _in_stored_order(kernel: Array) -> Array:
    """Keeps cuDNN's order of axes from spreading from the gradient to the optimiser, which would transpose its moments.

    It acts only in a program that takes gradients, since one with a layout constraint cannot be exported.
    """
    return kernel


@_in_stored_order.defjvp
def _constrained(kernels: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    stored = Layout(major_to_minor=(0, 1, 2, 3))
    return with_layout_constraint(*kernels, stored), with_layout_constraint(*tangents, stored)


def _or_zeros(bias: Array | None, kernel: Array) -> Array:
    return jnp.zeros(kernel.shape[-1], kernel.dtype) if bias is None else bias.astype(kernel.dtype)


def _convolve(x: Array, kernel: Array, geometry: Geometry, precision: str | None) -> Array:
    plain = partial(xla_convolution, geometry=geometry)
    on_a_cpu = partial(cpu_convolution.as_one_product, geometry=geometry) if cpu_convolution.is_large(kernel) else plain
    with jax.default_matmul_precision(precision):
        return platforms.choose(x, kernel, cpu=on_a_cpu, gpu=plain)


def _forward(x: Array, kernel: Array, geometry: Geometry, precision: str | None) -> tuple[Array, tuple[Array, Array]]:
    return _convolve(x, kernel, geometry, precision), (x, kernel)


def _backward(
    geometry: Geometry, precision: str | None, operands: tuple[Array, Array], cotangent: Array
) -> tuple[Array, Array]:
    def by_autodiff(x: Array, kernel: Array, cotangent: Array) -> tuple[Array, Array]:
        return jax.vjp(partial(xla_convolution, geometry=geometry), x, kernel)[1](cotangent)

    on_a_cpu = partial(cpu_convolution.gradients, geometry)
    with jax.default_matmul_precision(precision):
        return platforms.choose(*operands, cotangent, cpu=on_a_cpu, gpu=by_autodiff)


_with_own_gradients = jax.custom_vjp(_convolve, nondiff_argnums=(2, 3))
_with_own_gradients.defvjp(_forward, _backward)
