"""Segments: a start and a duration within any recording."""

import hashlib
import os
import threading
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass
from functools import lru_cache
from typing import ClassVar

import numpy as np

from codec.audio.decoders import BLOCK
from codec.data.corpus import Recording
from codec.errors import CodecError

TOLERANCE_SECONDS = 0.5
"""How far a segment may pass the end of its recording, and be clipped. Kaldi allows the same."""
_HASHING = [threading.Lock() for _ in range(64)]
"""Threads that want the checksum of one file take turns, so that only the first computes it."""


@dataclass(frozen=True, slots=True)
class Segment(Recording):
    """A part of the recording `whole`, from its frame `start` on. Make one with `segment_of`."""

    noun: ClassVar[str] = "segment"
    whole: Recording
    start: int
    channel: int | None = None
    """The one channel of a stereo recording that it takes, or None for all."""

    @property
    def whole_identity(self) -> str:
        return self.whole.whole_identity

    @property
    def offset(self) -> float:
        return self.whole.offset + self.start / self.sample_rate

    @property
    def location(self) -> str:
        return f"{self.whole.location}#{_span(self.start, self.frames, self.channel)}"

    def blocks(self, start: int = 0, size: int = BLOCK) -> Generator[np.ndarray, None, None]:
        left = self.frames - start
        if left <= 0:
            return
        with closing(self.whole.blocks(self.start + start, min(size, left))) as blocks:
            for block in blocks:
                if self.channel is not None and self.channel >= block.shape[1]:
                    raise CodecError(f"{self.path} has no channel {self.channel}, which {self.name} asks for.")
                yield block[:left] if self.channel is None else block[:left, self.channel : self.channel + 1]
                left -= len(block)
                if left <= 0:
                    return
        raise CodecError(f"{self.path} ends {left / self.sample_rate:.3g} s before its segment {self.name} does.")

    def checksum(self) -> str:
        status = os.stat(self.path) if os.path.exists(self.path) else None
        with _HASHING[hash(self.path) % len(_HASHING)]:
            whole = _checksum_of(self.whole, status and (status.st_size, status.st_mtime_ns))
        return hashlib.sha256(f"{whole}#{_span(self.start, self.frames, self.channel)}".encode()).hexdigest()[:32]


@lru_cache(1024)
def _checksum_of(whole: Recording, size_and_time: object) -> str:
    """A long file is hashed once for all its segments, until it changes."""
    return whole.checksum()


def segment_of(
    whole: Recording,
    start: float,
    seconds: float | None,
    *,
    name: str | None = None,
    text: str | None = None,
    channel: int | None = None,
    columns_json: str = "",
) -> Segment:
    """The `seconds` of `whole` that begin at `start` seconds, or all the rest if `seconds` is None.

    Without a `name`, it is called after its recording and its times, as in `talk.flac#0.5-2`.
    """
    end = whole.seconds if seconds is None else start + seconds
    is_inside = 0 <= start < end <= whole.seconds + TOLERANCE_SECONDS
    first = frames = 0
    if is_inside:
        first = _frames(start, whole.sample_rate)
        frames = min(whole.frames - first, whole.frames if seconds is None else _frames(seconds, whole.sample_rate))
    if frames <= 0:
        fault = "is not within" if start < end or seconds is None else "takes nothing of"
        raise CodecError(
            f"The segment {name + ' ' if name else ''}from {start:g} s to {end:g} s {fault} {whole.path}, which lasts "
            f"{whole.seconds:g} s."
        )
    # Stored in runs, tokens and prepared datasets: what goes into the identity must never change.
    identity = hashlib.sha256(f"{whole.identity}#{_span(first, frames, channel)}".encode()).hexdigest()[:24]
    name = name or f"{whole.name}#{start:.10g}-{end:.10g}{'' if channel is None else f'-ch{channel}'}"
    return Segment(
        name, whole.path, whole.sample_rate, frames, identity, whole, first, channel,
        text=text, columns_json=columns_json,
    )  # fmt: skip


def _frames(seconds: float, sample_rate: int) -> int:
    """Halves go up, as in Lhotse, even where floating point has left one a little short."""
    return int(round(seconds * sample_rate, 8) + 0.5)


def _span(start: int, frames: int, channel: int | None) -> str:
    return f"{start}+{frames}" if channel is None else f"{start}+{frames}:{channel}"
