"""Measuring a training clip's loudness, and turning its phase. Clips are [samples, channels]."""

import math

import numpy as np

SILENCE_LUFS = -70.0
_BLOCK_SECONDS, _SHORTEST_SECONDS = 0.4, 0.5


def lufs(clip: np.ndarray, sample_rate: int) -> float:
    """The gated loudness of ITU-R BS.1770, and at least `SILENCE_LUFS`.

    A clip shorter than half a second is measured with silence after it.
    """
    from scipy.signal import sosfilt  # Importing it takes longer than most commands do.

    missing = max(0, int(_SHORTEST_SECONDS * sample_rate) - len(clip))
    weighted = sosfilt(_k_weighting(sample_rate), np.pad(clip, ((0, missing), (0, 0))), axis=0)
    power, block = np.square(weighted).sum(1), int(_BLOCK_SECONDS * sample_rate)
    starts = range(0, len(power) - block + block // 4, block // 4)
    # The standard's offset makes a full-scale sine at 997 Hz read -3.01.
    blocks = np.array([power[start : start + block].sum() for start in starts]) / block * 10**-0.0691
    audible = blocks[blocks > 10 ** (SILENCE_LUFS / 10)]
    if not len(audible):
        return SILENCE_LUFS
    return 10 * math.log10(audible[audible > audible.mean() / 10].mean())


def _k_weighting(sample_rate: int) -> list[np.ndarray]:
    """Second-order sections: a high-pass at 38 Hz, and a shelf of 4 dB above 1,500 Hz if the rate has room for it."""
    angle = 2 * math.pi * 38 / sample_rate
    cos, alpha = math.cos(angle), math.sin(angle)
    sections = [[(1 + cos) / 2, -(1 + cos), (1 + cos) / 2, 1 + alpha, -2 * cos, 1 - alpha]]
    if (angle := 2 * math.pi * 1500 / sample_rate) < math.pi:
        gain, cos = 10 ** (4 / 40), math.cos(angle)
        plus, minus, width = gain + 1, gain - 1, math.sqrt(2 * gain) * math.sin(angle)
        zeros = [plus + minus * cos + width, -2 * (minus + plus * cos), plus + minus * cos - width]
        poles = [plus - minus * cos + width, 2 * (minus - plus * cos), plus - minus * cos - width]
        sections.append([*(gain * value for value in zeros), *poles])
    return [np.array(section) / section[3] for section in sections]


def rotate_phase(clip: np.ndarray, angle: float) -> np.ndarray:
    """Add `angle` to the phase of every frequency. The waveform changes, and the sound hardly does."""
    # The mirror image joins the clip's two ends without a jump, which would become a click.
    spectrum = np.fft.rfft(np.concatenate([clip, clip[::-1]]), axis=0)
    return np.fft.irfft(spectrum * np.exp(1j * angle), axis=0)[: len(clip)].astype(clip.dtype)
