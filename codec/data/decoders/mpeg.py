"""Decoding MP3, MP2 and ADTS files frame by frame, so that lengths and positions are exact.

FFmpeg decodes the frames. Its own reader guesses lengths from the bitrate, and loses the frame after any stray bytes.
libsndfile garbles the start of each block of an MP3 that is read.
"""

from collections.abc import Iterator
from contextlib import nullcontext, suppress
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np

from codec.data.decoders import mpeg_frames
from codec.data.decoders.chain import Chain, Part, between
from codec.data.decoders.channels import remix
from codec.data.decoders.content import Content
from codec.data.decoders.ffmpeg import BAD_PACKETS, samples_of
from codec.data.decoders.interface import BLOCK
from codec.errors import CodecError

_RUN_UP_BYTES, _RUN_UP_FRAMES = 1024, 3
"""A frame overlaps those before it, and the data of an MP3 frame may begin 511 bytes of data earlier."""


class MpegDecoder:
    def __init__(self, content: Content) -> None:
        self._content = content
        if declared := mpeg_frames.declared_run(content):
            self.sample_rate, self.frames = declared.form.sample_rate, declared.length
        else:
            self.sample_rate, self.frames = self._chain.sample_rate, self._chain.frames
        self.declared_frames = self.frames

    def blocks(self, start: int = 0, size: int = BLOCK) -> Iterator[np.ndarray]:
        return self._chain.blocks(start, size)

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
        self.sample_rate, self._channels, self._frame_samples = run.form[1:]
        if run.form.codec == "aac":
            # HE-AAC has twice the rate, and maybe twice the channels, that its headers give.
            context = self._new_context()
            decoded = (frame for data in islice(self._frames(0), 16) for frame in _decode(context, data))
            if (first := next(decoded, None)) is None:
                raise CodecError(f"{content.name} is not audio, or is damaged: its frames cannot be decoded.")
            self.sample_rate, self._frame_samples = first.rate, first.samples
            self._channels = min(2, len(first.layout.channels))
        self.frames = self.declared_frames = run.length * self._frame_samples // run.form.samples

    def as_part(self) -> Part:
        return Part(self.sample_rate, self.frames, lambda: nullcontext(self))

    def blocks(self, start: int = 0, size: int = BLOCK) -> Iterator[np.ndarray]:
        delay = self._run.summary.delay
        first = (start + delay) // self._frame_samples
        origin = first * self._frame_samples - delay
        return between(self._decoded(first), start - origin, self.frames - origin)

    def _decoded(self, first: int) -> Iterator[np.ndarray]:
        """A block for each frame from number `first` on. One that cannot be decoded gives silence."""
        mark = max(0, first // mpeg_frames.MARK_EVERY - 1)
        frames = self._frames(mark)
        earlier = list(islice(frames, first - mark * mpeg_frames.MARK_EVERY))
        begin, size = max(0, len(earlier) - _RUN_UP_FRAMES), 0
        while begin and size < _RUN_UP_BYTES:
            begin -= 1
            size += len(earlier[begin])
        context = self._new_context()
        for data in earlier[begin:]:
            _decode(context, data)
        for data in frames:
            decoded = _decode(context, data)
            if len(decoded) == 1 and decoded[0].samples == self._frame_samples:
                yield remix(samples_of(decoded[0]), self._channels)
            else:
                self._content.problems.append(BAD_PACKETS)
                yield np.zeros((self._frame_samples, self._channels), np.float32)

    def _frames(self, mark: int) -> Iterator[bytes]:
        return (data for _, _, data in mpeg_frames.frames(self._content, self._run.marks[mark], self._run.form))

    def _new_context(self) -> Any:
        import av

        return av.CodecContext.create(self._run.form.codec, "r")


def _decode(context: Any, data: bytes) -> list[Any]:
    import av

    # A packet of its own has the padding that FFmpeg reads past the end of damaged data.
    packet = av.Packet(len(data))
    packet.update(data)
    with suppress(av.FFmpegError):
        return context.decode(packet)
    return []
