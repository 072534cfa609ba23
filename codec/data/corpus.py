"""Recordings, and their split into training and validation."""

import hashlib
import os
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from codec.data.decoders import BLOCK, open_decoder

_REASONS_SHOWN = 5


@dataclass(frozen=True, slots=True)
class Recording:
    name: str
    """Its path within the source, which stays the same when the source moves."""
    path: str
    sample_rate: int
    frames: int

    @property
    def seconds(self) -> float:
        return self.frames / self.sample_rate

    def blocks(self, start: int = 0, size: int = BLOCK) -> Generator[np.ndarray, None, None]:
        """Float32 [samples, channels] from `start` to the end, about `size` at a time."""
        with open_decoder(Path(self.path)) as decoder:
            yield from decoder.blocks(start, size)


@dataclass(frozen=True)
class Corpus:
    recordings: list[Recording]
    left_out: list[str]
    """Why, for each file that could not be used."""


def amount(recordings: Sequence[Recording]) -> str:
    seconds = sum(recording.seconds for recording in recordings)
    duration = f"{seconds / 3600:.2f} h" if seconds >= 600 else f"{seconds:.0f} s"
    return f"{len(recordings):,} file{'' if len(recordings) == 1 else 's'} ({duration})"


def omissions(reasons: Sequence[str]) -> str:
    shown = "".join(f"\n  {reason}" for reason in reasons[:_REASONS_SHOWN])
    count = f"{len(reasons):,} file{'s' if reasons[1:] else ''}"
    return f"left out {count}{', among them' if reasons[_REASONS_SHOWN:] else ''}:{shown}"


def split(recordings: Sequence[Recording], share: float) -> tuple[list[Recording], list[Recording]]:
    """Training and validation recordings. A file's side follows from its name, so it holds as a corpus grows."""
    draws = {name: _uniform(name) for name in {recording.name for recording in recordings}}
    if share == 0 or len(draws) == 1:
        return list(recordings), []
    held = {name for name, draw in draws.items() if draw < share} | {min(draws, key=draws.__getitem__)}
    held.discard(max(draws, key=draws.__getitem__))
    return [item for item in recordings if item.name not in held], [item for item in recordings if item.name in held]


def _uniform(name: str) -> float:
    return int.from_bytes(hashlib.sha256(os.fsencode(name)).digest()[:8]) / 2**64
