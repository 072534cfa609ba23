"""Checking the length in a FLAC file's header against its last frame, without decoding it."""

import re

from codec.audio.decoders.content import Content

_TAIL_BYTES = 1 << 16
"""How far from the end the last frame is looked for, if the header does not give the size of the largest."""
_TAG_BYTES = 512
_STREAM_START = re.compile(rb"fLaC[\x00\x80]\x00\x00\x22")
_BLOCK_SIZES = (0, 192, 576, 1152, 2304, 4608, 0, 0, 256, 512, 1024, 2048, 4096, 8192, 16384, 32768)


def ends_as_declared(content: Content) -> bool:
    """Whether a frame at the end of the file ends at the sample that the stream's header gives as its length."""
    info = content.read(content.after_id3() + 8, 18)
    block_size, largest_frame = int.from_bytes(info[2:4]), int.from_bytes(info[7:10])
    declared = int.from_bytes(info[13:18]) & (1 << 36) - 1
    count = min(content.size, (largest_frame or _TAIL_BYTES) + _TAG_BYTES)
    tail = content.read(content.size - count, count)
    for sync, unit in ((b"\xff\xf8", block_size), (b"\xff\xf9", 1)):
        place = len(tail)
        while (place := tail.rfind(sync, 0, place)) >= 0:
            number, samples = _frame_header(tail[place : place + 16].ljust(16, b"\0"))
            if samples and number * unit + samples == declared:
                return True
    return False


def later_streams(content: Content) -> list[int]:
    """The offsets at which further FLAC files start, if several were joined. This reads the whole file."""
    return content.find_all(_STREAM_START, 8, content.after_id3() + 1)


def _frame_header(header: bytes) -> tuple[int, int]:
    """A frame's number, which is coded like a UTF-8 character, and its number of samples."""
    leading_ones = 8 - (header[4] ^ 0xFF).bit_length()
    end = 4 + max(1, leading_ones)
    number = header[4] & 0x7F >> leading_ones
    for byte in header[5:end]:
        number = number << 6 | byte & 0x3F
    code = header[2] >> 4
    return number, int.from_bytes(header[end : end + code - 5]) + 1 if code in (6, 7) else _BLOCK_SIZES[code]
