"""Recordings that follow each other in one file, read as one at the rate and channel count of the first."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import numpy as np
import soxr

from codec.audio.decoders.channels import remix
from codec.audio.decoders.interface import BLOCK, Decoder


class Part(NamedTuple):
    sample_rate: int
    channels: int
    frames: int
    open: Callable[[], AbstractContextManager[Decoder]]


class Chain:
    def __init__(self, parts: Sequence[Part]) -> None:
        self._parts, self.sample_rate, self.channels = parts, parts[0].sample_rate, parts[0].channels
        self._lengths = [part.frames * self.sample_rate // part.sample_rate for part in parts]
        self.frames = self.declared_frames = sum(self._lengths)

    def blocks(self, start: int = 0, size: int = BLOCK) -> Iterator[np.ndarray]:
        channels = None
        if len(self._parts) > 1:
            with self._parts[0].open() as first:
                channels = next((block.shape[1] for block in first.blocks(size=1)), 1)
        for part, length in zip(self._parts, self._lengths, strict=True):
            if start < length:
                with part.open() as decoder:
                    if part.sample_rate == self.sample_rate:
                        blocks = decoder.blocks(start, size)
                    else:
                        blocks = between(self._resampled(decoder, channels or 1), start, length)
                    yield from (remix(block, channels or block.shape[1]) for block in blocks)
            start = max(0, start - length)

    def _resampled(self, decoder: Decoder, channels: int) -> Iterator[np.ndarray]:
        resampler = soxr.ResampleStream(decoder.sample_rate, self.sample_rate, channels)
        for block in decoder.blocks(size=max(1, BLOCK * decoder.sample_rate // self.sample_rate)):
            yield resampler.resample_chunk(remix(block, channels))
        yield resampler.resample_chunk(np.zeros((0, channels), np.float32), last=True)


def between(blocks: Iterable[np.ndarray], start: int, end: int) -> Iterator[np.ndarray]:
    """The samples from `start` to `end` of consecutive blocks."""
    position = 0
    for block in blocks:
        if len(wanted := block[max(0, start - position) : end - position]):
            yield wanted
        position += len(block)
        if position >= end:
            return
