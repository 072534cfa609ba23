"""Refusing what cannot fit in memory, before it is tried.

Sizes that follow from the config are lower bounds, and are checked at once. The compiled step knows its own exactly.
"""

import ctypes
import math
import platform
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import jax
import psutil

from codec.config.run import RunConfig
from codec.errors import CodecError
from codec.training.layout.mesh_step import State
from parallel.pipeline.packing import bytes_of

_CGROUPS = Path("/sys/fs/cgroup")
_LARGE_STATE_BYTES = 1 << 29
_BATCH_KEYS = "train.batch_size, or raise mesh.microbatches"


class Need(NamedTuple):
    what: str
    keys: str
    """The config keys that make it smaller."""
    host: int = 0
    device: int = 0
    """Bytes on each of `devices` local devices."""
    devices: int = 1


class Accelerator(NamedTuple):
    kind: str
    limit: float
    """The bytes that JAX may use on one device."""


def local_accelerator() -> Accelerator | None:
    device = jax.local_devices()[0]
    limit = (device.memory_stats() or {}).get("bytes_limit", math.inf)
    return None if device.platform == "cpu" else Accelerator(device.device_kind, limit)


def of_state_and_batch(config: RunConfig, shapes: State, size_keys: str, stages: int = 1) -> list[Need]:
    """`size_keys` are those that shrink the state, and `stages` is the number of devices that it is divided over."""
    shards, devices = _shards_and_local_devices(config)
    whole, moments = bytes_of(shapes), bytes_of(shapes.moments)
    placed = (whole - moments + moments // (shards if config.mesh.shard_optimizer else 1)) // stages
    batch = config.train.batch_size * config.drawn_samples * config.model.channels * 4
    clips = f"a batch of {config.train.batch_size:,} clips"
    return [
        Need("the weights with their optimiser's moments", size_keys, whole, placed, devices),
        Need(clips, "train.batch_size", batch // jax.process_count(), batch // shards, devices),
    ]


def of_activations(config: RunConfig) -> Need:
    """A lower bound: the two layers at the sample rate that every step must hold at once, in 16 bits."""
    shards, devices = _shards_and_local_devices(config)
    clips = config.train.batch_size // (shards * config.mesh.microbatches) if config.mesh.microbatches else 1
    size = clips * config.clip_samples * config.model.sample_width(encoding=True) * 2 * 2
    return Need(f"the activations of {clips:,} clips", _BATCH_KEYS, 0, size, max(1, devices // config.mesh.stages))


def of_step(compiled: Any, devices: int) -> Need:
    sizes = compiled.memory_analysis()
    held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return Need("the compiled step", _BATCH_KEYS, 0, held + sizes.temp_size_in_bytes, devices)


def check(needs: Sequence[Need], accelerator: Accelerator | None = None) -> None:
    if message := shortage(needs, accelerator):
        raise CodecError(message)


def shortage(needs: Sequence[Need], accelerator: Accelerator | None = None) -> str | None:
    """What to say if these cannot be in memory together. `accelerator` stands in for this machine's devices."""
    for place, sizes, available in _places(needs, accelerator):
        if sum(sizes) > available:
            size, largest = max(zip(sizes, needs, strict=True))
            return (
                f"This run needs at least {_gigabytes(sum(sizes))} of memory, and {place} has {_gigabytes(available)}. "
                f"{_gigabytes(size)} of that is for {largest.what}. Lower {largest.keys}."
            )
    return None


def share(need: Need, accelerator: Accelerator | None = None) -> float:
    """The share of the host's memory that `need` takes, or of a device's if that is larger."""
    return max(sum(sizes) / available for _, sizes, available in _places([need], accelerator))


def _places(needs: Sequence[Need], accelerator: Accelerator | None) -> list[tuple[str, list[int], float]]:
    """Each kind of memory with its name, the bytes that each need takes of it, and its size."""
    accelerator = accelerator or local_accelerator()
    if accelerator is None:
        return [("this machine", [need.host + need.device * need.devices for need in needs], host_bytes())]
    return [
        ("this machine", [need.host for need in needs], host_bytes()),
        (f"each {accelerator.kind}", [need.device for need in needs], accelerator.limit),
    ]


def is_tight(shapes: State) -> bool:
    """Whether a large state lies in the host's memory. Steps, saves and validations then take turns in it."""
    return local_accelerator() is None and bytes_of(shapes) > _LARGE_STATE_BYTES


def return_freed() -> None:
    """Give freed memory back to the system. Compiling leaves a gigabyte of it, in pieces too small for a step's use."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def host_bytes() -> int:
    """Memory and swap, within the limit that a container or a scheduler has set."""
    limits = [psutil.virtual_memory().total]
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            group = Path(name.lstrip("/"))
            for level in (group, *group.parents):
                with suppress(OSError, ValueError):  # Without a limit, the file says "max".
                    if not controllers:
                        limits.append(int((_CGROUPS / level / "memory.max").read_text()))
                    elif controllers == "memory":
                        limits.append(int((_CGROUPS / "memory" / level / "memory.limit_in_bytes").read_text()))
    return min(limits) + psutil.swap_memory().total


def _shards_and_local_devices(config: RunConfig) -> tuple[int, int]:
    shards = config.mesh.data or max(1, jax.device_count() // config.mesh.stages)
    return shards, min(jax.local_device_count(), shards * config.mesh.stages)


def _gigabytes(size: float) -> str:
    return f"{size / 1e9:,.1f} GB"
