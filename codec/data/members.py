"""Recordings that are members of a shard: audio files inside a tar, or values in a parquet file."""

import hashlib
import io
import os
import tarfile
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, BinaryIO, ClassVar

import numpy as np

from codec.audio.decoders import BLOCK, open_content
from codec.data import unpacking
from codec.data.corpus import Recording, content_identity
from codec.errors import CodecError

_READ_AT_ONCE_BYTES = 1 << 20
"""Up to this size, one read costs less than the many small ones that a decoder makes."""
_SLOW_BYTES = 1 << 20
"""Unpacking this much takes about as long as decoding a few clips."""


def window(file: BinaryIO, offset: int, size: int) -> Any:
    """`size` bytes of `file` from `offset`, as a seekable file of their own."""
    if size <= _READ_AT_ONCE_BYTES:
        file.seek(offset)
        return io.BytesIO(file.read(size))
    header = tarfile.TarInfo()
    header.offset_data, header.size = offset, size
    # This is how tarfile opens a member. Of its archive it needs only the file, which need not be a tar.
    return tarfile.ExFileObject(SimpleNamespace(fileobj=file), header)  # type: ignore[arg-type]


@dataclass(frozen=True, slots=True)
class ShardRecording(Recording):
    """A recording that is read from within the shard at `path`."""

    noun: ClassVar[str] = "recording"
    member: str
    """Its name within the shard, which no other recording there has."""
    stream: unpacking.Stream | None
    """The compressed stream that holds it, or None if its bytes lie in the shard as they are."""
    place: int
    """Its offset in that stream, or else in the shard."""
    size: int
    modified: int
    """The shard's time of change when it was indexed, in nanoseconds."""

    @property
    def location(self) -> str:
        return f"{os.path.abspath(self.path)}#{self.member}"

    def blocks(self, start: int = 0, size: int = BLOCK) -> Generator[np.ndarray, None, None]:
        with self._open() as content, open_content(content, f"{self.member} in {self.path}") as decoder:
            yield from decoder.blocks(start, size)

    def checksum(self) -> str:
        with self._open() as content:
            return hashlib.file_digest(content, "sha256").hexdigest()[:32]

    @contextmanager
    def _open(self) -> Iterator[Any]:
        try:
            with open(self.path, "rb") as file:
                if self.stream:
                    content = io.BytesIO(unpacking.UNPACKER.read(self.stream, self.place))
                else:
                    content = window(file, self.place, self.size)
                # In a shard that was written again, other audio may lie at the same place.
                if os.fstat(file.fileno()).st_mtime_ns != self.modified and content_identity(content) != self.identity:
                    raise CodecError(f"{self.path} has changed since it was indexed, and {self.member} has moved.")
                content.seek(0)
                yield content
        except (OSError, tarfile.ReadError) as error:
            raise CodecError(f"{self.path} cannot be read: {getattr(error, 'strerror', error)}.") from None


def slow_to_sample(recordings: Sequence[Recording]) -> bool:
    """Whether random clips of these recordings would spend most of their time on unpacking other recordings."""
    packed = [item for item in recordings if isinstance(item, ShardRecording) and item.stream]
    if sum(item.size for item in packed) <= unpacking.KEPT_BYTES:
        return False
    costs = sum(item.seconds * (item.place + item.size) for item in packed)
    return costs / sum(item.seconds for item in recordings) > _SLOW_BYTES
