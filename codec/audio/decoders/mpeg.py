"""Decoding MP3, MP2 and ADTS files frame by frame, so that lengths and positions are exact.

FFmpeg decodes the frames. Its own reader guesses lengths from the bitrate, and loses the frame after any stray bytes.
libsndfile garbles the start of each block of an MP3 that is read.
"""

import math
import sys
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from codec.audio.decoders import mpeg_frames, mpeg_seeking
from codec.audio.decoders.channels import remix
from codec.audio.decoders.content import Content
from codec.audio.decoders.ffmpeg import BAD_PACKETS, samples_of
from codec.audio.decoders.interface import BLOCK
from codec.audio.decoders.joined import Chain, Part, between
from codec.audio.decoders.mpeg_frames import MARK_EVERY
from codec.errors import CodecError

_RUN_UP_BYTES, _RUN_UP_FRAMES = 1024, 3
"""A frame overlaps those before it, and the data of an MP3 frame may begin 511 bytes of data earlier."""


class MpegDecoder:
    def __init__(self, content: Content) -> None:
        self._content = content
        opening = mpeg_frames.opening(content)
        # The headers of AAC do not tell its rate or its length.
        self._opening = opening if opening and opening.form.codec != "aac" else None
        source = self._opening.form if self._opening else self._chain
        self.sample_rate, self.channels = source.sample_rate, source.channels

    @cached_property
    def frames(self) -> int:
        return self._opening.stated_length if self._opening and self._opening.end else self._chain.frames

    @property
    def declared_frames(self) -> int:
        return self.frames

    def blocks(self, start: int = 0, size: int = BLOCK) -> Iterator[np.ndarray]:
        """A read from the beginning surveys the file at once. Any other does so when it meets something irregular."""
        if start and self._opening:
            for block in self._regular_blocks(self._opening, start, size):
                start += len(block)
                yield block
            if self._opening.end and start >= self.frames:
                return
        yield from self._chain.blocks(start, size)

    def _regular_blocks(self, opening: mpeg_frames.Opening, start: int, size: int) -> Iterator[np.ndarray]:
        """The audio from `start` on, for as long as the frames are those of one plain stream."""
        form, summary = opening.form, opening.summary
        if summary.frames and start >= opening.stated_length:
            return
        stream = _Stream(self._content, form.codec, form.channels, form.samples, summary.delay)
        if (offset := mpeg_seeking.find_mark(self._content, opening, stream.mark_before(start))) is not None:
            frames = mpeg_frames.regular_frames(self._content, offset, form)
            yield from stream.blocks(frames, start, opening.stated_length if summary.frames else sys.maxsize, size)

    @cached_property
    def _chain(self) -> Chain:
        runs, problems = self._content.surveyed(mpeg_frames.survey)
        if not runs:
            raise CodecError(f"{self._content.name} holds no samples.")
        self._content.problems.extend(problems)
        return Chain([_RunDecoder(self._content, run).as_part() for run in runs])


class _RunDecoder:
    def __init__(self, content: Content, run: mpeg_frames.Run) -> None:
        self._content, self._run = content, run
        codec, self.sample_rate, self.channels, frame_samples = run.form
        if codec == "aac":
            # HE-AAC has twice the rate, and maybe twice the channels, that its headers give.
            context = _new_context(codec)
            decoded = (frame for data in islice(self._frames(0), 16) for frame in _decode(context, data))
            if (first := next(decoded, None)) is None:
                raise CodecError(f"{content.name} is not audio, or is damaged: its frames cannot be decoded.")
            self.sample_rate, frame_samples = first.rate, first.samples
            self.channels = len(first.layout.channels)
        self.frames = self.declared_frames = run.length * frame_samples // run.form.samples
        self._stream = _Stream(content, codec, min(2, self.channels), frame_samples, run.summary.delay)

    def as_part(self) -> Part:
        return Part(self.sample_rate, self.channels, self.frames, lambda: nullcontext(self))

    def blocks(self, start: int = 0, size: int = BLOCK) -> Iterator[np.ndarray]:
        return self._stream.blocks(self._frames(self._stream.mark_before(start)), start, self.frames, size)

    def _frames(self, mark: int) -> Iterator[bytes]:
        return (data for _, _, data in mpeg_frames.frames(self._content, self._run.marks[mark], self._run.form))


class _Stream(NamedTuple):
    """Turns the frames of a run into samples."""

    content: Content
    codec: str
    channels: int
    frame_samples: int
    delay: int
    """The samples that the encoder has put before the audio."""

    def mark_before(self, start: int) -> int:
        """The mark to read from for sample `start`. It leaves room for a run-up."""
        return max(0, (start + self.delay) // self.frame_samples // MARK_EVERY - 1)

    def blocks(self, frames: Iterator[bytes], start: int, end: int, size: int) -> Iterator[np.ndarray]:
        """The samples from `start` to `end`. `frames` begin at `mark_before(start)`."""
        first = (start + self.delay) // self.frame_samples
        origin = first * self.frame_samples - self.delay
        context = self._after_run_up(list(islice(frames, first - self.mark_before(start) * MARK_EVERY)))
        return between(self._decoded(context, frames, start - origin, end - origin, size), start - origin, end - origin)

    def _after_run_up(self, earlier: list[bytes]) -> Any:
        """A decoder that is ready for the frame after these."""
        begin, size = max(0, len(earlier) - _RUN_UP_FRAMES), 0
        while begin and size < _RUN_UP_BYTES:
            begin -= 1
            size += len(earlier[begin])
        context = _new_context(self.codec)
        for data in earlier[begin:]:
            _decode(context, data)
        return context

    def _decoded(self, context: Any, frames: Iterator[bytes], start: int, end: int, size: int) -> Iterator[np.ndarray]:
        """Blocks of whole frames, up to sample `end`. The first reaches `size` samples past `start`."""
        frames = islice(frames, math.ceil(end / self.frame_samples))
        count = math.ceil((start + min(size, BLOCK)) / self.frame_samples)
        while group := [self._samples(context, data) for data in islice(frames, count)]:
            yield np.concatenate(group)

    def _samples(self, context: Any, data: bytes) -> np.ndarray:
        """A frame that cannot be decoded gives silence."""
        decoded = _decode(context, data)
        if len(decoded) == 1 and decoded[0].samples == self.frame_samples:
            return remix(samples_of(decoded[0]), self.channels)
        self.content.problems.append(BAD_PACKETS)
        return np.zeros((self.frame_samples, self.channels), np.float32)


def _new_context(codec: str) -> Any:
    import av

    return av.CodecContext.create(codec, "r")


def _decode(context: Any, data: bytes) -> list[Any]:
    import av

    # A packet of its own has the padding that FFmpeg reads past the end of damaged data.
    packet = av.Packet(len(data))
    packet.update(data)
    with suppress(av.FFmpegError):
        return context.decode(packet)
    return []
