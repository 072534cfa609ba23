"""STOI, PESQ and ViSQOL, from the packages of the `metrics` extra. Each gives None for a clip that it cannot score."""

import importlib.util
import warnings
from collections.abc import Callable

import numpy as np

from codec.audio.reading import resample
from codec.errors import CodecError

Metric = Callable[[np.ndarray, np.ndarray, int], float | None]
INSTALL = 'pip install ".[metrics]"'


def available(visqol: bool) -> dict[str, Metric]:
    found: dict[str, Metric] = {}
    if importlib.util.find_spec("pystoi"):
        found["stoi"] = _stoi
    if importlib.util.find_spec("pesq"):
        found["pesq"] = _pesq
    if visqol:
        # Without the second package, ViSQOL's speech scores are not comparable with published ones.
        if not all(map(importlib.util.find_spec, ("visqol", "ai_edge_litert"))):
            raise CodecError(f"--visqol needs the metrics extra. In the checkout, run `{INSTALL}`.")
        found["visqol"] = _visqol
    return found


def _mono(reference: np.ndarray, estimate: np.ndarray, sample_rate: int, wanted: int) -> list[np.ndarray]:
    """Both mixes at the wanted rate. A mix is silent also if its channels cancel."""
    return [resample(audio, sample_rate, wanted, 1)[0].astype(np.float64) for audio in (reference, estimate)]


def _stoi(reference: np.ndarray, estimate: np.ndarray, sample_rate: int) -> float | None:
    from pystoi import stoi

    reference, estimate = _mono(reference, estimate, sample_rate, sample_rate)
    if len(reference) < 0.4 * sample_rate or not reference.any():
        return None
    with warnings.catch_warnings(record=True) as complaints:
        # With too little speech it warns, and returns a number that is not a score.
        warnings.simplefilter("always", RuntimeWarning)
        score = stoi(reference, estimate, sample_rate)
    return None if complaints else float(score)


def _pesq(reference: np.ndarray, estimate: np.ndarray, sample_rate: int) -> float | None:
    from pesq import PesqError, pesq

    reference, estimate = _mono(reference, estimate, sample_rate, 16000)
    if not (reference.any() and estimate.any()):
        return None
    try:
        return float(pesq(16000, reference, estimate, "wb"))
    except (PesqError, ValueError):  # The second is how it reports a score of NaN, as for a barely nonzero estimate.
        return None


def visqol_mode(sample_rate: int) -> tuple[str, int]:
    """ViSQOL's mode for audio of this rate, and the rate that the mode needs. The modes' scores do not compare."""
    return ("speech", 16000) if sample_rate <= 16000 else ("audio", 48000)


def _visqol(reference: np.ndarray, estimate: np.ndarray, sample_rate: int) -> float | None:
    from visqol import VisqolApi

    mode, rate = visqol_mode(sample_rate)
    reference, estimate = _mono(reference, estimate, sample_rate, rate)
    if not (reference.any() and estimate.any()):
        return None
    api = VisqolApi()
    api.create(mode=mode)
    try:
        return float(api.measure_from_arrays(reference, estimate, rate).moslqo)
    except (ValueError, IndexError):
        return None
