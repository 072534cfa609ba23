"""ELU and the leaky ReLU, with gradients that keep as few arrays as they can."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from codec.nn.kernels import platforms

_SERIES_ABOVE = -1 / 16


@jax.custom_jvp
def elu(x: Array) -> Array:
    return _float32_elu(x) if x.dtype == jnp.float32 else jax.nn.elu(x)


@jax.jit  # so that layers of one shape share a trace
def _float32_elu(x: Array) -> Array:
    return platforms.choose(x, cpu=_without_expm1, gpu=jax.nn.elu)


def _without_expm1(x: Array) -> Array:
    """Half the cost of JAX's own on a CPU."""
    # XLA's expm1 evaluates both exp and tanh. Near zero, where exp(x) - 1 loses its digits, a series will do.
    series = x + x * x * (1 / 2 + x * (1 / 6 + x * (1 / 24)))
    return jnp.where(x > 0, x, jnp.where(x > _SERIES_ABOVE, series, jnp.exp(x) - 1))


@elu.defjvp
def _elu_slope(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """A CPU takes the slope from the output, which the next convolution keeps for its own gradient anyway.

    An accelerator takes it from the input. The output is then written only once, by the kernel that pads it.
    """
    y = elu(*primals)
    slope = platforms.choose(
        *primals, y, cpu=lambda x, y: jnp.where(y > 0, 1, y + 1), gpu=lambda x, y: jnp.exp(jnp.minimum(x, 0))
    )
    return y, tangents[0] * slope


def leaky_relu(x: Array, slope: float) -> Array:
    """`slope` must not be negative."""
    if platforms.wants_accelerator_gradients():
        return _leaky_relu_keeping_output(x, slope)
    return _leaky_relu(x, slope)


def _leaky_relu(x: Array, slope: float) -> Array:
    return jnp.where(x > 0, x, slope * x)


def _output_as_residual(x: Array, slope: float) -> tuple[Array, Array]:
    """The gradient needs only the output, which the next convolution keeps anyway."""
    y = _leaky_relu(x, slope)
    return y, y


def _gradient_from_output(slope: float, y: Array, cotangent: Array) -> tuple[Array]:
    return (jnp.where(y > 0, cotangent, slope * cotangent),)


_leaky_relu_keeping_output = jax.custom_vjp(_leaky_relu, nondiff_argnums=(1,))
_leaky_relu_keeping_output.defvjp(_output_as_residual, _gradient_from_output)
