"""Random clips for training and fixed ones for validation."""

import copy
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np

from codec.config.run import RunConfig
from codec.data import workers
from codec.data.corpus import Recording
from codec.data.drawing import ClipSettings, Drawer, read_clip
from codec.data.unreadable import Unreadable

_CLIPS_A_TASK = 16
"""Readers share each batch, so that the number of batches in memory need not grow with theirs."""
_BATCHES_AHEAD, _TASKS_A_READER = 4, 3
"""Reading is ahead of training by at least this much."""
_PATIENCE_SECONDS = 1
_Order = tuple[np.ndarray, list[Future[None]]]
"""A batch, and the tasks that are filling it."""


class ClipSampler:
    """A run's training clips. A clip depends only on the seed, the step and its index in the global batch."""

    def __init__(
        self,
        recordings: Sequence[Recording],
        config: RunConfig,
        shares: Sequence[float] | None = None,
        default_workers: int = 0,
    ) -> None:
        """`shares` are the recordings' relative chances; by default their durations.

        `default_workers` is the number of worker processes if the config gives none.
        """
        data = config.data
        ends = np.cumsum(shares or [recording.seconds for recording in recordings])
        settings = ClipSettings(data, config.train.seed, config.clip_rate, config.model.channels, config.drawn_samples)
        self.unreadable = Unreadable(recordings)
        self._drawer = Drawer(recordings, ends, settings, self.unreadable.add)
        self.has_arrays = any(recording.is_in_memory for recording in recordings)
        self.workers = default_workers if data.workers is None else data.workers
        """The number of processes that read the clips of `batches`. With 0, threads of this process do."""
        if self.has_arrays:
            self.workers = 0

    def with_length(self, samples: int) -> "ClipSampler":
        """A sampler of the same audio whose clips have another length."""
        other = copy.copy(self)
        other._drawer = replace(self._drawer, settings=self._drawer.settings._replace(samples=samples))
        return other

    def batch(self, step: int, examples: Sequence[int]) -> np.ndarray:
        """The clips of a step with these indices in its global batch, as [examples, samples, channels]."""
        return self._drawer.batch(step, examples)

    @contextmanager
    def batches(
        self, steps: range, examples: Sequence[int], impatient: Callable[[], bool] = lambda: False
    ) -> Iterator[Iterator[np.ndarray]]:
        """The batches of `steps`, which are read ahead from now on.

        They end early if one after the first is late while `impatient()` holds, since a read can hang for good.
        """
        settings = self._drawer.settings
        readers = self.workers or settings.data.threads
        parts = [slice(first, first + _CLIPS_A_TASK) for first in range(0, len(examples), _CLIPS_A_TASK)]
        ahead = max(_BATCHES_AHEAD, math.ceil(_TASKS_A_READER * readers / len(parts)))
        with ExitStack() as cleanup:
            threads = ThreadPoolExecutor(readers, "clips")
            cleanup.callback(threads.shutdown, cancel_futures=True)
            # With workers, each thread waits for one. The workers are ended first, which ends those waits.
            draw = cleanup.enter_context(workers.started(readers, self._drawer)) if self.workers else self.batch

            def fill(batch: np.ndarray, step: int, part: slice) -> None:
                batch[part] = draw(step, examples[part])

            def order(step: int) -> _Order:
                batch = np.empty((len(examples), settings.samples, settings.channels), np.float32)
                return batch, [threads.submit(fill, batch, step, part) for part in parts]

            orders = map(order, steps)
            yield _delivered(deque(islice(orders, ahead)), orders, impatient)


def _delivered(placed: deque[_Order], further: Iterator[_Order], impatient: Callable[[], bool]) -> Iterator[np.ndarray]:
    """The batches of the orders that are placed. For each one that is taken, a further one is placed."""
    is_first = True
    while placed:
        batch, tasks = placed.popleft()
        placed.extend(islice(further, 1))
        while wait(tasks, _PATIENCE_SECONDS).not_done:
            if impatient() and not is_first:
                return
        for task in tasks:
            task.result()
        yield batch
        is_first = False


class Excerpt(NamedTuple):
    """A fixed part of a recording. `start` is in seconds."""

    recording: Recording
    start: float
    seconds: float

    def read(self, sample_rate: int, channels: int) -> np.ndarray:
        start = int(self.start * self.recording.sample_rate)
        # Versions at different rates are compared sample by sample, and a second is whole samples at every rate.
        return read_clip(self.recording, start, round(self.seconds * sample_rate), sample_rate, channels, context=1)

    def __str__(self) -> str:
        return self.recording.name + (f" from {self.start:g} s" if self.start else "")


def spread(recordings: Sequence[Recording], seconds: float, limit: int) -> list[Excerpt]:
    """The recordings cut into consecutive clips; if those are more than `limit`, an even spread of them."""
    counts = np.array([max(1, round(recording.seconds / seconds)) for recording in recordings])
    ends = np.cumsum(counts)
    total = int(ends[-1])
    positions = np.linspace(0, total - 1, min(limit, total)).round().astype(int)
    files = np.searchsorted(ends, positions, side="right")
    starts = (positions - ends[files] + counts[files]) * seconds
    return [Excerpt(recordings[file], float(start), seconds) for file, start in zip(files, starts, strict=True)]
