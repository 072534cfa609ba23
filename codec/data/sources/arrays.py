"""Recordings that a program holds: a sequence of (array, sample rate) pairs."""

import hashlib
import numbers
import sys
import threading
from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

import numpy as np

from codec.audio.decoders import BLOCK, check_level, check_rate, usual_stereo_mix
from codec.data.corpus import Corpus, Recording
from codec.data.index_cache import Progress
from codec.errors import CodecError

PREFIX = "python:"
"""In a config, the source `python:data` stands for the arrays of the argument `data`. Runs store this name."""
MAX_CHANNELS = 64
"""An array with more rows is a batch of recordings, or is transposed."""


class Pairs(Protocol):
    """Any sequence with random access of (array, sample rate) pairs. It may load an item when asked for it."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


def index(pairs: Pairs, argument: str, progress: Progress, thread_safe: bool = True) -> Corpus:
    """Read every pair once, to check it and to hash it. No audio is kept.

    Items are named `argument[0]` and so on. Unless `thread_safe`, only one thread at a time asks `pairs` for an item.
    """
    if len(pairs) == sys.maxsize:
        raise CodecError(f"{argument} repeats without end. Give each recording once; training draws its own clips.")
    reader = _Reader(pairs, nullcontext() if thread_safe else threading.Lock())
    recordings: list[Recording] = []
    for position in range(len(pairs)):
        name = f"{argument}[{position}]"
        audio, sample_rate = reader.read(position, name)
        identity = _identity(audio, sample_rate, name)
        recordings.append(ArrayRecording(name, name, sample_rate, audio.shape[1], identity, reader, position))
        progress(position + 1, len(pairs))
    return Corpus(recordings, left_out=[])


@dataclass(frozen=True)
class _Reader:
    pairs: Pairs
    lock: AbstractContextManager[Any]

    def read(self, position: int, name: str) -> tuple[np.ndarray, int]:
        """An item's [channels, samples] array, not copied, and its sample rate."""
        with self.lock:
            item = item_at(self.pairs, position, name)
        if not isinstance(item, tuple | list) or len(item) != 2:
            raise CodecError(
                f"{name} must be a pair (array, sample rate), not {type(item).__name__}. Give a list of pairs, such "
                "as [(audio, 16000)], or a list of sources, but not a mix."
            )
        sample_rate = _checked_rate(item[1], name)
        return _checked_audio(item[0], name), sample_rate


@dataclass(frozen=True, slots=True)
class ArrayRecording(Recording):
    """It asks the sequence for its item at each read, so a lazy sequence is never held in memory."""

    noun: ClassVar[str] = "array"
    is_in_memory: ClassVar[bool] = True
    reader: _Reader = field(compare=False, repr=False)
    position: int

    @property
    def location(self) -> str:
        return PREFIX + self.name

    def blocks(self, start: int = 0, size: int = BLOCK) -> Generator[np.ndarray, None, None]:
        audio, sample_rate = self.reader.read(self.position, self.name)
        if (audio.shape[1], sample_rate) != (self.frames, self.sample_rate):
            raise CodecError(
                f"{self.name} had {self.frames:,} samples at {self.sample_rate} Hz, and now has {audio.shape[1]:,} at "
                f"{sample_rate} Hz. An item must be the same each time that it is read."
            )
        mix = usual_stereo_mix(len(audio)) if len(audio) > 2 else None
        for block in _blocks(audio, start, size):
            yield block if mix is None else block @ mix

    def checksum(self) -> str:
        return self.identity


def item_at(pairs: Pairs, position: int, name: str) -> Any:
    """`pairs[position]`. If the user's code fails, the error names the item and keeps that traceback."""
    try:
        return pairs[position]
    except Exception as error:
        raise CodecError(f"{name} cannot be read: {error!r}.") from error


def _checked_rate(rate: Any, name: str) -> int:
    if getattr(rate, "ndim", None) == 0:
        rate = rate.item()
    if isinstance(rate, bool) or not isinstance(rate, numbers.Real) or not float(rate).is_integer():
        shown = repr(rate) if rate is None or isinstance(rate, numbers.Real | str) else type(rate).__name__
        raise CodecError(f"{name} must be (array, sample rate), with a whole number of Hz as the rate, not {shown}.")
    check_rate(sample_rate := int(float(rate)), name)
    return sample_rate


def _checked_audio(given: Any, name: str) -> np.ndarray:
    try:
        audio = np.asarray(given)
    except (ValueError, TypeError, RuntimeError) as error:
        raise CodecError(f"The audio of {name} cannot be made a NumPy array: {error}") from None
    if audio.dtype.kind in "iu":
        raise CodecError(
            f"{name} must be floating point, with full scale at 1, not {audio.dtype}. Divide 16-bit samples by 32768."
        )
    if audio.dtype.kind != "f" and audio.dtype.name != "bfloat16":
        raise CodecError(f"{name} must hold an array of floating point samples, not {audio.dtype}.")
    if audio.size == 0:
        raise CodecError(f"{name} holds no samples.")
    expected = f"{name} must be [channels, samples] or [samples], not {list(audio.shape)}."
    if audio.ndim not in (1, 2):
        raise CodecError(f"{expected} Give each recording as a pair of its own.")
    audio = np.atleast_2d(audio)
    channels, samples = audio.shape
    if channels > samples:
        raise CodecError(f"{expected} If it is [samples, channels], transpose it.")
    if channels > MAX_CHANNELS:
        raise CodecError(f"{expected} The limit is {MAX_CHANNELS} channels; give each recording as a pair of its own.")
    return audio


def _blocks(audio: np.ndarray, start: int, size: int) -> Iterator[np.ndarray]:
    """Float32 [samples, channels] pieces of [channels, samples] audio."""
    for first in range(start, audio.shape[1], size):
        with np.errstate(over="ignore"):  # What float32 cannot hold becomes infinite, and is refused as such.
            block = np.ascontiguousarray(audio[:, first : first + size].T, "<f4")
        yield block


def _identity(audio: np.ndarray, sample_rate: int, name: str) -> str:
    """A hash of the rate, the shape and all samples as float32. Raises if their level is impossible.

    Stored in runs: what goes into it must never change.
    """
    channels, samples = audio.shape
    digest = hashlib.sha256(f"{sample_rate} {channels} {samples}".encode())
    blocks = _blocks(audio, 0, BLOCK)
    for block in blocks:
        check_level(block, name, rest=blocks)
        digest.update(block.data)
    return digest.hexdigest()[:24]
