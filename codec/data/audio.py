"""Reading audio at the rate and channel count that a model wants."""

import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import soxr

from codec.data.decoders import check_rate, open_decoder
from codec.data.decoders.channels import remix
from codec.errors import CodecError

_MAX_BLOCK_SAMPLES = 1 << 20
"""A block is cut up first if resampling would make it longer than this."""


def read_audio(path: str | os.PathLike[str], sample_rate: int, channels: int) -> np.ndarray:
    """A whole file as float32 [channels, samples], resampled, and mixed down or duplicated."""
    if channels not in (1, 2) or sample_rate <= 0:
        raise CodecError(
            f"Cannot read audio as {channels} channels at {sample_rate} Hz. Ask for 1 or 2, at a positive rate."
        )
    return np.ascontiguousarray(np.concatenate(list(read_blocks(Path(path).expanduser(), sample_rate, channels))).T)


def read_blocks(path: Path, sample_rate: int, channels: int) -> Iterator[np.ndarray]:
    """A file as [samples, channels] blocks, in constant memory."""
    with open_decoder(path) as decoder:
        yield from conform(decoder.blocks(), decoder.sample_rate, sample_rate, channels, str(path))


def conform(
    blocks: Iterable[np.ndarray], source_rate: int, sample_rate: int, channels: int, name: str
) -> Iterator[np.ndarray]:
    """Consecutive blocks at another rate and channel count. A part of a sample at the end counts as one."""
    check_rate(source_rate, name)
    resampler = None if source_rate == sample_rate else soxr.ResampleStream(source_rate, sample_rate, channels)
    read = written = 0
    for block in _no_longer_than(max(1, _MAX_BLOCK_SAMPLES * source_rate // sample_rate), blocks):
        if not np.isfinite(block).all():
            raise CodecError(f"{name} holds samples that are NaN or infinite.")
        read += len(block)
        block = remix(block, channels)
        block = block if resampler is None else resampler.resample_chunk(block)
        written += len(block)
        yield block
    if read == 0:
        raise CodecError(f"{name} holds no samples.")
    if resampler is not None:
        rest = resampler.resample_chunk(np.zeros((0, channels), np.float32), last=True)
        yield fit(rest, math.ceil(read * sample_rate / source_rate) - written)


def _no_longer_than(size: int, blocks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    for block in blocks:
        for start in range(0, len(block), size):
            yield block[start : start + size]


def fit(block: np.ndarray, length: int) -> np.ndarray:
    """Cut the first axis to `length`, or extend it with zeros."""
    if len(block) >= length:
        return block[:length]
    return np.concatenate([block, np.zeros((length - len(block), *block.shape[1:]), block.dtype)])


def cut(blocks: Iterable[np.ndarray], length: int, stride: int) -> Iterator[np.ndarray]:
    """Pieces of `length` that start every `stride` samples. The last ones are shorter."""
    held = None
    for block in blocks:
        held = block if held is None else np.concatenate([held, block])
        while len(held) >= length:
            yield held[:length]
            held = held[stride:]
    if held is not None:
        yield from (held[start:] for start in range(0, len(held), stride))


def resample(audio: np.ndarray, source_rate: int, sample_rate: int, channels: int) -> np.ndarray:
    """[channels, samples] at another rate and channel count."""
    return np.concatenate(list(conform([audio.T], source_rate, sample_rate, channels, "The audio"))).T


class Counted:
    """Wraps blocks of audio, and counts the samples that have been read from them."""

    def __init__(self, blocks: Iterable[np.ndarray]) -> None:
        self._blocks, self.length = blocks, 0

    def __iter__(self) -> Iterator[np.ndarray]:
        for block in self._blocks:
            self.length += len(block)
            yield block
