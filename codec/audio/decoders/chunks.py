"""The headers of WAV and AIFF files, whose sizes are often wrong: where the samples really lie."""

import re
import struct
from typing import Literal, NamedTuple

from codec.audio.decoders.content import Content

_ORDERS: dict[bytes, Literal["little", "big"]] = {b"RIFF": "little", b"RF64": "little", b"RIFX": "big", b"FORM": "big"}
_WRAP = 1 << 32
_WAV_START = re.compile(b"RIFF....WAVE", re.DOTALL)
_MAX_SEARCHED_BYTES = 1 << 30
_MAX_CHUNKS = 1000
_PCM, _FLOAT, _MP3, _EXTENSIBLE = 1, 3, 0x55, 0xFFFE


class Samples(NamedTuple):
    begin: int
    end: int
    size_is_wrong: bool
    """Whether they go on past the size in the header, where libsndfile would stop."""
    big_endian: bool
    channel_mask: int
    is_mp3: bool


def find_samples(content: Content) -> Samples | None:
    """Where the samples of a WAV or AIFF file are, or None for another format. Notes the problems that it sees."""
    head = content.read(0, 12)
    order = _ORDERS.get(head[:4])
    if order is None or head[8:] not in (b"WAVE", b"AIFF", b"AIFC"):
        return None
    before: dict[bytes, bytes] = {}
    begin = 12
    for _ in range(_MAX_CHUNKS):
        header = content.read(begin, 48)
        if len(header) < 8:
            return None
        kind, declared = header[:4], int.from_bytes(header[4:8], order)
        begin += 8
        if kind in (b"data", b"SSND"):
            break
        before[kind] = header[8 : 8 + declared]
        begin += declared + declared % 2
    else:
        return None
    if head[:4] == b"RF64":
        declared = int.from_bytes(before.get(b"ds64", b"")[8:16], order)
    size = _true_size(content, begin, declared, order)
    encoding, mask = _format(content, before.get(b"fmt ", b""), order)
    if head[8:] == b"AIFF" and len(common := before.get(b"COMM", b"")) >= 8:
        channels, frames, bits = struct.unpack_from(">HIH", common)
        offset = int.from_bytes(header[8:12], order)
        if frames and size == declared and abs(8 + offset + channels * frames * -(-bits // 8) - size) > 1:
            content.problems.append("has a header that contradicts itself, so it may be read wrongly")
    if kind == b"SSND":
        begin, size = begin + 8, size - 8
        declared = max(0, declared - 8)
    return Samples(begin, begin + size, size > declared, order == "big", mask, encoding == _MP3)


def may_be_joined(content: Content) -> bool:
    """Whether it is a WAV file whose header gives another size than its own, and is small enough to search."""
    head = content.read(0, 12)
    has_its_size = 8 + int.from_bytes(head[4:8], "little") == content.size
    return bool(_WAV_START.match(head)) and not has_its_size and content.size <= _MAX_SEARCHED_BYTES


def later_files(content: Content) -> list[int]:
    """The offsets at which further WAV files start, if several were joined. This reads the whole file."""
    return content.find_all(_WAV_START, 12, 1)


def _true_size(content: Content, begin: int, declared: int, order: Literal["little", "big"]) -> int:
    present = content.size - begin
    # A program that writes to a pipe cannot go back to fill the size in, and leaves zero or a number near a limit.
    near_a_limit = any(0 <= limit - declared <= 1 << 16 for limit in (0x7F00_0008, 1 << 31, _WRAP))
    size = declared + max(0, present - declared) // _WRAP * _WRAP
    if size <= present and _only_chunks_follow(content, begin + size, order):
        return size
    if near_a_limit or declared == 0 or (order == "big" and declared == 8):
        return present
    if size > present:
        content.problems.append(f"is cut short: it holds {present:,} of the {size:,} bytes of audio in its header")
        return present
    if present >= _WRAP:
        content.problems.append("is over 4 GiB and does not have the size in its header, so it was read to its end")
        return present
    content.problems.append(f"has {present - size:,} bytes after the end that its header gives, which were not read")
    return size


def _only_chunks_follow(content: Content, offset: int, order: Literal["little", "big"]) -> bool:
    """Whether the file ends at `offset`, or goes on with a tag or a chunk, and not with more samples."""
    following = content.read(offset, 9)
    if len(following) < 8:
        return True
    # Writers disagree on the byte of padding after a chunk of odd size.
    for header in (following[:8], following[1:]):
        fits = int.from_bytes(header[4:], order) <= content.size - offset
        is_name = all(32 <= byte < 127 for byte in header[:4]) and header[:4] != b"RIFF"
        if (is_name and fits) or header.startswith((b"ID3", b"TAG", b"LIST", b"APETAGEX")):
            return True
    is_padding = content.size - offset <= 4096 and not content.read(offset, 4096).strip(b"\0")
    return is_padding and int.from_bytes(content.read(offset - 4, 4)) != 0


def _format(content: Content, chunk: bytes, order: Literal["little", "big"]) -> tuple[int, int]:
    """The encoding and the channel mask in a WAV file's format chunk."""
    if len(chunk) < 16:
        return 0, 0
    fields = struct.unpack_from("<HHIIHH" if order == "little" else ">HHIIHH", chunk)
    encoding, channels, rate, byte_rate, frame_bytes, bits = fields
    sizes_agree = frame_bytes == channels * -(-bits // 8) and byte_rate == rate * frame_bytes
    if encoding in (_PCM, _FLOAT, _EXTENSIBLE) and not sizes_agree:
        content.problems.append("has a header that contradicts itself, so it may be read wrongly")
    return encoding, int.from_bytes(chunk[20:24], order) if encoding == _EXTENSIBLE else 0
