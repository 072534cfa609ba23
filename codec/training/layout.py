"""From `mesh.*` settings to a mesh, or to a message that says what would work."""

import os
import shutil
import subprocess

import jax
from jax.sharding import Mesh

from codec.config import Config
from codec.errors import CodecError
from parallel import ParallelError, make_mesh
from parallel.mesh import DATA

GPU_INSTALL = "make demo EXTRA=cuda12"


def mesh_for(config: Config) -> Mesh:
    try:
        mesh = make_mesh(config.mesh.data)
    except ParallelError as error:
        raise CodecError(str(error)) from None
    batch, shards, microbatches = config.train.batch_size, mesh.shape[DATA], config.mesh.microbatches
    if batch % (unit := shards * microbatches):
        nearest = [size for size in (batch // unit * unit, (batch // unit + 1) * unit) if size]
        raise CodecError(
            f"train.batch_size={batch} does not divide over {shards} data shards x {microbatches} microbatches. "
            f"Use {' or '.join(map(str, nearest))}."
        )
    return mesh


def describe(config: Config, mesh: Mesh) -> str:
    kind = mesh.devices.flat[0].device_kind
    return f"{mesh.shape[DATA]} data shard(s) x {config.mesh.microbatches} microbatch(es) on {kind}"


def idle_gpu_advice() -> str | None:
    """What to say if the machine has an NVIDIA GPU that this JAX cannot use."""
    if jax.default_backend() != "cpu" or os.environ.get("JAX_PLATFORMS") == "cpu" or not shutil.which("nvidia-smi"):
        return None
    try:
        listed = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=10).stdout
    except (OSError, subprocess.TimeoutExpired):
        return None
    if not listed.startswith("GPU"):
        return None
    return (
        f"This machine has a GPU, but this JAX runs on the CPU only. In a checkout, `{GPU_INSTALL}` installs the GPU "
        'build and trains on it; in your own environment, run `pip install "jax[cuda12]"`.'
    )
