"""Reading a file through FFmpeg: MP4, WebM, video, and whatever libsndfile cannot read.

A sample's position is its timestamp where those are exact. Elsewhere, as in WebM, whose timestamps are whole
milliseconds, it is the count of the samples before it.
"""

import os
from array import array
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import chain, islice
from typing import Any

import numpy as np

from codec.audio.decoders.blocks import gathered
from codec.audio.decoders.channels import remix, stereo_mix
from codec.audio.decoders.content import Content, Reader, tag_size
from codec.audio.decoders.interface import BLOCK, check_rate
from codec.errors import CodecError

BAD_PACKETS = "is cut short or damaged: some of its frames cannot be decoded"
_RUN_UP_SECONDS = 0.5
"""A lossy decoder needs some audio before the first sample that is wanted."""
_FIXED_FRAME_CODECS = ("aac", "ac3", "alac", "eac3", "flac", "mp2", "mp3float", "opus")
_FORMATS_WITH_LENGTH = ("aiff", "ape", "caf", "flac", "mov", "w64", "wv")
_LEADING_PACKETS = 8
"""The encoder's delay is cut from the first packets, so they are always decoded."""
_MAX_GAP_SECONDS = 60
"""A longer gap between two timestamps is more likely a damaged timestamp."""
_AVI_UNKNOWN_LENGTH = 1 << 30
_END = 1 << 62
_Placed = Iterator[tuple[int, np.ndarray]]
"""Blocks, each with the position of its first sample."""


@contextmanager
def _opened(content: Content) -> Iterator[Any]:
    """The file's audio stream."""
    import av

    # The prefix keeps a colon in the name from being read as a protocol. A playlist must not open an address.
    file: Any = f"file:{content.path}" if content.path else Reader(content, "audio" + os.path.splitext(content.name)[1])
    options = {"protocol_whitelist": "file" if content.path else "none"}
    # Tags may be in any encoding. Before version 19, PyAV raises on those that are not UTF-8 unless it is told not to.
    lenient: dict[str, Any] = {"metadata_errors": "replace"} if int(av.__version__.partition(".")[0]) < 19 else {}
    try:
        with av.open(file, "r", options=options, **lenient) as container:
            stream: Any = container.streams.best("audio")
            if stream is None or stream.codec_context is None or not stream.codec_context.sample_rate:
                raise CodecError(f"{content.name} holds no sound.")
            if stream.codec_context.name == "flac":  # FFmpeg does not look at its checksums unasked.
                stream.codec_context.options = {"err_detect": "crccheck+explode"}
            yield stream
    except av.FFmpegError as error:
        raise CodecError(f"{content.name} is not audio, or is damaged: {error.strerror}.") from None


@contextmanager
def open_ffmpeg(content: Content) -> Iterator["FFmpegDecoder"]:
    with _opened(content) as stream:
        yield FFmpegDecoder(content, stream)


class FFmpegDecoder:
    def __init__(self, content: Content, stream: Any) -> None:
        self._content, self._unread = content, [stream]
        container, codec = stream.container, stream.codec_context
        self.sample_rate, self.channels = codec.sample_rate, codec.channels or 2
        self._samples_a_tick = float(stream.time_base * self.sample_rate)
        own_length = (stream.duration or 0) * self._samples_a_tick
        self.declared_frames = max(0, round(own_length or (container.duration or 0) / 1e6 * self.sample_rate))
        kind = container.format.name.partition(",")[0]
        self._stated_frames = self.declared_frames if kind in _FORMATS_WITH_LENGTH else 0
        if kind in ("matroska", "asf") and len(container.streams) == 1:
            # The length is the time at which the longest stream ends.
            self._stated_frames = self.declared_frames - (stream.start_time or 0) * self._samples_a_tick
        if kind == "avi" and stream.frames < _AVI_UNKNOWN_LENGTH:  # FFmpeg fits its figure to the bytes that are there.
            self._stated_frames = stream.frames * self._samples_a_tick
        if kind in ("avi", "asf"):  # Their headers may give a little too much.
            self._stated_frames -= self.sample_rate // 4
        self._has_fixed_frames = codec.name in _FIXED_FRAME_CODECS
        is_exact = kind == "flac" or (codec.name.startswith("pcm_") and kind != "matroska")
        if kind == "mov" and self._has_fixed_frames:
            # Recorders that stamp packets by the clock leave gaps and overlaps, which show in the total.
            is_exact = 0 <= stream.frames * codec.frame_size - self.declared_frames < 4 * codec.frame_size
        self._is_timed = is_exact and self._samples_a_tick == 1 and self.declared_frames > 0
        if kind == "mp3" and codec.name == "mp3float":  # One that starts with its frames has a decoder of its own.
            content.problems.append("does not start as an MP3 should, so audio may be missing")

    @cached_property
    def frames(self) -> int:
        for start in (self.declared_frames if self._is_timed else _END, 0):
            if end := max((position + len(block) for position, block in self._placed(start)), default=0):
                return end
        return 0

    def blocks(self, start: int = 0, size: int = BLOCK) -> Iterator[np.ndarray]:
        placed = self._placed(start)
        if first := next(placed, None):
            # In a damaged file, a seek can go too far.
            placed = chain([first], placed) if first[0] <= start else self._placed(0)
        yield from gathered((block[max(0, start - at) :] for at, block in placed if at + len(block) > start), size)
        if not start:
            self._content.note_later_files()

    def _placed(self, start: int) -> _Placed:
        """The audio from somewhere before `start` to the end."""
        start = max(0, start - round(_RUN_UP_SECONDS * self.sample_rate))
        # Seeking back does not restore a decoder's first state, so a second pass opens the file again.
        with nullcontext(self._unread.pop()) if self._unread else _opened(self._content) as stream:
            decoder = PacketDecoder(self._content, stream.codec_context, self.sample_rate, self.channels)
            end, expected, origin = 0, self._stated_frames, stream.start_time or 0
            for position, block in (self._by_timestamp if self._is_timed else self._by_count)(stream, decoder, start):
                yield position, block
                end = position + len(block)
                if decoder.timestamp is not None:
                    expected = max(
                        self._stated_frames, (decoder.timestamp - origin) * self._samples_a_tick + len(block)
                    )
            # A length may be rounded, and may include the encoder's delay, which is about a frame unless the file says.
            header = stream.codec_context.extradata if stream.codec_context.name == "opus" else None
            delay = int.from_bytes(header[10:12], "little") if header else decoder.size
        if 0 < end < expected - (0 if self._is_timed else delay + 0.003 * self.sample_rate):
            self._content.note_shortfall(end, expected, self.sample_rate)

    def _by_timestamp(self, stream: Any, decoder: "PacketDecoder", start: int) -> _Placed:
        import av

        origin, position = stream.start_time or 0, 0
        with suppress(av.FFmpegError):
            if start:
                stream.container.seek(origin + start, stream=stream)
        for block in decoder.decode(self._packets(stream)):
            gap = 0 if decoder.timestamp is None else decoder.timestamp - origin - position
            if start and not position:
                position = gap
            elif len(block) // 2 < gap < _MAX_GAP_SECONDS * self.sample_rate:
                self._content.problems.append(BAD_PACKETS)
                block = np.pad(block, ((gap, 0), (0, 0)))  # What follows the lost frames keeps its place.
            yield position, block
            position += len(block)

    def _by_count(self, stream: Any, decoder: "PacketDecoder", start: int) -> _Placed:
        packets, position = self._packets(stream), 0
        leading = list(islice(packets, _LEADING_PACKETS))
        for block in decoder.decode(leading):
            yield position, block
            position += len(block)
        if self._has_fixed_frames and position and (duration := leading[-1].duration):
            # Packets of one duration are counted, and only the last few before `start` are decoded.
            size = len(block)
            recent: deque[Any] = deque(maxlen=2 + round(_RUN_UP_SECONDS * self.sample_rate / size))
            for packet in packets:
                recent.append(packet)
                position += size
                if position >= start or abs((packet.duration or 0) - duration) > 1:
                    break
            position -= len(recent) * size
            packets = chain(recent, packets)
        for block in decoder.decode(packets):
            yield position, block
            position += len(block)

    def _packets(self, stream: Any) -> Iterator[Any]:
        """The stream's packets, ending with the empty one that drains its decoder."""
        import av

        content, sizes = self._content, array("q")
        try:
            for packet in stream.container.demux(stream):
                if packet.is_corrupt:
                    content.problems.append(BAD_PACKETS)
                sizes.append(packet.size)
                yield packet
        except (av.FFmpegError, IndexError):  # IndexError: PyAV meets a stream that the header did not announce.
            content.problems.append("is cut short or damaged, and could not be read to its end")
        # Raw AAC states no length, so only bytes that are in no packet and no tag show a loss.
        has_other_bytes = stream.container.format.name == "aac" and sum(sizes) < content.size
        if has_other_bytes and reduce(lambda end, size: content.after_tags(end) + size, sizes, 0) < content.size:
            content.problems.append(BAD_PACKETS)


@dataclass
class PacketDecoder:
    """Turns the packets of one stream into float32 [samples, 1 or 2 channels] at one rate."""

    content: Content
    context: Any
    sample_rate: int
    channels: int
    size: int = 0
    """The samples in the largest frame so far. A packet that cannot be decoded gives so much silence."""
    timestamp: int | None = None
    """That of the latest block."""

    def decode(self, packets: Iterable[Any]) -> Iterator[np.ndarray]:
        import av

        resamplers: dict[tuple[str, str, int], Any] = {}
        for packet in packets:
            try:
                frames = self.context.decode(packet)
            except av.FFmpegError:
                frames, self.timestamp = [], None
                if (data := bytes(packet)).strip(b"\0") and not tag_size(data):
                    self.content.problems.append(BAD_PACKETS)
                    if self.size:
                        yield np.zeros((self.size, min(2, self.channels)), np.float32)
            for frame in frames:
                self.timestamp = frame.pts
                for block in self._samples(frame, resamplers):
                    if block.shape[1] > 2:
                        with np.errstate(all="ignore"):  # What is not finite is refused later, with the file's name.
                            block = block @ stereo_mix(tuple(channel.name for channel in frame.layout.channels))
                    self.size = max(self.size, len(block))
                    yield remix(block, min(2, self.channels))

    def _samples(self, frame: Any, resamplers: dict[tuple[str, str, int], Any]) -> list[np.ndarray]:
        import av

        # Lossy codecs give this form. PyAV miscounts the planes of a frame that has eight or more.
        if frame.format.name == "fltp" and frame.rate == self.sample_rate and frame.layout.nb_channels < 8:
            return [np.stack([np.frombuffer(plane, np.float32, frame.samples) for plane in frame.planes], axis=1)]
        if (form := (frame.format.name, frame.layout.name, frame.rate)) not in resamplers:
            check_rate(frame.rate, self.content.name)
            if frame.rate != self.sample_rate:
                self.content.problems.append("changes its sample rate on the way, so its clips may be misplaced")
            resamplers[form] = av.AudioResampler("flt", rate=self.sample_rate)
        frame.pts = None
        return [part.to_ndarray().reshape(part.samples, -1) for part in resamplers[form].resample(frame)]
