"""Reading a file through FFmpeg: MP4, WebM, video, and whatever libsndfile cannot read.

A sample's position is its timestamp where those are exact. Elsewhere, as in WebM, whose timestamps are whole
milliseconds, it is the count of the samples before it.
"""

import os
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import chain, islice
from typing import Any

import numpy as np

from codec.audio.decoders import extent
from codec.audio.decoders.channels import remix, stereo_mix
from codec.audio.decoders.content import Content, Reader
from codec.audio.decoders.interface import BLOCK, check_rate
from codec.errors import CodecError

BAD_PACKETS = "has damaged frames, which could not be decoded"
_RUN_UP_SECONDS = 0.5
"""A lossy decoder needs some audio before the first sample that is wanted."""
_FIXED_FRAME_CODECS = ("aac", "ac3", "alac", "eac3", "flac", "mp2", "mp3float", "opus")
_FORMATS_WITH_LENGTH = ("aiff", "ape", "caf", "flac", "matroska", "mov", "w64", "wv")
_LEADING_PACKETS = 8
"""The encoder's delay is cut from the first packets, so they are always decoded."""
_MAX_GAP_SECONDS = 600
_LATE_SECONDS = 0.1
_ROUGH_SECONDS = 0.25
"""How far the length that an AVI or WMA file states may be from that of its audio."""
_AVI_UNKNOWN_LENGTH = 1 << 30
_END = 1 << 62
_Placed = Iterator[tuple[int, np.ndarray]]
"""Blocks, each with the position of its first sample."""


@contextmanager
def _opened(content: Content) -> Iterator[tuple[Any, Any]]:
    """The container and its audio stream."""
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
            yield container, stream
    except av.FFmpegError as error:
        raise CodecError(f"{content.name} is not audio, or is damaged: {error.strerror}.") from None


@contextmanager
def open_ffmpeg(content: Content) -> Iterator["FFmpegDecoder"]:
    with _opened(content) as (container, stream):
        yield FFmpegDecoder(content, container, stream)


class FFmpegDecoder:
    def __init__(self, content: Content, container: Any, stream: Any) -> None:
        self._content, self._unread = content, [(container, stream)]
        self.format, self._codec = container.format.name.partition(",")[0], stream.codec_context.name
        self.sample_rate = stream.codec_context.sample_rate
        check_rate(self.sample_rate, content.name)
        self.channels = stream.codec_context.channels or 2
        self._channels = min(2, self.channels)
        self._samples_a_tick = float(stream.time_base * self.sample_rate)
        own_length = (stream.duration or 0) * self._samples_a_tick
        self.declared_frames = max(0, round(own_length or (container.duration or 0) / 1e6 * self.sample_rate))
        # The length of a Matroska file is that of its longest stream.
        is_alone = len(container.streams) == 1
        self._is_length_stated = self.format in _FORMATS_WITH_LENGTH and (is_alone or self.format != "matroska")
        if self.format == "matroska" and 0 < (late := (stream.start_time or 0) * stream.time_base) < _LATE_SECONDS:
            # The length is the time of the end, and a copy that was cut out of a longer file starts a little late.
            self.declared_frames = max(0, self.declared_frames - round(late * self.sample_rate))
        self._rough_seconds = self._roughly_stated_seconds(stream, is_alone)
        opus_header = stream.codec_context.extradata if self._codec == "opus" else None
        self._stated_delay = int.from_bytes(opus_header[10:12], "little") if opus_header else None
        self._is_timed = self._has_exact_timestamps(stream)
        if self.format == "ogg" and content.read(0, 4) != b"OggS":
            content.problems.append("does not start as an Ogg file should, so audio may be missing")

    def _roughly_stated_seconds(self, stream: Any, is_alone: bool) -> float:
        """The length in an AVI or WMA header, or zero. FFmpeg's own figure is fitted to the bytes that are there."""
        if self.format == "avi" and stream.frames < _AVI_UNKNOWN_LENGTH:
            return float(stream.frames * stream.time_base)
        header = extent.asf_header(self._content) if self.format == "asf" and is_alone else None
        return header.seconds if header else 0

    def _has_exact_timestamps(self, stream: Any) -> bool:
        if self._samples_a_tick != 1 or not self.declared_frames:
            return False
        if self.format == "mov" and self._codec in _FIXED_FRAME_CODECS:
            # Recorders that stamp packets by the clock leave gaps and overlaps, which show in the total.
            size = stream.codec_context.frame_size
            return size > 0 and 0 <= stream.frames * size - self.declared_frames < 4 * size
        return self.format == "flac" or (self._codec.startswith("pcm_") and self.format != "matroska")

    @cached_property
    def frames(self) -> int:
        for start in (self.declared_frames if self._is_timed else _END, 0):
            if end := max((position + len(block) for position, block in self._placed(start)), default=0):
                return end
        return 0

    def blocks(self, start: int = 0, size: int = BLOCK) -> Iterator[np.ndarray]:
        for position, block in self._placed(start):
            if position + len(block) > start:
                yield block[max(0, start - position) :]

    def _placed(self, start: int) -> _Placed:
        """The audio from somewhere before `start` to the end."""
        start = max(0, start - round(_RUN_UP_SECONDS * self.sample_rate))
        end = size = 0
        for position, block in self._by_timestamp(start) if self._is_timed else self._by_count(start):
            yield position, block
            end, size = position + len(block), max(size, len(block))
        # A length may be rounded, and may include the encoder's delay, which is about a frame unless the file says.
        delay = size if self._stated_delay is None else self._stated_delay
        slack = 0 if self._is_timed else delay + 0.003 * self.sample_rate
        if self._is_length_stated and end and end < self.declared_frames - slack:
            self._note_shortfall(end, self.declared_frames / self.sample_rate)
        elif end and (end + size) / self.sample_rate < self._rough_seconds - _ROUGH_SECONDS:
            self._note_shortfall(end, self._rough_seconds)

    def _note_shortfall(self, frames: int, stated_seconds: float) -> None:
        self._content.problems.append(
            f"is cut short or damaged: it holds {frames / self.sample_rate:.2f} s of the {stated_seconds:.2f} s in its "
            "header"
        )

    @contextmanager
    def _from_the_beginning(self) -> Iterator[tuple[Any, Any]]:
        """Seeking back does not restore a decoder's first state, so a second pass opens the file again."""
        if self._unread:
            yield self._unread.pop()
        else:
            with _opened(self._content) as opened:
                yield opened

    def _by_timestamp(self, start: int) -> _Placed:
        import av

        with self._from_the_beginning() as (container, stream):
            origin = stream.start_time or 0
            end = None if start else 0
            with suppress(av.FFmpegError):
                if start:
                    container.seek(origin + start, stream=stream)
            placed = self._decoded(stream, self._packets(container, stream))
            first = next(placed, None)
            if not start or (first and first[0] is not None and first[0] - origin <= start):
                yield from self._without_gaps(chain([first] if first else [], placed), origin, end)
                return
        # The seek went too far, as it can in a damaged file.
        yield from self._by_timestamp(0)

    def _without_gaps(self, blocks: Iterator[tuple[int | None, np.ndarray]], origin: int, end: int | None) -> _Placed:
        """Fill in silence where frames are lost, so that what follows keeps its place."""
        for timestamp, block in blocks:
            position = (end or 0) if timestamp is None else timestamp - origin
            end = position if end is None else end
            if end + len(block) // 2 <= position < self.declared_frames:
                self._content.problems.append(BAD_PACKETS)
                for filling in silence(position - end, self._channels, self.sample_rate):
                    yield end, filling
                    end += len(filling)
            yield end, block
            end += len(block)

    def _by_count(self, start: int) -> _Placed:
        with self._from_the_beginning() as (container, stream):
            packets = self._packets(container, stream)
            end = size = 0
            anchor = last = None  # How far the timestamps are ahead of the count, early on and at the end.
            duration = None
            for packet in islice(packets, _LEADING_PACKETS):
                for _, block in self._decoded(stream, iter([packet]), size):
                    yield end, block
                    end, size, duration = end + len(block), len(block), packet.duration
                    anchor = None if packet.pts is None else packet.pts * self._samples_a_tick - (end - size)
            if self._codec in _FIXED_FRAME_CODECS and size and duration and end < start:
                # Packets of one size are counted, and only the last few before `start` are decoded.
                recent: deque[Any] = deque(maxlen=2 + round(_RUN_UP_SECONDS * self.sample_rate / size))
                passed = 0
                for packet in packets:
                    recent.append(packet)
                    passed += 1
                    if end + passed * size >= start or not _lasts(packet, duration):
                        break
                end += (passed - len(recent)) * size
                packets = chain(recent, packets)
            for timestamp, block in self._decoded(stream, packets, size):
                yield end, block
                if timestamp is not None and len(block) >= size:
                    last = timestamp * self._samples_a_tick - end
                end += len(block)
        if anchor is not None and last is not None and last - anchor > max(0.75 * size, 0.015 * self.sample_rate):
            missing = (last - anchor) / self.sample_rate
            self._content.problems.append(f"has gaps: by its timestamps, {missing:.2f} s of audio are missing")

    def _packets(self, container: Any, stream: Any) -> Iterator[Any]:
        """The stream's packets, ending with the empty one that drains its decoder."""
        import av

        previous = last = 0
        try:
            for packet in container.demux(stream):
                if packet.size:
                    previous, last = last, packet.size
                yield packet
            # AC-3 frames are of one size, but for two bytes of padding, and the decoder accepts a part of one.
            if self.format in ("ac3", "eac3") and last < previous - 2:
                self._content.problems.append("is cut short: it ends within a frame")
        except (av.FFmpegError, IndexError):  # IndexError: PyAV meets a stream that the header did not announce.
            self._content.problems.append("is damaged, and could not be read to its end")

    def _decoded(self, stream: Any, packets: Iterator[Any], size: int = 0) -> Iterator[tuple[int | None, np.ndarray]]:
        """Each frame's timestamp and samples. A packet that cannot be decoded gives `size` samples of silence."""
        import av

        resampler, form = None, None
        for packet in packets:
            try:
                frames = stream.codec_context.decode(packet)
            except av.FFmpegError:
                self._content.problems.append(BAD_PACKETS)
                if size and packet.size:
                    yield None, np.zeros((size, self._channels), np.float32)
                continue
            for frame in frames:
                if frame.rate == self.sample_rate:
                    yield frame.pts, remix(samples_of(frame), self._channels)
                    continue
                # Joined recordings can change their rate on the way.
                check_rate(frame.rate, self._content.name)
                if resampler is None or form != (frame.format.name, frame.layout.name, frame.rate):
                    resampler = av.AudioResampler("flt", rate=self.sample_rate)
                    form = frame.format.name, frame.layout.name, frame.rate
                frame.pts = None
                for resampled in resampler.resample(frame):
                    yield None, remix(samples_of(resampled), self._channels)


def silence(samples: int, channels: int, sample_rate: int) -> Iterator[np.ndarray]:
    """Blocks that fill a gap. There are none for one so long that it is more likely a damaged timestamp."""
    if samples <= _MAX_GAP_SECONDS * sample_rate:
        for begin in range(0, samples, BLOCK):
            yield np.zeros((min(BLOCK, samples - begin), channels), np.float32)


def _lasts(packet: Any, duration: int) -> bool:
    """Whether the packet has this duration, but for the rounding of timestamps."""
    return bool(packet.size and packet.duration and abs(packet.duration - duration) <= 1)


def samples_of(frame: Any) -> np.ndarray:
    """A decoded frame as float32 [samples, 1 or 2 channels]."""
    kind = {"u8": "u1", "s16": "i2", "s32": "i4", "s64": "i8", "flt": "f4", "dbl": "f8"}[frame.format.name.rstrip("p")]
    channels = frame.layout.nb_channels
    if frame.format.is_planar and channels < 8:
        block = np.stack([np.frombuffer(plane, kind, frame.samples) for plane in frame.planes], axis=1)
    elif frame.format.is_planar:
        return samples_of(_interleaved(frame))
    else:
        block = np.frombuffer(frame.planes[0], kind, frame.samples * channels).reshape(-1, channels)
    if kind == "f4" and channels <= 2 and frame.format.is_planar:
        return block
    full_scale = 1 if kind[0] == "f" else 2 ** (8 * block.itemsize - 1)
    with np.errstate(over="ignore", invalid="ignore"):  # What is not finite is refused later, with the file's name.
        block = block.astype(np.float32) / np.float32(full_scale) - np.float32(kind == "u1")
        return block if channels <= 2 else block @ stereo_mix([channel.name for channel in frame.layout.channels])


def _interleaved(frame: Any) -> Any:
    """PyAV miscounts the planes of a frame that has eight or more."""
    import av

    (packed,) = av.AudioResampler("flt").resample(frame)
    return packed
