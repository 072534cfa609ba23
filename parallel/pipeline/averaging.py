"""Summing over microbatches without losing precision, and averaging the sums over the data shards."""

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from parallel.collectives.groups import axis_group
from parallel.collectives.operations import all_reduce
from parallel.mesh import DATA
from parallel.pipeline.blocks import PyTree

SMALL_ARRAY = 1 << 18
"""Arrays of fewer values travel as one. XLA would join them too, but on a GPU unpacks each with a kernel of its own."""


def upcast(tree: PyTree) -> PyTree:
    """Convert floats narrower than 32 bits to float32. A bfloat16 sum of equal terms stops growing at about 256."""

    def widen_leaf(leaf: jax.Array) -> jax.Array:
        narrow = jnp.issubdtype(leaf.dtype, jnp.floating) and leaf.dtype.itemsize < 4
        return leaf.astype(jnp.float32) if narrow else leaf

    return jax.tree.map(widen_leaf, tree)


def average(totals: PyTree, like: PyTree, microbatches: int) -> PyTree:
    """Turn one device's sums over its microbatches into results for the global batch, inside `shard_map`.

    Floats are averaged and integers are summed. Each result is rounded once, to the dtype of its leaf in `like`.
    """

    def over_shards(total: jax.Array) -> jax.Array:
        if jnp.issubdtype(total.dtype, jnp.inexact):
            return all_reduce(total / microbatches, "mean", axis_group(DATA))
        return all_reduce(total, "sum", axis_group(DATA))

    leaves, structure = jax.tree.flatten(totals)
    small = {index: leaf for index, leaf in enumerate(leaves) if leaf.dtype == jnp.float32 and leaf.size < SMALL_ARRAY}
    joined, split = ravel_pytree(small)
    small = split(over_shards(joined))
    results = [small[index] if index in small else over_shards(leaf) for index, leaf in enumerate(leaves)]
    return jax.tree.map(
        lambda result, original: result.astype(original.dtype), jax.tree.unflatten(structure, results), like
    )
