"""Cutting, joining and resampling audio that comes as consecutive [samples, channels] blocks."""

import math
from collections.abc import Iterable, Iterator

import numpy as np
import soxr

from codec.audio.decoders.channels import remix
from codec.audio.decoders.interface import BLOCK, check_rate
from codec.errors import CodecError

_MAX_BLOCK_SAMPLES = 1 << 20
"""A block is cut up first if resampling would make it longer than this."""


def between(blocks: Iterable[np.ndarray], start: int, end: int) -> Iterator[np.ndarray]:
    """The samples from `start` to `end` of consecutive blocks."""
    position = 0
    for block in blocks:
        if len(wanted := block[max(0, start - position) : max(0, end - position)]):
            yield wanted
        position += len(block)
        if position >= end:
            return


def gathered(blocks: Iterable[np.ndarray], size: int) -> Iterator[np.ndarray]:
    """Consecutive blocks joined into ones of about `size` samples, because each block costs its reader some time."""
    held, length = [], 0
    for block in blocks:
        held.append(block)
        if (length := length + len(block)) >= min(size, BLOCK):
            yield np.concatenate(held)
            held, length = [], 0
    if held:
        yield np.concatenate(held)


def converted(
    blocks: Iterable[np.ndarray], source_rate: int, sample_rate: int, channels: int, name: str
) -> Iterator[np.ndarray]:
    """The audio at another rate and channel count. A part of a sample at the end counts as one."""
    check_rate(source_rate, name)
    resampler = None if source_rate == sample_rate else soxr.ResampleStream(source_rate, sample_rate, channels)
    size = max(1, _MAX_BLOCK_SAMPLES * source_rate // sample_rate)
    read = written = 0
    for block in (whole[start : start + size] for whole in blocks for start in range(0, len(whole), size)):
        read += len(block)
        block = remix(block, channels)
        block = block if resampler is None else resampler.resample_chunk(block)
        written += len(block)
        yield block
    if read == 0:
        raise CodecError(f"{name} holds no samples.")
    if resampler is not None:
        rest = resampler.resample_chunk(np.zeros((0, channels), np.float32), last=True)
        left = math.ceil(read * sample_rate / source_rate) - written
        yield np.concatenate([rest, np.zeros((max(0, left - len(rest)), channels), np.float32)])[:left]
