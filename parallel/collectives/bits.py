"""Moving arrays as unsigned integers, so that no backend can round, upcast or flush them on the way."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax


def move_exactly(move: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    """Return `move(x)`, bit for bit and differentiably. `move` may only select and copy, along leading axes."""
    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(move(jax.random.key_data(x)), impl=jax.random.key_impl(x))
    if jnp.issubdtype(x.dtype, jnp.complexfloating):
        return lax.complex(move_exactly(move, x.real), move_exactly(move, x.imag))
    if x.dtype == bool:
        return move(x.astype(jnp.uint8)).astype(bool)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return move(x)

    @jax.custom_jvp
    def as_bits(x: jax.Array) -> jax.Array:
        bits = lax.bitcast_convert_type(x, f"uint{8 * x.dtype.itemsize}")
        return lax.bitcast_convert_type(move(bits), x.dtype)

    as_bits.defjvp(lambda primals, tangents: (as_bits(*primals), move(*tangents)))
    return as_bits(x)
