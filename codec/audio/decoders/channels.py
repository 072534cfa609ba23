"""Mixing more than two channels down to stereo."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cache

import numpy as np

_WAVE_SPEAKERS = (
    "FL", "FR", "FC", "LFE", "BL", "BR", "FLC", "FRC", "BC", "SL", "SR", "TC", "TFL", "TFC", "TFR", "TBL", "TBC", "TBR",
)  # fmt: skip
"""FFmpeg's names for the bits of a WAV file's channel mask."""


def stereo_mix(speakers: Sequence[str]) -> np.ndarray:
    """ITU-R BS.775's downmix as [channels, 2], scaled so that it cannot clip: centre and surrounds at -3 dB, no LFE."""
    if all(name == "NONE" for name in speakers):
        speakers = _usual_speakers(len(speakers))

    def gains(name: str) -> tuple[float, float]:
        if name.startswith("LFE"):
            return 0, 0
        gain = 1 if name in ("FL", "FR") else 0.5**0.5
        side = name.removesuffix("C")[-1:]
        return gain * (side != "R"), gain * (side != "L")

    mix = np.array([gains(name) for name in speakers], np.float32)
    return mix / mix.sum(0).max()


def usual_stereo_mix(channels: int) -> np.ndarray:
    """The [channels, 2] downmix of a file that has this many channels and does not name its speakers."""
    return stereo_mix(["NONE"] * channels)


def masked_stereo_mix(channels: int, mask: int) -> np.ndarray:
    """The [channels, 2] downmix of a WAV file with this channel mask, which is zero if it has none."""
    named = [name for bit, name in enumerate(_WAVE_SPEAKERS) if mask >> bit & 1]
    return stereo_mix((named + ["NONE"] * channels)[:channels])


@cache
def _usual_speakers(channels: int) -> tuple[str, ...]:
    """The usual layout for this many channels. They may as well be microphones, so none is taken for an LFE."""
    import av

    with suppress(ValueError):
        usual = av.AudioLayout(f"{channels}c").channels
        return tuple("FC" if channel.name.startswith("LFE") else channel.name for channel in usual)
    return ("FC",) * channels


def remix(block: np.ndarray, channels: int) -> np.ndarray:
    """A [samples, channels] block as float32 with `channels` channels, mixed down or duplicated."""
    if (block.shape[1], channels) == (2, 1):
        block = (block[:, :1] + block[:, 1:]) / 2  # NumPy's mean is many times as slow over so short an axis.
    elif block.shape[1] != channels:
        block = np.repeat(block.mean(1, keepdims=True), channels, axis=1)
    return np.ascontiguousarray(block, np.float32)
