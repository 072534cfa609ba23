"""Finding the delay of another codec's output."""

import numpy as np
from scipy import ndimage, signal

MAX_DELAY_SECONDS = 0.5
_SEARCHED_SECONDS = 30
_ENVELOPE_SECONDS = 0.01
_LEAST_CORRELATION = 0.4
_TAPS_A_SIDE = 128


def delay(original: np.ndarray, padded: np.ndarray, sample_rate: int) -> int:
    """By how many samples the decoded audio is late, or 0 if it does not resemble the original at any delay.

    Both are [channels, samples], and `padded` is the decoded audio with an equal margin before and after.
    """
    margin, length = (padded.shape[1] - original.shape[1]) // 2, _SEARCHED_SECONDS * sample_rate
    start = max(range(0, original.shape[1], length), key=lambda at: np.square(original[:, at : at + length]).sum())
    wanted = original[:, start : start + length].astype(float)
    found = padded[:, start : start + wanted.shape[1] + 2 * margin].astype(float)
    # A codec may turn the waveform upside down.
    correlation = np.abs(_correlation(wanted, found))
    if correlation.max() < _LEAST_CORRELATION:
        # A vocoder makes up its own phase, but it keeps the course of the loudness.
        size = max(1, round(_ENVELOPE_SECONDS * sample_rate))
        correlation = _correlation(*(ndimage.uniform_filter1d(np.abs(x), size) for x in (wanted, found)))
    return int(correlation.argmax()) - margin if correlation.max() >= _LEAST_CORRELATION else 0


def advanced(audio: np.ndarray, fraction: float) -> np.ndarray:
    """[channels, samples] as it would be if it had been sampled this part of a sample later."""
    if abs(fraction) < 1e-4:
        return audio
    offsets = np.arange(-_TAPS_A_SIDE, _TAPS_A_SIDE + 1) - fraction
    return ndimage.correlate1d(audio, np.sinc(offsets) * np.kaiser(len(offsets), 12), mode="constant")


def _correlation(short: np.ndarray, long: np.ndarray) -> np.ndarray:
    """The correlation coefficient of `short` with each stretch of `long`."""
    short, length = short - short.mean(-1, keepdims=True), short.shape[1]

    def over_stretches(x: np.ndarray) -> np.ndarray:
        totals = np.pad(x.cumsum(-1), ((0, 0), (1, 0)))
        return totals[:, length:] - totals[:, :-length]

    products = signal.fftconvolve(long, short[:, ::-1], "valid", axes=1).sum(0)
    energies = (over_stretches(long**2) - over_stretches(long) ** 2 / length).sum(0)
    return products / np.sqrt(np.maximum(energies * np.square(short).sum(), 1e-20))
