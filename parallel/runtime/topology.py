"""GPUs and TPUs that can be compiled for on a machine that has none. Programs really compile, but cannot run."""

import importlib.util
import math
import os
import re
from importlib import metadata
from typing import NamedTuple

import jax

from parallel.errors import ParallelError

MAX_GPUS = 1024
_GPUS_PER_HOST = 8


class Gpu(NamedTuple):
    """What the compiler needs to know of a card, from NVIDIA's data sheets. Sizes are in bytes."""

    name: str
    generation: int
    """The major number of its compute capability."""
    multiprocessors: int
    lanes: int
    """The float32 units of one multiprocessor."""
    gigahertz: float
    shared_memory: int
    cache: int
    memory: int
    bandwidth: int


GPUS = {
    "a100": Gpu("NVIDIA A100 80GB", 8, 108, 64, 1.41, 164 << 10, 40 << 20, 85_000_000_000, 2_039_000_000_000),
    "h100": Gpu("NVIDIA H100 80GB", 9, 132, 128, 1.98, 228 << 10, 50 << 20, 85_000_000_000, 3_350_000_000_000),
}


def parse_gpus(name: str) -> tuple[Gpu, int]:
    """The card and the number of them that a name such as `h100:8` stands for. `h100` is one."""
    match = re.fullmatch(r"(\w+)(?::([1-9]\d*))?", name.lower())
    if not match or match[1] not in GPUS:
        raise ParallelError(f"Cannot compile for {name}. Write {' or '.join(GPUS)} and their number, such as h100:8.")
    count = int(match[2] or 1)
    if count > MAX_GPUS or (count > _GPUS_PER_HOST and count % _GPUS_PER_HOST):
        raise ParallelError(f"Cannot compile for {name}. Take up to 8 GPUs, or a multiple of 8 up to {MAX_GPUS:,}.")
    return GPUS[match[1]], count


def compile_without_a_gpu() -> None:
    """Call this before JAX starts. The compiler would otherwise time its candidate kernels on a real card."""
    flags = "--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false"
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {flags}".strip()


def gpu_devices(gpu: Gpu, count: int) -> list[jax.Device]:
    """Return `count` such cards, for compiling only. `compile_without_a_gpu` must have been called."""
    from jax.experimental import topologies

    if not any(plugin.name.startswith("xla_cuda") for plugin in metadata.entry_points(group="jax_plugins")):
        raise ParallelError('Compiling for a GPU needs its compiler, though no GPU: pip install "jax[cuda12]".')
    jax.devices()  # This loads the plugin with the compiler.
    hosts = math.ceil(count / _GPUS_PER_HOST)
    grid = f"1x{hosts}x{count // hosts}"
    return topologies.get_topology_desc(gpu.name, "cuda", target_config=_target_config(gpu), topology=grid).devices


def _target_config(gpu: Gpu) -> str:
    """XLA's `GpuTargetConfigProto` as text."""
    return f"""
        platform_name: "CUDA"
        device_description_str: "{gpu.name}"
        dnn_version_info {{ major: 9 minor: 10 }}
        runtime_version {{ major: 12 minor: 9 }}
        gpu_device_info {{
            cuda_compute_capability {{ major: {gpu.generation} }}
            core_count: {gpu.multiprocessors}
            fpus_per_core: {gpu.lanes}
            clock_rate_ghz: {gpu.gigahertz}
            device_memory_size: {gpu.memory}
            memory_bandwidth: {gpu.bandwidth}
            l2_cache_size: {gpu.cache}
            shared_memory_per_core: {gpu.shared_memory}
            shared_memory_per_block_optin: {gpu.shared_memory - 1024}
            shared_memory_per_block: 49152
            registers_per_core_limit: 65536
            registers_per_block_limit: 65536
            threads_per_core_limit: 2048
            threads_per_block_limit: 1024
            threads_per_warp: 32
            block_dim_limit_x: 2147483647
            block_dim_limit_y: 65535
            block_dim_limit_z: 65535
        }}
    """


def tpu_devices(name: str) -> list[jax.Device]:
    """The devices of a topology such as `v5e:2x4`."""
    if not re.fullmatch(r"v\d+[a-z]*:\d+(x\d+){1,2}", name):
        raise ParallelError(f"{name} is not a TPU topology. Write the chip and its grid, such as v5e:2x4 or v4:2x2x2.")
    if importlib.util.find_spec("libtpu") is None:
        raise ParallelError('Compiling for a TPU needs its compiler, though no TPU: pip install "jax[tpu]".')
    # Otherwise the library asks a cloud's metadata server which TPU it is on, and waits for the answer.
    for key, value in {
        "TPU_SKIP_MDS_QUERY": "1",
        "TPU_ACCELERATOR_TYPE": "v5litepod-4",
        "TPU_WORKER_HOSTNAMES": "localhost",
        "TPU_WORKER_ID": "0",
    }.items():
        os.environ.setdefault(key, value)
    from jax.experimental import topologies

    try:
        return topologies.get_topology_desc(name, "tpu").devices
    except RuntimeError as error:
        reason = str(error).splitlines()[0]
        raise ParallelError(f"Cannot compile for {name}: {reason}") from None
