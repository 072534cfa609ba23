"""Distances between [channels, samples] arrays, and statistics of codes. NumPy only, so nothing compiles."""

import numpy as np

from codec.nn.spectrum import mel_filters

_EPSILON = 1e-8


def si_snr(reference: np.ndarray, estimate: np.ndarray) -> float:
    """Scale-invariant signal-to-noise ratio in dB, averaged over channels. Higher is better."""
    reference, estimate = (x - x.mean(-1, keepdims=True) for x in (reference.astype(float), estimate.astype(float)))
    wanted, given = _energy(reference), _energy(estimate)
    # In a very quiet estimate the epsilon would outweigh both signal and noise, and give a flattering 0 dB.
    estimate *= np.sqrt(np.divide(wanted, given, out=np.ones_like(given), where=(wanted > 0) & (given > 0)))
    target = reference * (reference * estimate).sum(-1, keepdims=True) / (wanted + _EPSILON)
    noise = np.where(given > 0, _energy(estimate - target), wanted)
    return float(np.mean(10 * np.log10((_energy(target) + _EPSILON) / (noise + _EPSILON))))


def _energy(audio: np.ndarray) -> np.ndarray:
    return (audio**2).sum(-1, keepdims=True)


def magnitudes(audio: np.ndarray, window: int) -> np.ndarray:
    """[channels, frames, bins]: centred, zero-padded frames under a periodic Hann window, a quarter window apart."""
    padded = np.pad(audio, ((0, 0), (window // 2, window // 2)))
    frames = np.lib.stride_tricks.sliding_window_view(padded, window, axis=-1)[:, :: window // 4]
    return np.abs(np.fft.rfft(frames * np.hanning(window + 1)[:-1]))


def log_mel(audio: np.ndarray, sample_rate: int) -> np.ndarray:
    """log10 of the power in 80 mel bands, from windows of 1,024 samples, floored at 1e-5."""
    return np.log10(np.maximum(magnitudes(audio, 1024) ** 2 @ mel_filters(sample_rate, 1024, 80, 0.0), 1e-5))


def mel_distance(reference: np.ndarray, estimate: np.ndarray, sample_rate: int) -> float:
    """The mean absolute difference of `log_mel`. Lower is better."""
    return float(np.abs(log_mel(reference, sample_rate) - log_mel(estimate, sample_rate)).mean())


def stft_distance(reference: np.ndarray, estimate: np.ndarray) -> float:
    """The mean absolute difference of log10 magnitudes, floored at 1e-5, over two window sizes. Lower is better."""
    pairs = (
        [np.log10(np.maximum(magnitudes(x, window), 1e-5)) for x in (reference, estimate)] for window in (512, 2048)
    )
    return float(np.mean([np.abs(a - b).mean() for a, b in pairs]))


def entropy_bits(counts: np.ndarray) -> np.ndarray:
    """The entropy of each row of counts or shares."""
    shares = counts / np.maximum(counts.sum(-1, keepdims=True), 1e-30)
    return -(shares * np.log2(np.maximum(shares, 1e-30))).sum(-1)
