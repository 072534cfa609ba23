"""The data x stage mesh, and moving arrays between it and the host."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from parallel.checks import positive_integer
from parallel.collectives.groups import axis_group
from parallel.collectives.operations import broadcast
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


def current_mesh(mesh: Mesh) -> Mesh | AbstractMesh:
    """Return the mesh, or that of the enclosing `shard_map` if the call is inside one over a further axis."""
    enclosing = jax.sharding.get_abstract_mesh()
    return enclosing if enclosing.manual_axes else mesh


def on_each_device(mesh: Mesh, function: Callable, inputs: Any, outputs: Any) -> Callable:
    """Return the `shard_map` of `function` over the mesh. Inside another `shard_map`, it maps the remaining axes."""
    axes = frozenset(mesh.axis_names) - set(jax.sharding.get_abstract_mesh().manual_axes)
    current = current_mesh(mesh)
    # With check_vma, autodiff hides a psum inside the branches of a switch, which deadlocks; and every block
    # would have to declare which axes its scans vary over.
    return jax.shard_map(function, mesh=current, in_specs=inputs, out_specs=outputs, axis_names=axes, check_vma=False)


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


def stages_to_host(mesh: Mesh, array: jax.Array) -> np.ndarray:
    """Return a NumPy copy of a flat array that is split over the stages. All processes must call this.

    It arrives one stage at a time, so that no device needs room for the whole.
    """
    if array.is_fully_addressable:
        return np.array(array)
    return np.concatenate([np.array(_row_of_stage(mesh, stage, array)) for stage in range(mesh.shape[STAGE])])


@partial(jax.jit, static_argnums=(0, 1))
def _row_of_stage(mesh: Mesh, stage: int, array: jax.Array) -> jax.Array:
    return on_each_device(mesh, lambda row: broadcast(row, stage, axis_group(STAGE)), P(STAGE), P())(array)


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
