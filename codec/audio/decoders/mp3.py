"""Reading an MP3, which has no index, from any sample. FFmpeg decodes the frames, and a pattern finds them.

FFmpeg's own reader reaches a frame only by parsing all before it, so a clip of a song takes several times as long.
libsndfile garbles the start of each block of an MP3 that is read.
"""

import re
import sys
from array import array
from collections.abc import Iterator
from functools import cache, cached_property
from itertools import chain, islice, product
from typing import Any

import numpy as np

from codec.audio.decoders.blocks import between, gathered
from codec.audio.decoders.content import Content
from codec.audio.decoders.ffmpeg import PacketDecoder
from codec.audio.decoders.interface import BLOCK

_RATES = {
    (version, index << 2): rate // divisor
    for version, divisor in ((0xFA, 1), (0xF2, 2), (0xE2, 4))
    for index, rate in enumerate((44100, 48000, 32000))
}
"""Sample rates, by the bits of a header's second and third bytes that tell them."""
_XING = re.compile(rb".{13,36}?(Xing|Info)\0\0\0\x0f(....)(....).{104}(?:(?:LAME|Lav[fc]).{17}(...))?", re.DOTALL)
"""The frame without audio that encoders put first: the number of frames, their bytes, and the delay and padding."""
_MPEG1_KBPS = (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320)
_MPEG2_KBPS = (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160)
_DECODER_DELAY = 529
_STRIDE = 64
"""The frames that one match of a pattern passes."""
_OVERLAPPING_FRAMES = 3
_RESERVOIR_BYTES, _MAX_HEADER_BYTES = 511, 38
"""A frame's data may begin so many bytes of data earlier, in the frames before it."""
_LARGE_BYTES = 1 << 25
"""In a larger file, finding all strides once costs less than walking to each clip."""


def is_mp3(content: Content) -> bool:
    """Any bytes may look like one frame, so it takes three in a row."""
    rate = _sample_rate(head := content.read(0, 1 << 13))
    return bool(rate and _pattern(rate, 3).match(head))


class Mp3Decoder:
    def __init__(self, content: Content) -> None:
        head = content.read(0, 1 << 11)
        self.sample_rate, self.channels = _sample_rate(head), 1 if head[3] >= 0xC0 else 2
        self._frame_samples = 1152 if self.sample_rate >= 32000 else 576
        first = _pattern(self.sample_rate, 1).findall(head)[0]
        has_audio = not re.search(b"Xing|Info|VBRI", first[:40])
        self._audio = content.part(0 if has_audio else len(first), content.size)
        kind, count, size, trim = xing.groups(b"") if (xing := _XING.match(first)) else (b"",) * 4
        delay, padding = divmod(int.from_bytes(trim), 1 << 12)
        self._delay, self._padding = delay + _DECODER_DELAY if trim else 0, max(0, padding - _DECODER_DELAY)
        self._count, self._size = int.from_bytes(count), int.from_bytes(size) - len(first)
        self.is_whole = self._count > 0 and self._size <= self._audio.size <= self._audio.after_tags(self._size)
        """Whether the header accounts for all of the file's bytes, so that its length can be trusted."""
        self._has_constant_bitrate = self.is_whole and kind == b"Info"

    @cached_property
    def frames(self) -> int:
        count = self._count
        if not self.is_whole:
            passed, offset = self._nearest(sys.maxsize)
            count = passed + sum(1 for _ in self._frames_from(offset))
        if count < self._count:
            self._audio.note_shortfall(count, self._count, self.sample_rate / self._frame_samples)
        return max(0, count * self._frame_samples - self._delay - self._padding * (count == self._count))

    @property
    def declared_frames(self) -> int:
        return self.frames

    def blocks(self, start: int = 0, size: int = BLOCK) -> Iterator[np.ndarray]:
        import av

        first = (start + self._delay) // self._frame_samples
        passed, offset = self._nearest(max(0, first - 2 * _STRIDE))
        frames = self._frames_from(offset)
        earlier = list(islice(frames, first - passed))
        run_up, data_bytes = _OVERLAPPING_FRAMES, 0
        while run_up < len(earlier) and data_bytes < _RESERVOIR_BYTES:
            run_up += 1
            data_bytes += max(1, len(earlier[-run_up]) - _MAX_HEADER_BYTES)
        origin = max(passed, first - run_up) * self._frame_samples - self._delay
        context = av.CodecContext.create("mp3float", "r")
        decoder = PacketDecoder(self._audio, context, self.sample_rate, self.channels, self._frame_samples)
        decoded = decoder.decode(map(_packet, chain(earlier[-run_up:], frames)))
        end = self.frames if self._count else sys.maxsize
        return gathered(between(decoded, start - origin, end - origin), size)

    def _nearest(self, number: int) -> tuple[int, int]:
        """The number and the offset of a frame that is quick to find, at or shortly before frame `number`."""
        if self._has_constant_bitrate:
            # Padding moves a frame by a byte or two from its share of the file.
            offset = max(0, number * self._size // self._count - 2)
            if (found := _pattern(self.sample_rate, 3).search(self._audio.read(offset, 1 << 13))) and found.start() < 5:
                return number, offset + found.start()
        if self._audio.version and self._audio.size > _LARGE_BYTES:
            offsets = self._audio.remembered(_stride_offsets, self.sample_rate, sys.maxsize)[: number // _STRIDE + 1]
        else:
            offsets = _stride_offsets(self._audio, self.sample_rate, number // _STRIDE)
        return (len(offsets) - 1) * _STRIDE, offsets[-1]

    def _frames_from(self, offset: int) -> Iterator[bytes]:
        """The bytes of each frame. Whatever lies between two frames is passed over."""
        frame = _pattern(self.sample_rate, 1)
        while data := self._audio.read(offset, 1 << 16):
            place = 0
            while found := frame.match(data, place):
                yield found[0]
                place = found.end()
            if not place:
                place = self._audio.after_tags(offset) - offset
                are_zeros_inside = not data[0] and offset + place < self._audio.size
                if not place or are_zeros_inside or offset < self._size:
                    self._audio.problems.append("is cut short or damaged: some of its bytes are not whole frames")
                    found = _pattern(self.sample_rate, 2).search(data)
                    place = found.start() if found else max(len(data) // 2, 1)
            offset += place


def _stride_offsets(audio: Content, sample_rate: int, most: int) -> "array[int]":
    """Zero, and the offsets after the first `most` strides. They end early at anything that is not a frame."""
    offsets, stride, base = array("q", [0]), _pattern(sample_rate, _STRIDE), -1
    while len(offsets) <= most and offsets[-1] != base:
        data = audio.read(base := offsets[-1], 1 << 19)
        while len(offsets) <= most and (found := stride.match(data, offsets[-1] - base)):
            offsets.append(base + found.end())
    return offsets


def _sample_rate(head: bytes) -> int:
    """That of the frame which starts with these bytes, or zero if none does."""
    return _RATES.get((head[1] & 0xFE, head[2] & 0x0C), 0) if len(head) > 2 and head[0] == 0xFF else 0


@cache
def _pattern(sample_rate: int, count: int) -> re.Pattern[bytes]:
    """Matches `count` frames in a row. A header's third byte gives the bitrate and padding, and so the frame's size."""
    ((version, rate_bits),) = (key for key, rate in _RATES.items() if rate == sample_rate)
    samples, bitrates = (1152, _MPEG1_KBPS) if sample_rate >= 32000 else (576, _MPEG2_KBPS)
    sizes = []
    for private, (index, kbps), padding in product((0, 1), enumerate(bitrates, 1), (0, 1)):
        third_byte = index << 4 | rate_bits | padding << 1 | private
        sizes.append(rb"\x%02x.{%d}" % (third_byte, samples * kbps * 125 // sample_rate + padding - 3))
    return re.compile(rb"(?:\xff[%c%c](?:%s)){%d}" % (version, version + 1, b"|".join(sizes), count), re.DOTALL)


def _packet(data: bytes) -> Any:
    """A packet of its own has the padding that FFmpeg reads past the end of damaged data."""
    import av

    packet = av.Packet(len(data))
    packet.update(data)
    return packet
