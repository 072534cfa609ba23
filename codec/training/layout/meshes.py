"""From `mesh.*` settings to a mesh, or to a message that says what would work."""

import math
import os
from collections.abc import Sequence
from itertools import product

import jax
from jax.sharding import Mesh

from codec.config import Config
from codec.config.run import MeshConfig, RunConfig
from codec.errors import CodecError
from codec.training.codec import chain
from codec.training.codec.phases import Phase
from codec.training.layout import microbatches
from codec.training.report.display import Display
from parallel import Block, ParallelError, make_mesh
from parallel.mesh import DATA
from parallel.pipeline import partition
from parallel.pipeline.pipeline import chunks_in_all
from parallel.runtime import gpus

_Chain = tuple[list[Block], tuple[str, ...] | None]
"""A step's blocks, and the cuts between them that the user asked for."""


def mesh_for(config: Config, available: Sequence[jax.Device] | None = None) -> Mesh:
    chains = [(chain.build(config, phase), chain.cuts_for(config, phase)) for phase in Phase.starts(config)]
    return checked_mesh(config, chains, available)


def checked_mesh(config: RunConfig, chains: Sequence[_Chain], available: Sequence[jax.Device] | None = None) -> Mesh:
    """The mesh for a run that goes through these chains."""
    settings, batch, devices = config.mesh, config.train.batch_size, len(available or jax.devices())
    blocks, shards = min(len(listed) for listed, _ in chains), settings.data or max(1, devices // settings.stages)
    pieces, problem = settings.microbatches or 1, None
    if settings.stages > blocks:
        problem = f"mesh.stages={settings.stages} exceeds the {blocks} blocks of this step."
    elif shards * settings.stages > devices:
        virtual = (
            " (JAX_NUM_CPU_DEVICES=N gives N virtual ones)" if (available or jax.devices())[0].platform == "cpu" else ""
        )
        needed = shards * settings.stages
        problem = f"{_grid(shards, settings.stages)} need {needed} devices, not {devices}{virtual}."
    elif batch % (unit := shards * pieces):
        sizes = [size for size in (batch // unit * unit, (batch // unit + 1) * unit) if size]
        parts = _counted(shards, "data shard")
        parts += f" x {_counted(pieces, 'microbatch')}" if settings.microbatches else ""
        problem = f"train.batch_size={batch} does not divide over {parts}. Use {' or '.join(map(str, sizes))}."
    if problem:
        nearest = _nearest((shards, settings.stages, pieces), batch, devices, blocks)
        choices = "; ".join(f"mesh.data={d} mesh.stages={s} mesh.microbatches={m}" for d, s, m in nearest)
        raise CodecError(f"{problem} The nearest layouts that work as things are: {choices}.")
    for listed, cuts in chains:
        _check_chunks(settings, [block.name for block in listed], cuts)
    mesh = make_mesh(shards, settings.stages, available)
    if len({device.process_index for device in mesh.devices.flat}) < jax.process_count():
        raise CodecError(f"{_grid(shards, settings.stages)} leave a process without a device. Use all {devices}.")
    return mesh


def _check_chunks(settings: MeshConfig, names: list[str], cuts: tuple[str, ...] | None) -> None:
    try:
        chunks = chunks_in_all(len(names), settings.stages, settings.schedule, settings.chunks)
    except ParallelError as error:
        raise CodecError(f"mesh.chunks: {error}") from None
    try:
        if cuts is not None:
            partition.at_cuts(names, cuts, settings.stages, chunks)
    except ParallelError as error:
        raise CodecError(f"mesh.cuts: {error}") from None


def _nearest(wanted: tuple[int, int, int], batch: int, devices: int, blocks: int) -> list[tuple[int, int, int]]:
    possible = [
        (shards, stages, pieces)
        for shards, pieces in product(microbatches.divisors(batch), repeat=2)
        if batch % (shards * pieces) == 0
        for stages in range(1, min(blocks, devices // shards) + 1)
    ]
    possible.sort(key=lambda layout: sum(abs(math.log(a / b)) for a, b in zip(layout, wanted, strict=True)))
    return possible[:3]


def describe(config: RunConfig, mesh: Mesh, devices: int | None = None, count: int | None = None) -> str:
    """`count` is the number of microbatches, where it may not be the preferred one."""
    pieces = count or microbatches.preferred(config, mesh)
    parts = f"{_grid(mesh.shape[DATA], config.mesh.stages)} x {_counted(pieces, 'microbatch')}"
    kind = mesh.devices.flat[0].device_kind
    return f"{parts} on {mesh.size} of {devices or max(mesh.size, jax.device_count())} {kind} devices"


def _grid(shards: int, stages: int) -> str:
    return f"{_counted(shards, 'data shard')} x {_counted(stages, 'stage')}"


def _counted(count: int, noun: str) -> str:
    ending = "" if count == 1 else "es" if noun.endswith("ch") else "s"
    return f"{count} {noun}{ending}"


def explain_settings(config: RunConfig, mesh: Mesh, display: Display) -> None:
    """Tell the user of `mesh.*` settings that have no effect on this mesh, or that change the result."""
    settings = config.mesh
    if settings.stages == 1 and settings.schedule != "1f1b":
        display.warn(f"mesh.schedule={settings.schedule} has no effect with one stage. Set mesh.stages to 2 or more.")
    if (every := settings.sync_every) == 1:
        return
    if mesh.shape[DATA] == 1:
        display.warn(f"mesh.sync_every={every} has no effect with one data shard, which takes the ordinary step.")
        return
    display.say(
        f"Data shards step on their own and average every {every} steps (mesh.sync_every). "
        "The result differs from the ordinary step's, and depends on their number."
    )
    periods = {key: getattr(config.train, key, 0) for key in ("checkpoint_every", "validate_every", "keep_every")}
    if uneven := [f"train.{key}={period}" for key, period in periods.items() if period % every]:
        display.warn(
            f"the data shards also sync for {' and '.join(uneven)}, which changes the result further. "
            f"Multiples of {every} avoid that."
        )


def idle_gpu_advice() -> str | None:
    """What to say if the machine has an NVIDIA GPU that this JAX cannot use."""
    if jax.default_backend() != "cpu" or os.environ.get("JAX_PLATFORMS") == "cpu" or not gpus.listed():
        return None
    return (
        "This machine has a GPU, but this JAX runs on the CPU only. In a checkout, `make demo EXTRA=cuda12` installs "
        'the GPU build and trains on it; in your own environment, run `pip install "jax[cuda12]"`.'
    )
