"""Reading a clip, and drawing random ones with their augmentation."""

import math
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from codec.audio.decoders.blocks import between
from codec.audio.reading import conform, fit
from codec.config.run import DataConfig
from codec.data import augmentation
from codec.data.corpus import Recording
from codec.errors import CodecError

MAX_DRAWS = 100
QUIET_LUFS, QUIET_DRAWS = -40.0, 8
"""Where clips are brought to one loudness, a quieter one is mostly noise, so up to this many are drawn to avoid it."""
_MARGIN_SECONDS = 0.01
"""Read on both sides of a clip that is resampled, for the filter to settle in."""


def read_clip(
    recording: Recording, start: int, samples: int, sample_rate: int, channels: int, context: float = _MARGIN_SECONDS
) -> np.ndarray:
    """A [samples, channels] clip at `sample_rate`, from frame `start`. It is shorter if the recording ends first.

    The resampler sees `context` seconds on each side. Unless those are whole samples at both rates, the clip is off by
    a part of a sample.
    """
    ratio = recording.sample_rate / sample_rate
    margin = 0 if ratio == 1 else round(context * recording.sample_rate)
    lead = min(margin, start)
    wanted = lead + math.ceil(samples * ratio) + margin
    with closing(recording.blocks(start - lead, wanted)) as blocks:
        audio = conform(between(blocks, 0, wanted), recording.sample_rate, sample_rate, channels, recording.path)
        return np.concatenate(list(audio))[round(lead / ratio) :][:samples]


class ClipSettings(NamedTuple):
    """All of a config that clips depend on. It leaves out the model, whose class may be a program's own."""

    data: DataConfig
    seed: int
    sample_rate: int
    channels: int
    samples: int


@dataclass
class Drawer:
    """Draws training clips. A clip depends only on the seed, the step and its index in the global batch."""

    recordings: Sequence[Recording]
    ends: np.ndarray
    """The running sum of the recordings' chances."""
    settings: ClipSettings
    on_failure: Callable[[int, str], None]
    """Is given the number of a recording that cannot be read, and the reason."""

    def batch(self, step: int, examples: Sequence[int]) -> np.ndarray:
        """The clips of a step with these indices in its global batch, as [examples, samples, channels]."""
        return np.stack([self.clip(step, example) for example in examples])

    def clip(self, step: int, example: int) -> np.ndarray:
        """One [samples, channels] clip, with the augmentation that the config asks for."""
        random = np.random.default_rng([self.settings.seed, step, example])
        clip = self._with_gain(random)
        chance_of_two, chance_of_three = self.settings.data.mix
        roll = random.random()
        if roll < chance_of_two + chance_of_three:
            extra_draws = 2 if roll < chance_of_three else 1
            mixed = clip + sum(self._with_gain(random) for _ in range(extra_draws))
            clip = _amplify(mixed, gain=1, least=0)
        return clip

    def _with_gain(self, random: np.random.Generator) -> np.ndarray:
        data = self.settings.data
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
            if (loudness := augmentation.lufs(clip, self.settings.sample_rate)) > QUIET_LUFS:
                break
        if loudness <= augmentation.SILENCE_LUFS:
            return clip
        return _amplify(clip, gain=10 ** ((target_lufs - loudness) / 20), least=0)

    def _draw(self, random: np.random.Generator) -> np.ndarray:
        """A random part of a random recording. One that cannot be read is noted, and another is drawn."""
        samples, channels = self.settings.samples, self.settings.channels
        # Speeds are even in pitch, and a run with one speed makes no draw for it.
        lowest, highest = self.settings.data.speed
        speed = lowest if lowest == highest else lowest * (highest / lowest) ** random.random()
        # Audio that is read at a lower rate plays faster at the model's.
        rate = round(self.settings.sample_rate / speed)
        for _ in range(MAX_DRAWS):
            number = int(np.searchsorted(self.ends, random.uniform(0, self.ends[-1])))
            recording = self.recordings[number]
            spare = recording.frames - math.ceil(samples * recording.sample_rate / rate)
            start = int(random.integers(max(0, spare) + 1))
            try:
                return fit(read_clip(recording, start, samples, rate, channels), samples)
            except CodecError as error:
                # Keeping the error would keep its traceback, and a resampler in it, alive until the program's exit.
                failure = str(error)
                self.on_failure(number, failure)
        raise CodecError(f"{MAX_DRAWS} clips in a row could not be read. The last: {failure}")


def _amplify(clip: np.ndarray, gain: float, least: float) -> np.ndarray:
    """Multiply by `gain`. If that would clip, the gain is lowered to what fits, but not to below `least`."""
    gain_to_full_scale = 1 / (np.abs(clip).max() + 1e-9)
    return clip * np.float32(min(gain, max(least, gain_to_full_scale)))
