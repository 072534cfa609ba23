"""Data shards that each keep a replica of a model, and only now and then sync."""

from collections import defaultdict
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh

from parallel.mesh import DATA, STAGE

REPLICA = "replica"


def mesh_of_replicas(mesh: Mesh) -> Mesh:
    """Return the same devices with the data shards on the axis `replica`, so that a mean over `data` stays local."""
    return Mesh(mesh.devices[:, None, :], (REPLICA, DATA, STAGE))


def average_replicas(tree: Any, rounded: bool) -> Any:
    """Inside `shard_map`, return the replicas' mean of each float and their maximum of anything else.

    All replicas get the same bits. With `rounded`, floats travel as bfloat16. Without it, a value on which the
    replicas agree already, such as a frozen weight, comes back exactly.
    """
    leaves, structure = jax.tree.flatten(tree)
    by_dtype = defaultdict(list)
    for index, leaf in enumerate(leaves):
        by_dtype[leaf.dtype].append(index)
    # One exchange for each dtype, since a slow link is slow to answer too.
    for dtype, indices in by_dtype.items():
        flat = jnp.concatenate([leaves[index].ravel() for index in indices])
        flat = _mean(flat, rounded) if jnp.issubdtype(dtype, jnp.floating) else lax.all_gather(flat, REPLICA).max(0)
        ends = np.cumsum([leaves[index].size for index in indices])
        for index, piece in zip(indices, jnp.split(flat, ends[:-1]), strict=True):
            leaves[index] = piece.reshape(leaves[index].shape)
    return jax.tree.unflatten(structure, leaves)


def _mean(flat: jax.Array, rounded: bool) -> jax.Array:
    """Each replica averages one slice and sends it to the others, which moves as many bytes as an all-reduce."""

    def sent(x: jax.Array) -> jax.Array:
        # As integers, since a compiler may upcast floats for a collective.
        return lax.bitcast_convert_type(x.astype(jnp.bfloat16), jnp.uint16) if rounded else x

    def received(x: jax.Array) -> jax.Array:
        return lax.bitcast_convert_type(x, jnp.bfloat16).astype(flat.dtype) if rounded else x

    count = lax.axis_size(REPLICA)
    slices = jnp.pad(flat, (0, -len(flat) % count)).reshape(count, -1)
    copies = received(lax.all_to_all(sent(slices), REPLICA, 0, 0))
    mean = copies[0] + (copies - copies[0]).mean(0)
    return received(lax.all_gather(sent(mean), REPLICA, tiled=True))[: len(flat)]
