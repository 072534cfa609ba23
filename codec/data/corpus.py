"""Recordings, and what identifies them."""

import hashlib
import json
import os
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, ClassVar

import numpy as np

from codec.audio.decoders import BLOCK, open_decoder
from codec.errors import CodecError

_REASONS_SHOWN = 5
_PROBES, _PROBE_BYTES = 4, 1 << 14


@dataclass(frozen=True, slots=True)
class Recording:
    noun: ClassVar[str] = "file"
    """What messages call a recording of this kind."""
    is_in_memory: ClassVar[bool] = False
    """Whether it belongs to the running program, so that no other process can read it."""
    name: str
    """Its path within the source, for people to read. In a list it changes when the common folder does."""
    path: str
    sample_rate: int
    frames: int
    identity: str
    """A hash of its content, so it stays the same when the file is moved or renamed, or when its corpus grows."""
    text: str | None = field(default=None, kw_only=True)
    """Its transcript, exactly as the source gives it, if the source has one."""
    columns_json: str = field(default="", kw_only=True)
    """Its `columns` as a JSON object, or "" for none. A million of these take a third of the memory of dicts."""

    @property
    def columns(self) -> dict[str, Any]:
        """What else its row in a list or a shard says, such as its speaker, by the source's own headings."""
        return json.loads(self.columns_json or "{}", parse_constant=lambda not_a_number: None)

    @property
    def seconds(self) -> float:
        return self.frames / self.sample_rate

    @property
    def whole_identity(self) -> str:
        """The identity of the recording that it was cut from, or its own if it is whole."""
        return self.identity

    @property
    def offset(self) -> float:
        """How many seconds into that recording it starts."""
        return 0

    @property
    def location(self) -> str:
        """Where it is now. No other recording is at the same place."""
        return os.path.abspath(self.path)

    def blocks(self, start: int = 0, size: int = BLOCK) -> Generator[np.ndarray, None, None]:
        """Float32 [samples, channels] from `start` to the end, about `size` at a time."""
        try:
            with open_decoder(Path(self.path)) as decoder:
                yield from decoder.blocks(start, size)
        except OSError as error:
            raise CodecError(f"{self.path} cannot be read: {error.strerror}.") from None

    def checksum(self) -> str:
        """A hash of all of its content, whereas `identity` reads only parts of a file."""
        with open(self.path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:32]


def file_identity(path: str) -> str:
    """A hash of the file's size and of 64 KiB spread over it, so that indexing need not read a whole corpus.

    Stored in runs, tokens and prepared datasets: what goes into it must never change.
    """
    with open(path, "rb") as file:
        return content_identity(file)


def content_identity(file: BinaryIO) -> str:
    """The `file_identity` of a seekable file that is open already."""
    size = file.seek(0, os.SEEK_END)
    digest = hashlib.sha256(str(size).encode())
    for probe in range(_PROBES):
        file.seek(probe * max(0, size - _PROBE_BYTES) // (_PROBES - 1))
        digest.update(file.read(_PROBE_BYTES))
    return digest.hexdigest()[:24]


@dataclass(frozen=True)
class Corpus:
    recordings: Sequence[Recording]
    left_out: list[str]
    """A reason for each file that could not be used."""

    def check_most_are_usable(self, source: object) -> None:
        """Raise if more is left out than is there."""
        if len(self.left_out) > len(self.recordings):
            total = len(self.left_out) + len(self.recordings)
            raise CodecError(
                f"{len(self.left_out)} of the {total} {noun_of(self.recordings)}s in {source} cannot be read. "
                f"The first: {self.left_out[0]}"
            )


def noun_of(recordings: Sequence[Recording]) -> str:
    """What a message calls one of these recordings."""
    nouns = {recording.noun for recording in recordings} or {Recording.noun}
    return nouns.pop() if len(nouns) == 1 else "recording"


def amount(recordings: Sequence[Recording]) -> str:
    """Their number and duration, as in "12 files (93 s)"."""
    seconds = sum(recording.seconds for recording in recordings)
    duration = f"{seconds / 3600:.2f} h" if seconds >= 600 else f"{seconds:.0f} s"
    return f"{len(recordings):,} {noun_of(recordings)}{'' if len(recordings) == 1 else 's'} ({duration})"


def omissions(reasons: Sequence[str], noun: str = Recording.noun) -> str:
    """The part of a warning that says how many files were left out, and why for the first few."""
    shown = "".join(f"\n  {reason}" for reason in dict.fromkeys(reasons[:_REASONS_SHOWN]))
    count = f"{len(reasons):,} {noun}{'s' if len(reasons) > 1 else ''}"
    return f"left out {count}{', among them' if len(reasons) > _REASONS_SHOWN else ''}:{shown}"
