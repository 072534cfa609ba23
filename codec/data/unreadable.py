"""Counting the recordings that fail while a run is drawing clips from them."""

import threading
from collections.abc import Sequence
from contextlib import closing

import numpy as np

from codec.data.corpus import Recording
from codec.errors import CodecError

_SAMPLED = 64


class Unreadable:
    """The recordings that have failed so far. The loader's threads share one."""

    def __init__(self, recordings: Sequence[Recording]) -> None:
        self._recordings = recordings
        self._reasons: dict[str, str] = {}
        self._lock = threading.Lock()
        self._fatal: str | None = None

    def __len__(self) -> int:
        return len(self._reasons)

    @property
    def reasons(self) -> list[str]:
        with self._lock:
            return list(self._reasons.values())

    def add(self, number: int, reason: str) -> None:
        """Note that the recording with this number has failed. Raises if most of the corpus has gone."""
        location = self._recordings[number].location
        with self._lock:
            if location not in self._reasons:
                self._reasons[location] = reason
                # Waiting until half of a large corpus has been drawn would take hours, so a sample is tried.
                is_power_of_two = len(self).bit_count() == 1
                if is_power_of_two or len(self) % _SAMPLED == 0:
                    self._fatal = self._fatal or self._try_sample()
            if self._fatal:
                raise CodecError(self._fatal)

    def _try_sample(self) -> str | None:
        """Read an even sample of all recordings. Returns the error message if most of it fails."""
        total = len(self._recordings)
        failures = []
        sample = np.linspace(0, total - 1, min(total, _SAMPLED)).round().astype(int)
        for index in sample:
            try:
                with closing(self._recordings[index].blocks(size=1)) as blocks:
                    next(blocks, None)
            except CodecError as error:
                failures.append(error)
        if 2 * len(failures) <= len(sample):
            return None
        return (
            f"Most of the {total:,} training {self._recordings[0].noun}s have gone since they were indexed: "
            f"{len(failures)} of the {len(sample)} that were tried cannot be read. The first: {failures[0]} Put them "
            "back, and the same command goes on from the last checkpoint."
        )
