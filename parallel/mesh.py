"""The data x stage mesh, and moving arrays between it and the host."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from parallel.checks import positive_integer
from parallel.errors import ParallelError

DATA, STAGE = "data", "stage"


def make_mesh(data: int | None = None, stages: int = 1, devices: Sequence[jax.Device] | None = None) -> Mesh:
    """Return a mesh of `data` x `stages` of the `devices`, with the axes `data` and `stage`.

    By default it chooses from all devices, and has as many data shards as they allow.
    """
    devices = jax.devices() if devices is None else list(devices)
    stages = positive_integer("stages", stages)
    data = max(1, len(devices) // stages) if data is None else positive_integer("data", data)
    if data * stages > len(devices):
        raise ParallelError(
            f"{data} data shards x {stages} stages need {data * stages} devices; there are {len(devices)}."
        )
    return Mesh(_arrange_devices(devices, data, stages), (DATA, STAGE))


def _arrange_devices(devices: Sequence[jax.Device], data: int, stages: int) -> np.ndarray:
    """Return the devices as a [data, stages] array.

    On a TPU, neighbours in the mesh are neighbours on its links, and only the data axis spans several slices.
    """
    if devices[0].platform == "tpu" and data * stages == len(devices):
        from jax.experimental import mesh_utils

        slices = len({getattr(device, "slice_index", 0) for device in devices})
        # Any order gives the same results, so a shape that cannot follow the links only loses speed.
        with suppress(NotImplementedError, ValueError, AssertionError):
            if slices == 1:
                return mesh_utils.create_device_mesh((data, stages), devices, allow_split_physical_axes=True)
            return mesh_utils.create_hybrid_device_mesh(
                (data // slices, stages), (slices, 1), devices, allow_split_physical_axes=True
            )
    return np.array(devices[: data * stages]).reshape(data, stages)


def replicated(mesh: Mesh) -> NamedSharding:
    """Return the sharding that gives every device a whole copy."""
    return NamedSharding(mesh, P())


def by_example(mesh: Mesh) -> NamedSharding:
    """Return the sharding that splits the first axis over the data shards."""
    return NamedSharding(mesh, P(DATA))


def local_examples(mesh: Mesh, batch_size: int) -> list[int]:
    """Return the sorted numbers of the rows of a global batch that this process's devices hold."""
    rows: set[int] = set()
    for index in by_example(mesh).addressable_devices_indices_map((batch_size,)).values():
        if index:
            rows.update(range(batch_size)[index[0]])
    return sorted(rows)


def global_batch(mesh: Mesh, rows: np.ndarray, batch_size: int) -> jax.Array:
    """Return a sharded [batch_size, ...] array, given this process's `rows` in the order of `local_examples`."""
    examples = local_examples(mesh, batch_size)

    def shard(index: Any) -> np.ndarray:
        wanted = range(batch_size)[index[0]]
        start = examples.index(wanted[0])
        return rows[start : start + len(wanted)]

    return jax.make_array_from_callback((batch_size, *rows.shape[1:]), by_example(mesh), shard)


def to_host(tree: Any) -> Any:
    """Return NumPy copies of the arrays, which stay valid when the originals are donated."""
    return jax.tree.map(np.array, tree)


def put(tree: Any, shardings: Any) -> Any:
    """Put a pytree on devices. `shardings` is one sharding, or a pytree of them that is a prefix of `tree`.

    Unlike `jax.device_put`, this runs no hidden collective to check that all processes have the same values.
    """

    def place(sharding: NamedSharding, x: Any) -> jax.Array:
        if isinstance(x, jax.Array):
            return jax.device_put(x, sharding)
        return jax.make_array_from_callback(np.shape(x), sharding, lambda index: np.array(np.asarray(x)[index]))

    def place_subtree(sharding: NamedSharding, subtree: Any) -> Any:
        return jax.tree.map(lambda x: place(sharding, x), subtree)

    return jax.tree.map(place_subtree, shardings, tree)


def by_device(mesh: Mesh) -> NamedSharding:
    """Return the sharding that splits the first axis over all devices."""
    return NamedSharding(mesh, P((DATA, STAGE)))


def sliced(mesh: Mesh, shape: tuple[int, ...]) -> NamedSharding:
    """Return the sharding that splits an array's longest divisible axis over the data shards, or else replicates it."""
    divisible = [axis for axis, size in enumerate(shape) if size % mesh.shape[DATA] == 0]
    if not divisible:
        return replicated(mesh)
    longest = max(divisible, key=lambda axis: shape[axis])
    return NamedSharding(mesh, P(*[None] * longest, DATA))
