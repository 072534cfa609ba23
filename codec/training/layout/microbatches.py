"""The number of microbatches, when `mesh.microbatches` leaves it open. Any gives the same step, up to rounding."""

import math

import jax.numpy as jnp
from jax.sharding import Mesh

from codec.config import Config
from codec.config.run import RunConfig
from parallel.mesh import DATA
from parallel.replicas import REPLICA

_CACHED_VALUES = 1 << 20
"""A CPU is fastest when one layer's output for a microbatch has no more values than this."""
_FOR_EACH_STAGE = 4
"""With this many microbatches for each stage, filling and draining a pipeline take a small share of the step."""
_ARRAYS_HELD = 20
"""A step holds at least about this many arrays as large as its widest layer's output."""


def preferred(config: RunConfig, mesh: Mesh) -> int:
    """The config's own number, or else the fastest one for these devices."""
    if config.mesh.microbatches:
        return config.mesh.microbatches
    clips, stages = _clips_of_a_shard(config, mesh), config.mesh.stages
    wanted = _FOR_EACH_STAGE * stages if stages > 1 else 1
    if mesh.devices.flat[0].platform == "cpu":
        together = max(1, _CACHED_VALUES // _values_of_a_clip(config))
        wanted = max(wanted, math.ceil(clips / together))
    return _at_least(wanted, clips)


def fewest_that_may_fit(config: RunConfig, mesh: Mesh, limit: float) -> int:
    """The number to try first on devices of `limit` bytes, which saves compiling a step that is far too large."""
    clips, count = _clips_of_a_shard(config, mesh), preferred(config, mesh)
    itemsize = jnp.dtype(getattr(config.train, "precision", "float32")).itemsize
    activations = clips * _values_of_a_clip(config) * itemsize * _ARRAYS_HELD / config.mesh.stages
    return config.mesh.microbatches or _at_least(max(count, math.ceil(activations / limit)), clips)


def more(config: RunConfig, mesh: Mesh, tried: int, excess: float) -> int | None:
    """The number to try after a step whose activations were `excess` times too large. None if there is none."""
    clips = _clips_of_a_shard(config, mesh)
    if config.mesh.microbatches or tried == clips:
        return None
    return _at_least(max(tried + 1, math.ceil(min(clips, tried * excess))), clips)


def fixed(config: RunConfig, count: int) -> RunConfig:
    """The config with this number of microbatches."""
    return config.model_copy(update={"mesh": config.mesh.model_copy(update={"microbatches": count})})


def divisors(number: int) -> list[int]:
    small = [candidate for candidate in range(1, math.isqrt(number) + 1) if number % candidate == 0]
    return sorted({*small, *(number // divisor for divisor in small)})


def _at_least(wanted: int, clips: int) -> int:
    """Microbatches are of one size, so their number divides that of the clips."""
    return next((count for count in divisors(clips) if count >= wanted), clips)


def _clips_of_a_shard(config: RunConfig, mesh: Mesh) -> int:
    return config.train.batch_size // (mesh.shape[DATA] * mesh.shape.get(REPLICA, 1))


def _values_of_a_clip(config: RunConfig) -> int:
    """About how many values the widest layer of the step gives for one clip."""
    networks = (False,) if isinstance(config, Config) and config.stores_clips else (True, False)
    values = config.clip_samples * max(config.model.widest_layer(encoding) for encoding in networks)
    if isinstance(config, Config) and config.discriminator.start_step:
        # A spectrogram has two bins for each sample.
        return max(values, 2 * config.drawn_samples * config.discriminator.filters)
    return values
