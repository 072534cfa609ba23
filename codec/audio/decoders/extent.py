"""Where a container says that its file ends. The decoders notice neither missing bytes nor a second file there."""

import struct
from typing import Literal, NamedTuple

from codec.audio.decoders.content import Content

_ASF = bytes.fromhex("3026b2758e66cf11a6d900aa0062ce6c")
_ASF_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
_ASF_IS_STREAMED = 1
_TS_SYNC, _TS_PACKET = b"G", 188
_MAX_PARTS = 64
_HEAD = 4 * _TS_PACKET


class AsfHeader(NamedTuple):
    size: int
    seconds: float


def problem(content: Content) -> str | None:
    """What is wrong with the file's size, in words that go on from its name."""
    head = content.read(0, _HEAD)
    if head[::_TS_PACKET] == 4 * _TS_SYNC:
        return "is cut short: it ends within a packet" if content.size % _TS_PACKET else None
    end = _stated_end(content, head)
    if end > content.size and head.startswith((b"caff", _ASF)):  # The other formats have checks of their own.
        return f"is cut short: it holds {content.size:,} of the {end:,} bytes in its header"
    signature = slice(4, 8) if head[4:8] == b"ftyp" else slice(0, 4)
    if end and content.read(end, 8)[signature] == head[signature]:
        return "is several files that were joined, so what follows the first may be missing or wrong"
    return None


def asf_header(content: Content) -> AsfHeader | None:
    """What a WMA file states, or None if it is another format or was written to a pipe."""
    offset = 30
    for _ in range(_MAX_PARTS if content.read(0, len(_ASF)) == _ASF else 0):
        if len(part := content.read(offset, 92)) < 92:
            break
        if part.startswith(_ASF_PROPERTIES):
            size, _, _, ticks, _, preroll_ms, flags = struct.unpack_from("<6QI", part, 40)
            return None if flags & _ASF_IS_STREAMED else AsfHeader(size, ticks / 1e7 - preroll_ms / 1e3)
        offset += int.from_bytes(part[16:24], "little")
    return None


def _stated_end(content: Content, head: bytes) -> int:
    """The size of the file by its header, or zero if that does not say."""

    def number(begin: int, end: int, order: Literal["little", "big"]) -> int:
        return int.from_bytes(head[begin:end], order)

    if head.startswith(b"FORM"):
        return 8 + number(4, 8, "big")
    if head.startswith(b"RIFF") and head[8:12] == b"WAVE":
        return 8 + number(4, 8, "little")
    if head.startswith(b"RF64"):
        return 8 + number(20, 28, "little")
    if head.startswith(b"riff"):  # Wave64
        return number(16, 24, "little")
    if head.startswith(b".snd"):
        return number(4, 8, "big") + number(8, 12, "big")
    if head.startswith(b"caff"):
        return _end_of_caf(content)
    if head[4:8] == b"ftyp":
        return _end_of_mp4(content)
    return header.size if head.startswith(_ASF) and (header := asf_header(content)) else 0


def _end_of_caf(content: Content) -> int:
    offset, has_audio = 8, False
    for _ in range(_MAX_PARTS):
        header = content.read(offset, 12)
        if len(header) < 12 or header.startswith(b"caff"):
            return offset
        size = int.from_bytes(header[4:], "big", signed=True)
        # Audio that was written to a pipe has the size -1. What follows the audio may be a tag, and not a chunk.
        if size < 0 or (has_audio and offset + size > content.size):
            break
        offset, has_audio = offset + 12 + size, has_audio or header.startswith(b"data")
    return 0


def _end_of_mp4(content: Content) -> int:
    offset = 0
    for _ in range(_MAX_PARTS):
        header = content.read(offset, 16)
        if offset and header[4:8] == b"ftyp":
            return offset
        size = int.from_bytes(header[:4], "big")
        size = int.from_bytes(header[8:], "big") if size == 1 else size
        if size < 8:
            break
        offset += size
    return 0
