"""The pages of an Ogg file: where each of its chained streams lies, and whether pages are missing.

libsndfile stops after the first stream, and both libraries pass over a damaged page without a word.
"""

import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass

from codec.audio.decoders.content import Content

_HEADER = struct.Struct("<4sxBqIIIB")
_MAX_PAGE = _HEADER.size + 255 + 255 * 255
_READ_BYTES = 1 << 20
_FIRST, _LAST = 2, 4
_REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


@dataclass(slots=True)
class Link:
    """One of the streams that follow each other in the file, with any video that goes with it."""

    begin: int
    end: int
    problem: str | None = None
    last_page_ticks: int = 0
    """How far the last page moves the stream's clock on. For Vorbis, those are its samples."""


def links(content: Content) -> list[Link]:
    found: list[Link] = []
    expected: dict[int, int] = {}  # The next page number of each stream that has not ended.
    previous_flags = previous_time = 0
    for begin, end, flags, time, serial, number in _pages(content):
        if not found or (flags & _FIRST and not previous_flags & _FIRST):
            _close(found, bool(expected), content, begin)
            found.append(Link(begin, begin))
            expected = {}
        link = found[-1]
        if not flags & _FIRST and expected.get(serial) != number:
            link.problem = link.problem or f"is damaged near byte {link.end:,}, and the audio there is missing"
        expected[serial] = number + 1
        if flags & _LAST:
            del expected[serial]
        if time >= 0:  # A page in which no packet ends has no time.
            link.last_page_ticks, previous_time = max(0, time - previous_time), time
        link.end, previous_flags = end, flags
    _close(found, bool(expected), content, content.size)
    return found


def _close(found: list[Link], unfinished: bool, content: Content, next_begin: int) -> None:
    """Note what is wrong with the end of the last link, which is followed by another or by the file's end."""
    if not found or (link := found[-1]).problem:
        return
    following = content.read(link.end, min(next_begin - link.end, _MAX_PAGE)).strip(b"\0")
    if unfinished:
        link.problem = f"is cut short: its stream breaks off at byte {link.end:,}"
    elif following and not following.startswith((b"TAG", b"ID3", b"APETAGEX")):
        link.problem = f"has {next_begin - link.end:,} bytes at byte {link.end:,} that are not audio"


def _pages(content: Content) -> Iterator[tuple[int, int, int, int, int, int]]:
    """The start, end, flags, time, stream and number of each page whose checksum is right."""
    base = 0
    while data := content.read(base, _READ_BYTES + _MAX_PAGE):
        place = 0
        while 0 <= (begin := data.find(b"OggS", place)) < min(_READ_BYTES, len(data) - _HEADER.size + 1):
            _, flags, time, serial, number, checksum, segments = _HEADER.unpack_from(data, begin)
            body = begin + _HEADER.size + segments
            end = body + sum(data[body - segments : body])
            if _checksum(data[begin : begin + 22] + bytes(4) + data[begin + 26 : end]) == checksum:
                yield base + begin, base + end, flags, time, serial, number
                place = end
            else:
                place = begin + 1
        base += max(place, _READ_BYTES)


def _checksum(page: bytes) -> int:
    """Ogg's CRC is zlib's, with the bits in the opposite order and without its two inversions."""
    value = zlib.crc32(page.translate(_REVERSED_BITS), 0xFFFFFFFF) ^ 0xFFFFFFFF
    return int.from_bytes(value.to_bytes(4, "little").translate(_REVERSED_BITS), "big")
