"""One clip's scores, as means over its pieces. The original alone decides which pieces count."""

import math
from collections.abc import Iterable, Mapping

import numpy as np

from codec.evaluation import opinion
from codec.evaluation.perceptual import Metric

_SECONDS = 60
"""Longer audio is scored in pieces, which bounds the memory of its spectrograms."""
_FEWER_SECONDS = dict.fromkeys(("pesq", "visqol", *opinion.KEYS), 20)
"""PESQ overruns its tables beyond 50 bursts of speech, which 20 s cannot hold. The others are made for short clips."""
FLOORS = {"stoi": 0.0} | dict.fromkeys(("pesq", "visqol", *opinion.KEYS), 1.0)
"""What a system gets where a score takes the original but not the system's audio, as when that is silent."""


class ClipScorer:
    def __init__(self, scores: Mapping[str, Metric], original: np.ndarray, sample_rate: int) -> None:
        self._scores, self._sample_rate = scores, sample_rate
        self._of_itself = {
            key: [self._score(key, piece, piece) if piece.any() else None for piece in self._pieces(key, original)]
            for key in scores
        }

    def of_original(self, key: str) -> float | None:
        return _mean(score for score in self._of_itself[key] if score is not None)

    def of_version(self, key: str, original: np.ndarray, decoded: np.ndarray) -> float | None:
        pieces = zip(self._pieces(key, original), self._pieces(key, decoded), self._of_itself[key], strict=True)
        scores = (self._score(key, reference, estimate) for reference, estimate, own in pieces if own is not None)
        return _mean(FLOORS[key] if score is None else score for score in scores)

    def _pieces(self, key: str, audio: np.ndarray) -> list[np.ndarray]:
        count = math.ceil(audio.shape[1] / (_FEWER_SECONDS.get(key, _SECONDS) * self._sample_rate))
        return np.array_split(audio, count, axis=1)

    def _score(self, key: str, reference: np.ndarray, estimate: np.ndarray) -> float | None:
        score = self._scores[key](reference, estimate, self._sample_rate)
        return None if score is None or not math.isfinite(score) else score


def _mean(scores: Iterable[float]) -> float | None:
    taken = list(scores)
    return float(np.mean(taken)) if taken else None
