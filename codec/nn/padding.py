"""Padding along time as the PyTorch tools do it, also for rows that end before their buffer does."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

Signal = Float[Array, "batch _time _channels"]
Lengths = Int[Array, "batch"] | None
"""Where each row really ends. What lies beyond has no effect on what lies before."""


def within(x: Signal, lengths: Int[Array, "batch"]) -> Bool[Array, "batch _time 1"]:
    return (jnp.arange(x.shape[1]) < lengths[:, None])[..., None]


def pad(x: Signal, left: int, right: int, stride: int, reflect: bool, lengths: Lengths = None) -> Signal:
    """Add `left` and `right` steps, and on the right as many more as complete the last stride."""
    if lengths is not None:
        return jax.vmap(lambda row, length: _pad_row(row, length, left, right, stride, reflect))(x, lengths)
    length = x.shape[1]
    right += -length % stride
    if not reflect:
        return jnp.pad(x, ((0, 0), (left, right), (0, 0)))
    # A signal shorter than its padding is extended with zeros first. NumPy would reflect it repeatedly.
    x = jnp.pad(x, ((0, 0), (0, max(0, max(left, right) + 1 - length)), (0, 0)))
    return jnp.pad(x, ((0, 0), (left, right), (0, 0)), mode="reflect")[:, : left + length + right]


def _pad_row(row: Array, length: Array, left: int, right: int, stride: int, reflect: bool) -> Array:
    """One copy of the row, whose two edges are then written in place. Two separate writes would cost another copy."""
    padded = jnp.pad(row, ((left, right + -len(row) % stride), (0, 0)))
    extent = jnp.maximum(length, jnp.maximum(left, right + -length % stride) + 1)
    tail = min(right + stride - 1, len(padded))
    tail_start = jnp.minimum(left + length, len(padded) - tail)
    edges = jnp.concatenate([jnp.arange(left * reflect), tail_start + jnp.arange(tail)])
    positions = edges - left
    mirrored = jnp.where(positions < extent, jnp.abs(positions), 2 * (extent - 1) - positions)
    kept = (mirrored < length) & (reflect | (mirrored == positions))
    values = jnp.where(kept[:, None], jnp.take(padded, left + mirrored, axis=0, mode="clip"), 0)
    return padded.at[edges].set(values, mode="promise_in_bounds")
