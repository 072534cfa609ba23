"""What processes do together outside compiled programs. Every wait here has a deadline."""

import itertools
import json
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax._src.distributed import global_state  # The launcher's numbers and the coordinator's store have no public API.
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from parallel.collectives import operations as collectives
from parallel.collectives.groups import axis_group
from parallel.errors import ParallelError
from parallel.mesh import DATA, make_mesh
from parallel.pytrees import PyTree

_exchange_numbers = itertools.count()
"""Every process makes the same exchanges in the same order, so counting them gives all the same keys."""


def process_id() -> int:
    """Return this process's number as the launcher gave it, and as messages name it. Process 0 runs the coordinator.

    On a TPU pod `jax.process_index()` is often another number. Unlike that, this does not start JAX's backends.
    """
    return global_state.process_id


def process_count() -> int:
    """Return the number of processes in the job, without starting JAX's backends."""
    return global_state.num_processes


def barrier(timeout_seconds: float = 300) -> None:
    """Wait until every process has called this as often. Past the deadline, raise and name those that have not."""
    exchange(None, timeout_seconds)


def wait(tree: PyTree, timeout_seconds: float = 300) -> PyTree:
    """Wait until the arrays are computed, and return them."""
    if not _finishes_within(lambda: jax.block_until_ready(tree), timeout_seconds):
        raise ParallelError(f"The result was not ready after {timeout_seconds:g} s.")
    return tree


def exchange(value: Any, timeout_seconds: float) -> list[Any]:
    """Give a JSON value to all processes, and return every process's value, in the order of their numbers.

    The values go through the coordinator, so this needs no device and no compilation.
    """
    if process_count() == 1:
        return [value]
    client: Any = global_state.client
    folder = f"parallel/{next(_exchange_numbers)}/"
    deadline = time.monotonic() + timeout_seconds
    values = {}

    def collect() -> None:
        client.key_value_set(f"{folder}{process_id()}", json.dumps(value))
        pause = 0.002
        while len(values) < process_count() and time.monotonic() < deadline:
            pause = min(0.2, 1.5 * pause)
            time.sleep(pause)
            for key, text in client.key_value_dir_get(folder):
                values[int(key.rpartition("/")[2])] = json.loads(text)

    _finishes_within(collect, timeout_seconds)
    if missing := [index for index in range(process_count()) if index not in values]:
        # If not even our own value came back, then process 0, which runs the store, does not answer.
        late = missing if values else [0]
        raise ParallelError(f"{name_processes(late)} did not reach the barrier within {timeout_seconds:g} s.")
    return [values[index] for index in range(process_count())]


def agree(facts: Mapping[str, Any], timeout_seconds: float) -> None:
    """Raise, on every process, if they do not all have the same facts."""
    first, *others = exchange(dict(facts), timeout_seconds)
    for index, theirs in enumerate(others, 1):
        if keys := [key for key in first | theirs if first.get(key) != theirs.get(key)]:
            listed = "; ".join(f"{key} is {theirs.get(key)}, not {first.get(key)}" for key in keys)
            raise ParallelError(f"process {index} differs from process 0: {listed}.")


def from_first(tree: PyTree | None, like: PyTree, timeout_seconds: float) -> PyTree:
    """Return process 0's pytree of NumPy arrays on every process, bit for bit.

    The other processes' `tree` is ignored. `like` gives them the structure, shapes and dtypes.
    """
    if process_count() == 1:
        return tree
    leaves, structure = jax.tree.flatten(like)
    ends = np.cumsum([leaf.size * leaf.dtype.itemsize for leaf in leaves])
    words = np.zeros((ends[-1] + 3) // 4, np.uint32)
    if process_id() == 0:
        as_bytes = [np.ravel(leaf).view(np.uint8) for leaf in jax.tree.leaves(tree)]
        words.view(np.uint8)[: ends[-1]] = np.concatenate(as_bytes)
    received = _broadcast_from_first(words, timeout_seconds).view(np.uint8)
    arrays = []
    for piece, leaf in zip(np.split(received, ends)[:-1], leaves, strict=True):
        arrays.append(piece.copy().view(leaf.dtype).reshape(leaf.shape))
    return jax.tree.unflatten(structure, arrays)


def _broadcast_from_first(data: np.ndarray, timeout_seconds: float) -> np.ndarray:
    """Send process 0's vector to every process, through the devices."""
    # All devices take part, since a TPU's chips reach one another only through their neighbours.
    mesh = make_mesh()
    devices = list(mesh.devices.flat)
    first = exchange(jax.process_index(), timeout_seconds)[0]
    nothing = np.zeros_like(data)
    sender = next(rank for rank, device in enumerate(devices) if device.process_index == first)
    rows = jax.make_array_from_callback(
        (len(devices), len(data)),
        NamedSharding(mesh, P(DATA)),
        lambda index: (data if index and index[0].start == sender else nothing)[None],
    )
    send = jax.shard_map(
        lambda row: collectives.broadcast(row[0], sender, axis_group(DATA)), mesh=mesh, in_specs=P(DATA), out_specs=P()
    )
    compiled = jax.jit(send).lower(rows).compile()
    barrier(timeout_seconds)
    return np.array(wait(compiled(rows), timeout_seconds))


def coordinator_port() -> int:
    """Return the port at which process 0 listens, once the processes have joined."""
    return int(str(global_state.coordinator_address).rpartition(":")[2])


def name_processes(indices: list[int]) -> str:
    """Return "process 1" or "processes 1, 3", for a message."""
    return f"process{'es' if indices[1:] else ''} {', '.join(map(str, indices))}"


def _finishes_within(work: Callable[[], Any], seconds: float) -> bool:
    """Run `work`, and return whether it finished in time.

    Native calls cannot be interrupted, so it runs on a thread that can be abandoned.
    """
    errors = []

    def guarded() -> None:
        try:
            work()
        except Exception as error:
            errors.append(error)

    thread = threading.Thread(target=guarded, daemon=True)
    thread.start()
    thread.join(seconds)
    if errors:
        raise errors[0]
    return not thread.is_alive()
