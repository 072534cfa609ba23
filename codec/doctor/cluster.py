"""The checks of what a job runs on: software, devices, the network between them, and the folder."""

import os
import shutil
import socket
import time
from pathlib import Path

import jax
import numpy as np
from jax.sharding import PartitionSpec as P

import parallel
from codec import files
from codec.errors import CodecError
from codec.nn.kernels import platforms
from codec.runs import file_system
from codec.training import startup
from codec.training.layout import meshes
from parallel.mesh import DATA, by_example, put
from parallel.runtime import host
from parallel.runtime.job import Job

_VALUES = 1 << 20
_SETTINGS = ("JAX_PLATFORMS", "JAX_LOCAL_DEVICE_IDS", "CUDA_VISIBLE_DEVICES", "JAX_DEFAULT_MATMUL_PRECISION")


def versions(job: Job) -> str:
    own = startup.software() | {platforms.VARIABLE: platforms.forced() or "unset"}
    first = job.exchange(own)[0]
    if differing := [f"{name} is {own[name]}, not {first[name]}" for name in own if own[name] != first[name]]:
        raise CodecError(f"differs from process 0: {'; '.join(differing)}. Install the same on every machine.")
    return ", ".join(f"{name} {version}" for name, version in own.items())


def devices() -> str:
    if advice := meshes.idle_gpu_advice():
        raise CodecError(advice)
    local = jax.local_devices()
    limit = (local[0].memory_stats() or {}).get("bytes_limit")
    parts = [
        f"{len(local)} x {local[0].device_kind}" + (f" of {limit / 1e9:.0f} GB" if limit else ""),
        f"ids {[device.id for device in local]} of {jax.device_count()} devices",
        f"on {socket.gethostname()}",
        f"JAX's process index {jax.process_index()}",
        *(f"{key}={os.environ[key]}" for key in _SETTINGS if key in os.environ),
    ]
    return ", ".join(parts)


def run_folder(folder: Path) -> str:
    """That all processes see one another's writes in time has been checked as they joined."""
    with files.naming(folder), files.workspace(folder) as place:
        file_system.check(place, folder)
        free = shutil.disk_usage(place).free
    shared = ", and is shared" if host.process_count() > 1 else ""
    return f"{folder.absolute()} can lock, sync and rename{shared}; {free / 1e9:,.0f} GB free"


def collective() -> str | None:
    mesh = parallel.make_mesh()
    ranks = put(np.arange(1, mesh.size + 1, dtype=np.float32), by_example(mesh))

    def total(rank: jax.Array) -> jax.Array:
        return parallel.all_reduce(jax.numpy.broadcast_to(rank, (_VALUES,)), "sum")

    summing = jax.jit(jax.shard_map(total, mesh=mesh, in_specs=P(DATA), out_specs=P(), check_vma=False))
    compiled = summing.lower(ranks).compile()
    parallel.barrier()
    jax.block_until_ready(compiled(ranks))
    started = time.perf_counter()
    result = jax.block_until_ready(compiled(ranks))
    seconds, expected = time.perf_counter() - started, mesh.size * (mesh.size + 1) // 2
    for shard in result.addressable_shards:
        if not np.all(np.asarray(shard.data) == expected):
            raise CodecError(
                f"a sum over all devices is wrong on {shard.device}. Suspect the interconnect or its library: on GPUs, "
                "run with NCCL_DEBUG=INFO, and try NCCL_P2P_DISABLE=1."
            )
    timing = f"{4 * _VALUES / 1e6:.0f} MB in {1000 * seconds:.0f} ms"
    return f"a sum over {mesh.size} devices is right; {timing}" if host.process_id() == 0 else None
