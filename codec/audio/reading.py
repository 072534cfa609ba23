"""Reading audio at the rate and channel count that a model wants."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from codec.audio import damage
from codec.audio.decoders import open_decoder
from codec.audio.decoders.blocks import converted
from codec.audio.decoders.channels import remix
from codec.audio.decoders.interface import check_level, finite_peak
from codec.errors import CodecError

_CANCELLED_DB = 12
"""A mix that is so far below its channels has cancelled. That of unrelated channels is 3 dB below them."""
_SILENT_POWER = 1e-6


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
    """A model's input: consecutive blocks, checked, and at another rate and channel count."""
    return converted(_checked(iter(blocks), channels, name), source_rate, sample_rate, channels, name)


def _checked(blocks: Iterator[np.ndarray], channels: int, name: str) -> Iterator[np.ndarray]:
    """Refuses audio at another scale, and warns if a mix down to `channels` loses it."""
    mix_energy = channel_energy = samples = 0.0
    for block in blocks:
        check_level(block, name, rest=blocks)
        if block.shape[1] > channels:
            channel_energy += float(np.square(block).sum()) / block.shape[1]
            block = remix(block, channels)
            mix_energy += float(np.square(block).sum()) / channels
            samples += len(block)
        yield block
    if channel_energy > max(mix_energy * 10 ** (_CANCELLED_DB / 10), samples * _SILENT_POWER):
        damage.report(
            name,
            f"the channels of {name} cancel: their mono mix is over {_CANCELLED_DB} dB quieter than they are. Keep "
            "one of them, as with `ffmpeg -i FILE -af 'pan=mono|c0=c0' mono.wav`, or use a stereo model.",
        )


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
    """[channels, samples] at another rate and channel count. It may be a poor model's output, so any level goes."""
    finite_peak(audio, "The audio")
    return np.concatenate(list(converted([audio.T], source_rate, sample_rate, channels, "The audio"))).T


class Counted:
    """Wraps blocks of audio, and counts the samples that have been read from them."""

    def __init__(self, blocks: Iterable[np.ndarray]) -> None:
        self._blocks, self.length = blocks, 0

    def __iter__(self) -> Iterator[np.ndarray]:
        for block in self._blocks:
            self.length += len(block)
            yield block
