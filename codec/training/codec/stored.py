"""Clips that have been through the frozen part of the codec once, so that a step runs only the part that learns.

Each example of the global batch has excerpts of its own, and its clip in a step is a random part of one of them. So a
clip still depends only on the seed, the step and its index, and a process stores only its own examples.
"""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

from codec.audio.reading import resample
from codec.config import Config, ModelConfig
from codec.inference.model import Model
from codec.module import variable_shapes
from codec.nn import loudness
from codec.nn.interface import Variables
from codec.training.inputs import Inputs
from codec.training.layout import memory

EXCERPT_SECONDS = 10
"""Long enough for frozen layers that remember to be in the state that they have in a long recording."""
PIECE_SECONDS = 4
"""An excerpt joins random clips of this length. Their joins teach the decoder hard cuts."""
MOST_PASSES = 6
"""Each pass over the corpus gives other codes, since the clips start elsewhere, but a small corpus soon adds little."""
_PAUSE_SECONDS, _LINE_SECONDS = 0.1, 30
_DTYPE = np.dtype(np.float16)


def batch_shapes(config: Config) -> tuple[jax.ShapeDtypeStruct, jax.ShapeDtypeStruct]:
    """The targets of a global batch, and their features."""
    model, rows = config.model, config.train.batch_size
    steps, width = _features_of_a_frame(model)
    target = jax.ShapeDtypeStruct((rows, config.drawn_samples, model.channels), _DTYPE)
    return target, jax.ShapeDtypeStruct((rows, steps * model.frames(config.clip_samples), width), _DTYPE)


class StoredClips:
    """The excerpts of some examples, each with the output of the frozen part for it. Making one computes those."""

    def __init__(
        self,
        config: Config,
        model: Model,
        inputs: Inputs,
        examples: Sequence[int],
        say: Callable[[str], None],
        alive: Callable[[], None],
    ) -> None:
        """`model` has the frozen weights. `alive` is called whenever the work gets further."""
        self._config, self._examples, codec = config, examples, config.model
        longest = codec.segment_length or round(EXCERPT_SECONDS * codec.sample_rate)
        self._frames = codec.frames(max(longest, config.clip_samples))
        corpus_seconds = sum(recording.seconds for recording in inputs.training)
        round_seconds = config.train.batch_size * self._frames / codec.frame_rate
        count = math.ceil(_seconds_to_store(config, corpus_seconds) / round_seconds)
        self._steps, width = _features_of_a_frame(codec)

        audio = len(examples), count, self._frames * codec.output_hop, codec.channels
        features = len(examples), count, self._frames * self._steps, width
        size = (math.prod(audio) + math.prod(features)) * _DTYPE.itemsize
        memory.check([memory.Need("the stored clips", "train.stored_hours", host=size)])
        say(
            f"Running the frozen part once over {count * round_seconds / 60:,.1f} min of random clips, which is "
            f"{count * round_seconds / corpus_seconds:.2g} times the corpus (train.stored_hours). They take "
            f"{size / 1e6:,.1f} MB, and the steps use no other audio."
        )
        self._audio, self._features = np.zeros(audio, _DTYPE), np.zeros(features, _DTYPE)
        _fill(self._audio.reshape(len(examples), -1, codec.channels), config, inputs, examples, alive)
        self._run_frozen_part(model, say, alive)

    def batches(self, steps: range) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for step in steps:
            targets, features = zip(*(self._clip(step, row) for row in range(len(self._examples))), strict=True)
            yield np.stack(targets), np.stack(features)

    def _clip(self, step: int, row: int) -> tuple[np.ndarray, np.ndarray]:
        config = self._config
        random = np.random.default_rng([config.train.seed, step, self._examples[row]])
        frames = config.model.frames(config.clip_samples)
        excerpt, first = random.integers(self._audio.shape[1]), random.integers(self._frames - frames + 1)
        target = self._audio[row, excerpt, first * config.model.output_hop :][: config.drawn_samples]
        return target, self._features[row, excerpt, first * self._steps :][: frames * self._steps]

    def _run_frozen_part(self, model: Model, say: Callable[[str], None], alive: Callable[[], None]) -> None:
        config, codec = self._config, model.config
        encoder = model.engine.encoder(config.dropout_counts[-1])
        kept = jax.device_put(model.variables["params"]["decoder"])
        started = last_line = time.monotonic()
        places = list(np.ndindex(self._audio.shape[:2]))
        for done, (row, excerpt) in enumerate(places, 1):
            target = self._audio[row, excerpt].astype(np.float32)
            target = self._audio[row, excerpt] = loudness.normalised(target, codec.loudness_scale)[1]
            audio = resample(target.T, codec.output_rate, codec.sample_rate, codec.channels).T
            random = np.random.default_rng([config.train.seed, 0, self._examples[row], excerpt])
            dropped = random.random() < config.quantizer.dropout_share
            codebooks = random.choice(config.dropout_counts) if dropped else config.dropout_counts[-1]
            latents = model.engine.dequantize(encoder.clips([audio])[0][:, :codebooks])
            self._features[row, excerpt] = _after_the_kept_layers(codec, kept, latents[None])[0]
            alive()
            if (now := time.monotonic()) - last_line > _LINE_SECONDS:
                last_line, left = now, (now - started) * (len(places) / done - 1)
                say(f"The frozen part has done {done / len(places):.0%}, with about {left / 60:.0f} min to go.")


def _seconds_to_store(config: Config, corpus_seconds: float) -> float:
    drawn = config.train.steps * config.train.batch_size * config.data.clip_seconds
    return min(3600 * config.train.stored_hours, MOST_PASSES * corpus_seconds, drawn)


def _fill(rows: np.ndarray, config: Config, inputs: Inputs, examples: Sequence[int], alive: Callable[[], None]) -> None:
    """Fill each example's [samples, channels] with its own random clips, one after another."""
    sampler = inputs.sampler.with_length(round(PIECE_SECONDS * config.clip_rate))
    pause, filled = round(_PAUSE_SECONDS * config.clip_rate), np.zeros(len(rows), int)
    with sampler.batches(range(1, rows.shape[1] // pause + 2), examples) as batches:
        while (filled < rows.shape[1]).any():
            for index, clip in enumerate(next(batches)):
                # A short recording's clip ends in zeros, of which only a pause is kept.
                length = np.flatnonzero(clip.any(1)).max(initial=0) + pause
                piece = clip[: min(length, rows.shape[1] - filled[index])]
                rows[index, filled[index] :][: len(piece)] = piece
                filled[index] += len(piece)
            alive()


@partial(jax.jit, static_argnums=0)
@jax.default_matmul_precision("highest")
def _after_the_kept_layers(config: ModelConfig, params: Variables, x: Any) -> Any:
    for layer in config.whole_decoder()[: config.kept_layers]:
        x = layer.apply({"params": params.get(str(layer.name), {})}, x)
    return x


def _features_of_a_frame(config: ModelConfig) -> tuple[int, int]:
    """The steps and the channels that the frozen part gives for one frame."""
    latents = jax.ShapeDtypeStruct((1, 1, config.latent_dim), np.float32)
    params = variable_shapes(config)["params"]["decoder"]
    _, steps, width = jax.eval_shape(partial(_after_the_kept_layers, config), params, latents).shape
    return steps, width
