"""Recordings that are members of a shard: audio files inside a tar, or values in a parquet file."""

import hashlib
import io
import os
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, BinaryIO, ClassVar, NamedTuple, cast

import numpy as np

from codec.audio.decoders import BLOCK, open_content
from codec.data import unpacking
from codec.data.corpus import Recording, content_identity
from codec.errors import CodecError

_READ_AT_ONCE_BYTES = 1 << 20
"""Up to this size, one read costs less than the many small ones that a decoder makes."""
_SLOW_BYTES = 1 << 21
"""Unpacking this much takes about as long as decoding a few clips."""


class Member(NamedTuple):
    """What indexing learns of one recording in a shard. The index cache stores it as a list in this order."""

    name: str
    stream: str | None
    """The compressed stream that holds it, or None if its bytes lie in the shard as they are."""
    place: int
    """Its offset in the shard, or its place in the stream."""
    size: int
    sample_rate: int
    frames: int
    identity: str
    text: str | None = None
    columns_json: str = ""


class Scan(NamedTuple):
    """What indexing learns of a shard."""

    members: list[Member]
    files: list[tuple[int, str, dict[str, Any]]]
    """The row, the path and the other cells of each recording that the shard names but does not hold."""
    left_out: list[str]
    warnings: list[str]
    doubts: Sequence[str] = ()
    """A message for each transcript that is ambiguous."""
    no_audio: str = ""
    """If it is a sound archive or table of other things, the message that says so."""


def probe(content: BinaryIO, name: str) -> tuple[int, int, str]:
    """The sample rate, length and identity of an audio file in a shard. `name` is what messages call it."""
    with open_content(content, name) as decoder:
        sample_rate, frames = decoder.sample_rate, decoder.frames
    if frames <= 0:
        raise CodecError(f"{name} holds no samples.")
    return sample_rate, frames, content_identity(content)


def window(file: BinaryIO, offset: int, size: int) -> BinaryIO:
    """`size` bytes of `file` from `offset`, as a seekable file of their own."""
    if size <= _READ_AT_ONCE_BYTES:
        file.seek(offset)
        return io.BytesIO(file.read(size))
    return cast(BinaryIO, _Window(file, offset, size))


class _Window(io.RawIOBase):
    def __init__(self, file: BinaryIO, offset: int, size: int) -> None:
        self._file, self._offset, self._size, self._position = file, offset, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origin = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}[whence]
        self._position = max(0, origin + offset)
        return self._position

    def readinto(self, buffer: Any) -> int:
        wanted = min(len(buffer), self._size - self._position)
        if wanted <= 0:
            return 0
        self._file.seek(self._offset + self._position)
        data = self._file.read(wanted)
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


@dataclass(frozen=True, slots=True)
class ShardRecording(Recording):
    """A recording that is read from within the shard at `path`."""

    noun: ClassVar[str] = "recording"
    member: str
    """Its name within the shard, which no other recording there has."""
    place: int
    size: int
    pack: unpacking.Pack | None
    """None if its bytes lie in the shard as they are."""
    modified: int
    """The shard's time of change when it was indexed, in nanoseconds."""

    @property
    def location(self) -> str:
        return f"{os.path.abspath(self.path)}#{self.member}"

    @property
    def reading_order(self) -> tuple[str, int]:
        return (self.path, self.pack.stretch) if self.pack else ("", 0)

    def blocks(self, start: int = 0, size: int = BLOCK) -> Generator[np.ndarray, None, None]:
        with self._open() as content, open_content(content, f"{self.member} in {self.path}") as decoder:
            yield from decoder.blocks(start, size)

    def checksum(self) -> str:
        with self._open() as content:
            return hashlib.file_digest(cast(io.RawIOBase, content), "sha256").hexdigest()[:32]

    @contextmanager
    def _open(self) -> Iterator[BinaryIO]:
        try:
            with open(self.path, "rb") as file:
                if self.pack:
                    content: BinaryIO = io.BytesIO(unpacking.UNPACKER.read(self.pack, self.place))
                else:
                    content = window(file, self.place, self.size)
                # In a shard that was written again, other audio may lie at the same place.
                if os.fstat(file.fileno()).st_mtime_ns != self.modified and content_identity(content) != self.identity:
                    raise CodecError(f"{self.path} has changed since it was indexed, and {self.member} has moved.")
                content.seek(0)
                yield content
        except OSError as error:
            raise CodecError(f"{self.path} cannot be read: {error.strerror}.") from None


def slow_to_sample(recordings: Sequence[Recording]) -> bool:
    """Whether random clips of these recordings would spend most of their time on unpacking other recordings."""
    packed = [(item, item.pack) for item in recordings if isinstance(item, ShardRecording) and item.pack]
    if sum(item.size for item, _ in packed) <= unpacking.KEPT_BYTES:
        return False
    mean_cost = sum(item.seconds * pack.cost for item, pack in packed) / sum(item.seconds for item in recordings)
    return mean_cost > _SLOW_BYTES
