"""A run's training clips and validation clips."""

import hashlib
from contextlib import suppress

import numpy as np

from codec.config.run import RunConfig
from codec.data import SAMPLE, corpus, sources
from codec.data.clips import ClipSampler, spread
from codec.errors import CodecError
from codec.training.display import Display


class Inputs:
    def __init__(self, config: RunConfig, display: Display) -> None:
        self._config, self._display = config, display
        settings, shares = config.data, []
        self.training: list[corpus.Recording] = []
        self.held_out = self._index(settings.valid) if settings.valid else []
        for number, source in enumerate(settings.sources or [str(SAMPLE)]):
            training, held_out = corpus.split(self._index(source), 0 if settings.valid else settings.valid_share)
            seconds = [item.seconds for item in training]
            scale = settings.weights[number] / sum(seconds) if settings.weights else 1
            shares += [scale * duration for duration in seconds]
            self.training += training
            self.held_out += held_out
        origin = "" if settings.sources else " of the bundled sample (--data gives your own)"
        display.say(
            f"Training on {corpus.amount(self.training)}{origin}; validating on {corpus.amount(self.held_out)}."
        )
        if not self.held_out and config.train.validate_every:
            display.warn("no file is held out, so the validation scores are of training audio.")
        self.sampler = ClipSampler(self.training, config, shares)

    def fingerprint(self) -> str:
        """Equal wherever the same files lie."""
        listing = repr([(item.name, item.sample_rate, item.frames) for item in self.training])
        return f"{corpus.amount(self.training)} with hash {hashlib.sha256(listing.encode()).hexdigest()[:12]}"

    def validation_clips(self) -> list[np.ndarray]:
        """[channels, samples] each, without the silent and the damaged."""
        settings, model, clips = self._config.data, self._config.model, []
        for excerpt in spread(self.held_out or self.training, settings.valid_clip_seconds, settings.valid_clips):
            with suppress(CodecError):
                clips.append(excerpt.read(model.sample_rate, model.channels).T)
        return [clip for clip in clips if clip.any()]

    def _index(self, source: str) -> list[corpus.Recording]:
        found = sources.index(source)
        if found.left_out:
            self._display.warn(f"in {source}, {corpus.omissions(found.left_out)}")
        return found.recordings
