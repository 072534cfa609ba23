"""What makes a mean over microbatches and data shards precise and quick: float32 sums, and few collectives."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from parallel.pytrees import PyTree

SMALL_ARRAY = 1 << 18
"""Arrays of fewer values travel as one. XLA would join them too, but on a GPU unpacks each with a kernel of its own."""


def upcast(tree: PyTree) -> PyTree:
    """Convert floats narrower than 32 bits to float32. A bfloat16 sum of equal terms stops growing at about 256."""

    def upcast_leaf(leaf: jax.Array) -> jax.Array:
        narrow = jnp.issubdtype(leaf.dtype, jnp.floating) and leaf.dtype.itemsize < 4
        return leaf.astype(jnp.float32) if narrow else leaf

    return jax.tree.map(upcast_leaf, tree)


def map_joining_small(collective: Callable[[jax.Array], jax.Array], tree: PyTree) -> PyTree:
    """Apply an elementwise collective to every leaf, with a single call for all the small float32 leaves."""
    leaves, structure = jax.tree.flatten(tree)
    small = {index: leaf for index, leaf in enumerate(leaves) if leaf.dtype == jnp.float32 and leaf.size < SMALL_ARRAY}
    joined, split = ravel_pytree(small)
    small = split(collective(joined))
    results = [small[index] if index in small else collective(leaf) for index, leaf in enumerate(leaves)]
    return jax.tree.unflatten(structure, results)
