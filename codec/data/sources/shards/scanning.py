"""What indexing learns of a shard, and how much the shard may unpack to meanwhile."""

from collections.abc import Sequence
from typing import Any, BinaryIO, NamedTuple

from codec.audio.decoders import open_content
from codec.data.corpus import content_identity
from codec.errors import CodecError


class Member(NamedTuple):
    """One recording in a shard, with the fields of a `ShardRecording`. `stream` is the name of its stream, or ""."""

    name: str
    stream: str
    place: int
    size: int
    sample_rate: int
    frames: int
    identity: str
    text: str | None = None
    columns_json: str = ""


class Scan(NamedTuple):
    found: Sequence[Member | str] = ()
    """Each recording, or the reason why it cannot be used."""
    files: Sequence[tuple[int, str, dict[str, Any]]] = ()
    """The row, the path and the other cells of each recording that the shard names but does not hold."""
    lost_texts: Sequence[str] = ()
    """A reason for each transcript that cannot be used."""
    doubts: Sequence[str] = ()
    """A message for each transcript that is ambiguous."""
    no_audio: str = ""
    """If it is a sound archive or table of other things, the message that says so."""


def probe(content: BinaryIO, name: str) -> tuple[int, int, str] | str:
    """The sample rate, length and identity of the audio file that messages call `name`, or why it cannot be used."""
    try:
        with open_content(content, name) as decoder:
            sample_rate, frames = decoder.sample_rate, decoder.frames
    except CodecError as error:
        return str(error)
    return (sample_rate, frames, content_identity(content)) if frames > 0 else f"{name} holds no samples."


class Allowance:
    """Keeps `size` bytes of the file at `path` from asking for gigabytes or for hours."""

    def __init__(self, path: str, size: int) -> None:
        self._path = path
        self.max_bytes = (1 << 26) + 100 * size
        self._max_entries = 10_000 + size  # A real recording takes hundreds of bytes.
        self._bytes = self._entries = 0

    def spend(self, size: int = 0, entries: int = 0) -> None:
        """Count bytes, and rows, headers or lines, that are about to be unpacked."""
        self._bytes += size
        self._entries += entries
        if self._bytes > self.max_bytes or self._entries > self._max_entries:
            raise CodecError(
                f"{self._path} unpacks to over {self.max_bytes:,} bytes or {self._max_entries:,} rows, headers or "
                "lines, the limit for its size. If it is sound, store it without compression or dictionaries."
            )
