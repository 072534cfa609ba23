"""A run's training clips and validation clips."""

import hashlib
import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

import numpy as np

from codec.config.run import RunConfig
from codec.data import SAMPLE, corpus, members, sources, split
from codec.data.clips import ClipSampler, spread
from codec.data.corpus import Recording
from codec.data.sources import arrays
from codec.data.sources.arrays import Pairs
from codec.data.twins import Twins
from codec.errors import CodecError
from codec.runs.folder import RECORDINGS
from codec.runs.used_recordings import EarlierData
from codec.training import cores
from codec.training.layout import memory
from codec.training.report.display import Display

_LINE_SECONDS = 30


class Inputs:
    """Indexes a run's sources, splits them into `training` and `held_out` recordings, and says what it found."""

    def __init__(
        self,
        config: RunConfig,
        display: Display,
        earlier: EarlierData | None = None,
        alive: Callable[[], None] = lambda: None,
        in_memory: Mapping[str, Pairs] | None = None,
    ) -> None:
        """`earlier` is given when a run resumes. `alive` is called whenever indexing gets further.

        `in_memory` holds the recordings that a program gave, under the names by which the config lists them.
        """
        self._in_memory = in_memory or {}
        self._config = config
        self._display = display
        self._alive = alive
        self.earlier = earlier
        self._last_line = time.monotonic()
        # The processes talk for this, so it comes before indexing, which takes each a different time.
        default_workers = cores.default_workers(config.mesh.timeout_seconds)
        settings = config.data
        corpora = [self._index(source) for source in settings.sources or [str(SAMPLE)]]
        given = self._index(settings.valid) if settings.valid else []
        self._twins = Twins(itertools.chain(*corpora, given), earlier.settled(settings) if earlier else ())
        # Twins are drawn as one, which may bring other recordings into validation, whose twins are then searched for.
        while True:
            self.held_out = given or [item for recordings in corpora for item in self._hold_out(recordings)]
            if not self._twins.search(self.held_out, alive):
                break
        self.training, shares = self._leave_out_validation(corpora)
        self.changes = earlier.changes(settings, self.training, self.held_out) if earlier else {}

        origin = "" if settings.sources else " of the bundled sample (--data gives your own)"
        display.say(
            f"Training on {corpus.amount(self.training)}{origin}; validating on {corpus.amount(self.held_out)}."
        )
        self._tell_changes()
        if members.slow_to_sample(self.training):
            display.warn(
                "the shards compress many recordings together, so each clip unpacks far more than it needs, and "
                "training will wait for data. Run `codec prepare SOURCE OUTDIR` once, and train on OUTDIR."
            )
        if not self.held_out and config.train.validate_every:
            display.warn("no file is held out, so the validation scores are of training audio.")
        self.sampler = ClipSampler(self.training, config, shares, default_workers)
        self._excerpts = spread(self.held_out or self.training, settings.valid_clip_seconds, settings.valid_clips)
        if config.train.validate_every:
            seconds = sum(min(item.seconds, item.recording.seconds) for item in self._excerpts)
            size = round(seconds * config.clip_rate) * config.model.channels * 4
            memory.check([memory.Need("the validation clips", "data.valid_clips", host=2 * size)])

    def fingerprint(self) -> str:
        """A summary of the training recordings. It is equal on machines that hold the same audio at other paths."""
        listing = repr([(item.identity, item.sample_rate, item.frames) for item in self.training])
        return f"{corpus.amount(self.training)} with hash {hashlib.sha256(listing.encode()).hexdigest()[:12]}"

    def validation_clips(self) -> list[np.ndarray]:
        """The clips to validate on, each [channels, samples] at `clip_rate`. Silent and damaged ones are left out."""
        clips = []
        for excerpt in self._excerpts:
            with suppress(CodecError):
                clips.append(excerpt.read(self._config.clip_rate, self._config.model.channels).T)
        return [clip for clip in clips if clip.any()]

    def _tell_changes(self) -> None:
        display, earlier = self._display, self.earlier
        new, gone, crossed = (self.changes.get(key, 0) for key in ("new", "gone", "changed_sides"))
        if new or gone:
            tell = display.warn if gone else display.say
            tell(f"{new:,} recordings are new since the run's last step, and {gone:,} are gone.")
        if crossed:
            display.warn(
                f"{crossed:,} recordings move between training and validation, so scores from here on do not compare "
                "with earlier ones, and may be of audio that was trained on."
            )
        if earlier and not earlier.rows and earlier.run.is_marked():
            display.warn(f"{earlier.run / RECORDINGS} is missing, so the validation split is drawn anew.")

    def _index(self, source: str) -> list[Recording]:
        in_memory = source.startswith(arrays.PREFIX)
        noun = "arrays" if in_memory else "files"

        def progress(done: int, total: int) -> None:
            self._alive()
            if total and time.monotonic() - self._last_line > _LINE_SECONDS:
                self._last_line = time.monotonic()
                self._display.say(f"Indexing {source}: {done:,} of {total:,} {noun}.")

        if in_memory:
            return self._index_arrays(source, progress)
        try:
            found = sources.index(source, progress, audio_only=True)
        except CodecError as error:
            before = self.earlier.settings if self.earlier else None
            if before and source in (*before.sources, before.valid):
                flag = "--valid" if source == before.valid else "--data"
                raise CodecError(f"{error} If this source of the run has moved, give its place with {flag}.") from None
            raise
        if found.left_out:
            self._display.warn(f"in {source}, {corpus.omissions(found.left_out, corpus.noun_of(found.recordings))}")
        return list(found.recordings)

    def _index_arrays(self, source: str, progress: Callable[[int, int], None]) -> list[Recording]:
        argument = source.removeprefix(arrays.PREFIX)
        if source not in self._in_memory:
            run = self.earlier.run if self.earlier else None
            call = f'"{run}"' if run else "..."
            raise CodecError(
                f"{run or 'This config'} takes its {'validation' if argument == 'valid' else 'training'} audio from "
                f"arrays of a Python program ({source}), and those are not stored. Give them again: "
                f"codec.train({call}, {argument}=...). To go on with files instead, name them with --{argument}."
            )
        thread_safe = self._config.data.threads > 1
        return list(arrays.index(self._in_memory[source], argument, progress, thread_safe).recordings)

    def _hold_out(self, recordings: Sequence[Recording]) -> list[Recording]:
        """Takes one source's recordings, and returns those that go to validation."""
        settings = self._config.data
        if not settings.sources:
            sides = split.held_out_by_name(recordings, settings.valid_share)
        elif self.earlier:
            sides = self.earlier.held_out(recordings, settings.valid_share, self._twins.key)
        else:
            sides = split.held_out(recordings, settings.valid_share, key=self._twins.key)
        return [item for item, held in zip(recordings, sides, strict=True) if held]

    def _leave_out_validation(self, corpora: Sequence[Sequence[Recording]]) -> tuple[list[Recording], list[float]]:
        """The training recordings and their shares of the clips. What overlaps validation audio is left out."""
        settings, key = self._config.data, self._twins.key
        held_keys = set(map(key, self.held_out))
        training: list[Recording] = []
        taken: list[Recording] = []
        shares: list[float] = []
        for number, recordings in enumerate(corpora):
            if settings.valid:
                validated = split.overlapping(recordings, self.held_out, key)
            else:
                validated = [key(item) in held_keys for item in recordings]
            own = [item for item, held in zip(recordings, validated, strict=True) if not held]
            taken += itertools.compress(recordings, validated)
            seconds = [item.seconds for item in own]
            share_a_second = settings.weights[number] / sum(seconds) if settings.weights and own else 1
            shares += [share_a_second * duration for duration in seconds]
            training += own
        if not training:
            raise CodecError(
                "Every training file is also a validation file, and those are never trained on. Leave out --valid "
                "(data.valid=null) to hold out a share, and add data.valid_share=0 to train on all."
            )
        if settings.valid and taken:
            self._display.say(f"Took {corpus.amount(taken)} out of training, since {settings.valid} holds them too.")
        return training, shares
