"""Checking the pages of an Ogg file. Both libraries pass over a damaged or missing page without a word."""

import zlib
from typing import NamedTuple

from codec.audio.decoders.content import Content

_FIRST, _LAST = 2, 4
_REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


class Pages(NamedTuple):
    are_intact: bool
    later_starts: list[int]
    """The offsets of the streams that are chained to the first. libsndfile would stop before them."""


def check(content: Content) -> Pages:
    """This reads the whole file, up to any damage."""
    starts, offset, flags = [], 0, _FIRST
    while len(head := content.read(offset, 27 + 255)) > 27 and head.startswith(b"OggS"):
        page = content.read(offset, 27 + head[26] + sum(head[27 : 27 + head[26]]))
        # Ogg's CRC is zlib's, with the bits in the opposite order and without its two inversions.
        crc = zlib.crc32((page[:22] + bytes(4) + page[26:]).translate(_REVERSED_BITS), 0xFFFFFFFF) ^ 0xFFFFFFFF
        if crc.to_bytes(4).translate(_REVERSED_BITS) != page[22:26]:
            break
        if head[5] & _FIRST and not flags & _FIRST:
            starts.append(offset)
        offset, flags = content.after_tags(offset + len(page)), head[5]
    return Pages(bool(flags & _LAST) and offset >= content.size, starts)
