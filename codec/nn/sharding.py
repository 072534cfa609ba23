"""Running code that knows no mesh on arrays that are sharded over explicit axes."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, auto_axes, use_abstract_mesh


def with_automatic_axes(apply: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Call a Flax `apply`, whose outputs have the batch as their first axis, and let the compiler place the rest.

    With explicit axes, JAX would ask how to shard each gather, scan and reshape on the way. The outputs are sharded
    along the batch as the inputs were, and mutated collections are replicated.
    """
    leaves, structure = jax.tree.flatten((arguments, options))
    arrays = {index: leaf for index, leaf in enumerate(leaves) if isinstance(leaf, jax.Array | np.ndarray)}
    shardings = [jax.typeof(array).sharding for array in arrays.values() if isinstance(array, jax.Array)]
    sharded = [sharding for sharding in shardings if sharding.mesh.explicit_axes and any(sharding.spec)]
    if not sharded:
        return apply(*arguments, **options)

    def call(arrays: dict[int, Any]) -> Any:
        arguments, options = jax.tree.unflatten(structure, [arrays.get(*item) for item in enumerate(leaves)])
        return apply(*arguments, **options)

    mesh = sharded[-1].mesh
    inputs = [leaf for leaf in jax.tree.leaves((arguments[1:], options)) if isinstance(leaf, jax.Array) and leaf.ndim]
    batch_axes = next((axes for leaf in inputs if (axes := jax.typeof(leaf).sharding.spec[0])), None)
    by_batch, replicated = NamedSharding(mesh, PartitionSpec(batch_axes)), NamedSharding(mesh, PartitionSpec())
    outputs = (by_batch, replicated) if options.get("mutable", False) is not False else by_batch
    with use_abstract_mesh(mesh):
        return auto_axes(call, out_sharding=outputs)(arrays)
