"""What a decoder offers, and the names and sample rates that audio files may have."""

import os
from collections.abc import Iterable, Iterator
from typing import Protocol

import numpy as np

from codec.errors import CodecError

BLOCK = 1 << 16
SAMPLE_RATES = range(100, 6_144_001)
MAX_PEAK = 16
"""Floating point audio may overshoot full scale, but beyond this it is at another scale."""
AUDIO_SUFFIXES = frozenset({
    ".3gp", ".aac", ".ac3", ".aif", ".aifc", ".aiff", ".amr", ".ape", ".au", ".avi", ".caf", ".flac", ".g722", ".m4a",
    ".m4b", ".mka", ".mkv", ".mov", ".mp2", ".mp3", ".mp4", ".oga", ".ogg", ".opus", ".sph", ".w64", ".wav",
    ".wave", ".webm", ".wma", ".wv",
})  # fmt: skip


def is_audio_name(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in AUDIO_SUFFIXES


def audio_stem(name: str) -> str:
    """The name without an audio file's suffix. Any other dot, as in the id of an utterance, is a part of the name."""
    return os.path.splitext(name)[0] if is_audio_name(name) else name


def check_rate(sample_rate: int, name: str) -> None:
    """A few kilobytes that claim 1 Hz would be resampled to gigabytes."""
    if sample_rate not in SAMPLE_RATES:
        raise CodecError(
            f"{name} claims a sample rate of {sample_rate:,} Hz. The limits are {SAMPLE_RATES[0]} and "
            f"{SAMPLE_RATES[-1]:,} Hz."
        )


def finite_peak(audio: np.ndarray, name: str) -> float:
    if not np.isfinite(peak := float(np.abs(audio).max(initial=0))):
        raise CodecError(f"{name} holds samples that are NaN or infinite.")
    return peak


def check_level(audio: np.ndarray, name: str, rest: Iterable[np.ndarray] = ()) -> None:
    """Refuse samples that no model could code. `rest` is the recording's other blocks, read only to name its peak."""
    if (peak := finite_peak(audio, name)) > MAX_PEAK:
        peak = max([peak, *(finite_peak(block, name) for block in rest)])
        raise CodecError(
            f"{name} peaks at {peak:,.6g}, where full scale is 1 and the limit is {MAX_PEAK}. If it holds 16-bit "
            "values as floats, divide them by 32,768; otherwise by its peak."
        )


class Decoder(Protocol):
    sample_rate: int
    channels: int
    """Those of the file. `blocks` mixes more than two down to two."""

    @property
    def declared_frames(self) -> int:
        """The length that the header gives or suggests, for showing progress. It is zero if the file does not say."""

    @property
    def frames(self) -> int:
        """The number of samples that `blocks` gives. It is counted where the header cannot be trusted."""

    def blocks(self, start: int = 0, size: int = BLOCK) -> Iterator[np.ndarray]:
        """Float32 [samples, 1 or 2 channels], from `start` to the end. They are those of a read from the beginning."""
