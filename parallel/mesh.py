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
    """A mesh with the axes `data` and `stage`. By default `data` takes all the devices that are left."""
    devices = jax.devices() if devices is None else list(devices)
    stages = positive_integer("stages", stages)
    data = max(1, len(devices) // stages) if data is None else positive_integer("data", data)
    if data * stages > len(devices):
        raise ParallelError(
            f"{data} data shards x {stages} stages need {data * stages} devices; there are {len(devices)}."
        )
    return Mesh(_arranged(devices, data, stages), (DATA, STAGE))


def _arranged(devices: Sequence[jax.Device], data: int, stages: int) -> np.ndarray:
    """On a TPU, neighbours in the mesh are neighbours on its links, and only the data axis spans several slices."""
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
    return NamedSharding(mesh, P())


def by_example(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, P(DATA))


def local_examples(mesh: Mesh, batch_size: int) -> list[int]:
    """The rows of a global batch that this process's devices hold."""
    slices = by_example(mesh).addressable_devices_indices_map((batch_size,)).values()
    return sorted({row for index in slices if index for row in range(batch_size)[index[0]]})


def global_batch(mesh: Mesh, rows: np.ndarray, batch_size: int) -> jax.Array:
    """A global batch from this process's `local_examples`."""
    examples = local_examples(mesh, batch_size)

    def shard(index: Any) -> np.ndarray:
        wanted = range(batch_size)[index[0]]
        return rows[examples.index(wanted[0]) :][: len(wanted)]

    return jax.make_array_from_callback((batch_size, *rows.shape[1:]), by_example(mesh), shard)


def to_host(tree: Any) -> Any:
    """NumPy copies, which stay valid when the arrays are donated."""
    return jax.tree.map(np.array, tree)


def put(tree: Any, shardings: Any) -> Any:
    """`jax.device_put` without its hidden collective, which checks that all processes have the same values."""

    def place(sharding: NamedSharding, x: Any) -> jax.Array:
        if isinstance(x, jax.Array):
            return jax.device_put(x, sharding)
        return jax.make_array_from_callback(np.shape(x), sharding, lambda index: np.array(np.asarray(x)[index]))

    return jax.tree.map(lambda sharding, part: jax.tree.map(lambda x: place(sharding, x), part), shardings, tree)


def by_device(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, P((DATA, STAGE)))


def sliced(mesh: Mesh, shape: tuple[int, ...]) -> NamedSharding:
    """One slice for each data shard, along the longest axis that divides evenly; whole copies if none does."""
    even = [axis for axis, size in enumerate(shape) if size % mesh.shape[DATA] == 0]
    return NamedSharding(mesh, P(*[None] * max(even, key=shape.__getitem__), DATA)) if even else replicated(mesh)
