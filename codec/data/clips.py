"""Random clips for training and fixed ones for validation."""

import math
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import NamedTuple

import numpy as np

from codec.config.run import RunConfig
from codec.data import augmentation
from codec.data.audio import conform, fit
from codec.data.corpus import Recording
from codec.data.unreadable import Unreadable
from codec.errors import CodecError

MAX_DRAWS = 100
QUIET_LUFS, QUIET_DRAWS = -40.0, 8
"""Where clips are brought to one loudness, a quieter one is mostly noise, so up to this many are drawn to avoid it."""
_MARGIN_SECONDS = 0.01
"""Read on both sides of a clip that is resampled, for the filter to settle in."""


def read_clip(recording: Recording, start: int, samples: int, sample_rate: int, channels: int) -> np.ndarray:
    """A [samples, channels] clip at `sample_rate`, from frame `start`. It is shorter if the recording ends first."""
    ratio = recording.sample_rate / sample_rate
    margin = 0 if ratio == 1 else round(_MARGIN_SECONDS * recording.sample_rate)
    lead = min(margin, start)
    wanted = lead + math.ceil(samples * ratio) + margin

    def needed(blocks: Iterator[np.ndarray], left: int) -> Iterator[np.ndarray]:
        for block in blocks:
            yield block[:left]
            left -= len(block)
            if left <= 0:
                return

    with closing(recording.blocks(start - lead, wanted)) as blocks:
        audio = conform(needed(blocks, wanted), recording.sample_rate, sample_rate, channels, recording.path)
        return np.concatenate(list(audio))[round(lead / ratio) :][:samples]


class ClipSampler:
    """Draws training clips. A clip depends only on the seed, the step and its index in the global batch."""

    def __init__(
        self, recordings: Sequence[Recording], config: RunConfig, shares: Sequence[float] | None = None
    ) -> None:
        """`shares` are the recordings' relative chances; by default their durations."""
        self._recordings, self._config = recordings, config
        self._ends = np.cumsum(shares or [recording.seconds for recording in recordings])
        self.unreadable = Unreadable(recordings)

    def batch(self, step: int, examples: Sequence[int]) -> np.ndarray:
        """The clips of a step with these indices in its global batch, as [examples, samples, channels]."""
        return np.stack([self.clip(step, example) for example in examples])

    def clip(self, step: int, example: int) -> np.ndarray:
        """One [samples, channels] clip, with the augmentation that the config asks for."""
        random = np.random.default_rng([self._config.train.seed, step, example])
        clip = self._with_gain(random)
        chance_of_two, chance_of_three = self._config.data.mix
        roll = random.random()
        if roll < chance_of_two + chance_of_three:
            extra_draws = 2 if roll < chance_of_three else 1
            mixed = clip + sum(self._with_gain(random) for _ in range(extra_draws))
            clip = _amplify(mixed, gain=1, least=0)
        return clip

    def _with_gain(self, random: np.random.Generator) -> np.ndarray:
        data = self._config.data
        clip = self._draw(random) if data.loudness_lufs is None else self._at_loudness(random, data.loudness_lufs)
        if data.rotate_phase:
            clip = _amplify(augmentation.rotate_phase(clip, random.uniform(-math.pi, math.pi)), gain=1, least=0)
        if data.flip_sign and random.random() < 0.5:
            clip = -clip
        gain_db = random.uniform(*data.gain_db)
        return _amplify(clip, gain=10 ** (gain_db / 20), least=1)

    def _at_loudness(self, random: np.random.Generator, target_lufs: float) -> np.ndarray:
        """A clip at this loudness, or as near as its peak allows. Silence stays as it is."""
        for _ in range(QUIET_DRAWS):
            clip = self._draw(random)
            if (loudness := augmentation.lufs(clip, self._config.model.sample_rate)) > QUIET_LUFS:
                break
        if loudness <= augmentation.SILENCE_LUFS:
            return clip
        return _amplify(clip, gain=10 ** ((target_lufs - loudness) / 20), least=0)

    def _draw(self, random: np.random.Generator) -> np.ndarray:
        """A random part of a random recording. One that cannot be read is noted, and another is drawn."""
        model, samples = self._config.model, self._config.clip_samples
        # Audio that is read at a lower rate plays faster at the model's.
        rate = round(model.sample_rate / self._draw_speed(random))
        for _ in range(MAX_DRAWS):
            recording = self._recordings[np.searchsorted(self._ends, random.uniform(0, self._ends[-1]))]
            spare = recording.frames - math.ceil(samples * recording.sample_rate / rate)
            start = int(random.integers(max(0, spare) + 1))
            try:
                return fit(read_clip(recording, start, samples, rate, model.channels), samples)
            except CodecError as error:
                # Keeping the error would keep its traceback, and a resampler in it, alive until the program's exit.
                failure = str(error)
                self.unreadable.add(recording, error)
        raise CodecError(f"{MAX_DRAWS} clips in a row could not be read. The last: {failure}")

    def _draw_speed(self, random: np.random.Generator) -> float:
        """Even in pitch. A run without this augmentation makes no draw for it."""
        lowest, highest = self._config.data.speed
        return lowest if lowest == highest else lowest * (highest / lowest) ** random.random()

    @contextmanager
    def batches(self, steps: range, examples: Sequence[int]) -> Iterator[Iterator[np.ndarray]]:
        """The batches of `steps`, read ahead on threads."""
        import grain

        threads = self._config.data.threads
        dataset = grain.MapDataset.source(steps).map(lambda step: self.batch(step, examples))
        options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=2 * threads)
        with closing(iter(dataset.to_iter_dataset(options))) as iterator:
            yield iterator


def _amplify(clip: np.ndarray, gain: float, least: float) -> np.ndarray:
    """Multiply by `gain`. If that would clip, the gain is lowered to what fits, but not to below `least`."""
    gain_to_full_scale = 1 / (np.abs(clip).max() + 1e-9)
    return clip * np.float32(min(gain, max(least, gain_to_full_scale)))


class Excerpt(NamedTuple):
    """A fixed part of a recording. `start` is in seconds."""

    recording: Recording
    start: float
    seconds: float

    def read(self, sample_rate: int, channels: int) -> np.ndarray:
        start = int(self.start * self.recording.sample_rate)
        return read_clip(self.recording, start, round(self.seconds * sample_rate), sample_rate, channels)

    def __str__(self) -> str:
        return self.recording.name + (f" from {self.start:g} s" if self.start else "")


def spread(recordings: Sequence[Recording], seconds: float, limit: int) -> list[Excerpt]:
    """The recordings cut into consecutive clips; if those are more than `limit`, an even spread of them."""
    counts = np.array([max(1, round(recording.seconds / seconds)) for recording in recordings])
    ends = np.cumsum(counts)
    positions = np.linspace(0, ends[-1] - 1, min(limit, ends[-1])).round().astype(int)
    files = np.searchsorted(ends, positions, side="right")
    starts = (positions - ends[files] + counts[files]) * seconds
    return [Excerpt(recordings[file], float(start), seconds) for file, start in zip(files, starts, strict=True)]
