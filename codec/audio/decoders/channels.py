"""Changing the number of channels."""

from contextlib import suppress
from functools import cache

import numpy as np


@cache
def stereo_mix(speakers: tuple[str, ...]) -> np.ndarray:
    """ITU-R BS.775's downmix as [channels, 2], scaled so that it cannot clip: centre and surrounds at -3 dB, no LFE."""
    if set(speakers) == {"NONE"}:
        # They may as well be microphones, so none is taken for an LFE.
        speakers = tuple("FC" if name.startswith("LFE") else name for name in speakers_of(len(speakers)))

    def gains(name: str) -> tuple[float, float]:
        if name.startswith("LFE"):
            return 0, 0
        gain = 1 if name in ("FL", "FR") else 0.5**0.5
        side = name.removesuffix("C")[-1:]
        return gain * (side != "R"), gain * (side != "L")

    mix = np.array([gains(name) for name in speakers], np.float32)
    return mix / mix.sum(0).max()


def usual_stereo_mix(channels: int) -> np.ndarray:
    """The [channels, 2] downmix of audio that does not name its speakers."""
    return stereo_mix(("NONE",) * channels)


def speakers_of(channels: int, mask: int = 0) -> tuple[str, ...]:
    """FFmpeg's names for the speakers in a WAV file's channel mask, or else in the usual layout of so many channels."""
    import av

    names = []
    with suppress(ValueError):
        names = [channel.name for channel in av.AudioLayout(hex(mask) if mask else f"{channels}c").channels]
    return tuple(names + ["FC"] * channels)[:channels]


def remix(block: np.ndarray, channels: int) -> np.ndarray:
    """A [samples, channels] block as float32 with `channels` channels, mixed down or duplicated."""
    if (block.shape[1], channels) == (2, 1):
        block = (block[:, :1] + block[:, 1:]) / 2  # NumPy's mean is many times as slow over so short an axis.
    elif block.shape[1] != channels:
        block = np.repeat(block.mean(1, keepdims=True), channels, axis=1)
    return np.ascontiguousarray(block, np.float32)
