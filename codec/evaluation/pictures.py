"""Spectrograms as images."""

import numpy as np

from codec.evaluation.metrics import magnitudes

_COLOURS = np.array([(8, 6, 30), (70, 20, 110), (185, 55, 100), (250, 140, 50), (252, 250, 190)])
_RANGE_DB = (-55.0, 35.0)


def spectrogram_image(audio: np.ndarray) -> np.ndarray:
    """[height, width, RGB] bytes for [channels, samples] audio. The colour scale is fixed, so images compare."""
    decibels = 20 * np.log10(magnitudes(audio, 512).mean(0).T[::-1] + 1e-9)
    stops = np.linspace(*_RANGE_DB, len(_COLOURS))
    return np.stack([np.interp(decibels, stops, channel) for channel in _COLOURS.T], axis=-1).astype(np.uint8)
