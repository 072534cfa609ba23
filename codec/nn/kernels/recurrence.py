"""The matrix product in each step of a recurrent layer, which has few rows and the same kernel every time."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

_TRANSPOSED_ROWS = range(5, 17)
"""Above four rows, XLA on a CPU repacks a product's second operand in every step. The kernel then goes first."""


def product_with(kernel: Array, rows: int, precision: str | None) -> Callable[[Array, Array], Array]:
    """A function of `x` and `offset` that gives `x @ kernel + offset`. Call this before the loop."""
    # Without these barriers, XLA would undo the transposes.
    transposed = lax.optimization_barrier(kernel.T) if rows in _TRANSPOSED_ROWS else None

    def on_a_cpu(x: Array, offset: Array) -> Array:
        # A CPU is exact without being asked, and asking makes one row 19 times slower in JAX 0.12.2.
        if transposed is None:
            product = jnp.matmul(x, kernel, precision="default")
        else:
            product = lax.optimization_barrier(jnp.einsum("oi,bi->ob", transposed, x, precision="default")).T
        # If XLA fuses the loop's slicing of `offset` with what follows, it does not vectorise any of that.
        return lax.optimization_barrier(product + offset)

    def elsewhere(x: Array, offset: Array) -> Array:
        return jnp.matmul(x, kernel, precision=precision) + offset

    return lambda x, offset: lax.platform_dependent(x, offset, cpu=on_a_cpu, default=elsewhere)
