"""Summing over microbatches without losing precision, and averaging the sums over the data shards."""

from typing import Any

import jax
import jax.numpy as jnp

from parallel.collectives.groups import axis_group
from parallel.collectives.operations import all_reduce
from parallel.mesh import DATA
from parallel.pipeline.blocks import PyTree


def widen(tree: PyTree) -> PyTree:
    """Convert floats narrower than 32 bits to float32. A bfloat16 sum of equal terms stops growing at about 256."""

    def widen_leaf(leaf: jax.Array) -> jax.Array:
        narrow = jnp.issubdtype(leaf.dtype, jnp.floating) and leaf.dtype.itemsize < 4
        return leaf.astype(jnp.float32) if narrow else leaf

    return jax.tree.map(widen_leaf, tree)


def average(totals: PyTree, like: PyTree, microbatches: int) -> PyTree:
    """Turn one device's sums over its microbatches into results for the global batch, inside `shard_map`.

    Floats are averaged and integers are summed. Each result is rounded once, to the dtype of its leaf in `like`.
    """

    def average_leaf(total: jax.Array, original: Any) -> jax.Array:
        if not jnp.issubdtype(total.dtype, jnp.inexact):
            return all_reduce(total, "sum", axis_group(DATA))
        mean = all_reduce(total / microbatches, "mean", axis_group(DATA))
        return mean if mean.dtype == original.dtype else mean.astype(original.dtype)

    return jax.tree.map(average_leaf, totals, like)
