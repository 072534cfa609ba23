"""A run's training clips and validation clips."""

import hashlib
from collections.abc import Sequence

import numpy as np

from codec.config import Config
from codec.data import SAMPLE, corpus
from codec.data.clips import ClipSampler, fixed_clips
from codec.training.display import Display

_REASONS_SHOWN = 5


class Inputs:
    def __init__(self, config: Config, display: Display) -> None:
        self._config, self._display = config, display
        settings = config.data
        self.training = [item for source in settings.sources or [str(SAMPLE)] for item in self._index(source)]
        if settings.valid:
            self.held_out = self._index(settings.valid)
        else:
            self.training, self.held_out = corpus.split(self.training, settings.valid_share)
        origin = "" if settings.sources else " of the bundled sample (--data gives your own)"
        display.say(f"Training on {_amount(self.training)}{origin}; validating on {_amount(self.held_out)}.")
        if not self.held_out and config.train.validate_every:
            display.warn("no file is held out, so the validation scores are of training audio.")
        self.sampler = ClipSampler(self.training, config)

    def fingerprint(self) -> str:
        """Equal wherever the same files lie."""
        listing = repr([(item.name, item.sample_rate, item.frames) for item in self.training])
        return f"{_amount(self.training)} with hash {hashlib.sha256(listing.encode()).hexdigest()[:12]}"

    def validation_clips(self) -> list[np.ndarray]:
        """[channels, samples] each."""
        settings, model = self._config.data, self._config.model
        recordings = self.held_out or self.training
        clips = fixed_clips(
            recordings, settings.valid_clip_seconds, settings.valid_clips, model.sample_rate, model.channels
        )
        return [clip.T for clip in clips if clip.any()]

    def _index(self, source: str) -> list[corpus.Recording]:
        found = corpus.index(source)
        if found.left_out:
            reasons = "".join(f"\n  {reason}" for reason in found.left_out[:_REASONS_SHOWN])
            self._display.warn(f"left out {len(found.left_out)} file(s) of {source}, among them:{reasons}")
        return found.recordings


def _amount(recordings: Sequence[corpus.Recording]) -> str:
    seconds = sum(recording.seconds for recording in recordings)
    duration = f"{seconds / 3600:.2f} h" if seconds >= 600 else f"{seconds:.0f} s"
    return f"{len(recordings)} file{'' if len(recordings) == 1 else 's'} ({duration})"
