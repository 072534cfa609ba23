"""ELU, at half the cost of JAX's own on a CPU."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from codec.nn.kernels import platforms

_SERIES_ABOVE = -1 / 16


@jax.custom_jvp
def elu(x: Array) -> Array:
    return _by_platform(x) if x.dtype == jnp.float32 else jax.nn.elu(x)


@jax.jit  # so that layers of one shape share a trace
def _by_platform(x: Array) -> Array:
    return platforms.choose(x, cpu=_without_expm1, gpu=jax.nn.elu)


def _without_expm1(x: Array) -> Array:
    # XLA's expm1 evaluates both exp and tanh. Near zero, where exp(x) - 1 loses its digits, a series will do.
    series = x + x * x * (1 / 2 + x * (1 / 6 + x * (1 / 24)))
    return jnp.where(x > 0, x, jnp.where(x > _SERIES_ABOVE, series, jnp.exp(x) - 1))


@elu.defjvp
def _elu_slope(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """The slope is computed from the output, which the next convolution keeps for its own gradient anyway."""
    y = elu(*primals)
    return y, tangents[0] * jnp.where(y > 0, 1, y + 1)
