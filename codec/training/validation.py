"""Scores of the averaged weights on held-out clips, at each bandwidth."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from codec.config import ModelConfig
from codec.evaluation import metrics
from codec.files import read_rows
from codec.inference.model import Model
from codec.runs import models
from codec.runs.folder import BEST, VALIDATION, Run
from codec.training.display import Display
from codec.training.logs import Logs

SAMPLES = 2
MAX_BANDWIDTHS = 8


def bandwidths_of(model: ModelConfig) -> list[float]:
    """The bandwidths to score. Each costs a decoding, so of many only the 1st, 2nd, 4th and so on, and the last."""
    offered = list(model.bandwidths)
    if len(offered) <= MAX_BANDWIDTHS:
        return offered
    return [offered[2**power - 1] for power in range((len(offered) - 1).bit_length())] + offered[-1:]


def validate(model: Model, clips: Sequence[np.ndarray], logs: Logs | None = None, step: int = 0) -> float:
    """Log each score's mean over all of the [channels, samples] clips. Returns the one by which models are ranked."""
    scores = {}
    finest = model.encode(list(clips), model.bandwidths[-1])
    heard = np.unique(np.linspace(0, len(clips) - 1, SAMPLES).astype(int))
    samples = {f"{number}_original": clips[index] for number, index in enumerate(heard)}
    for bandwidth in bandwidths_of(model.config):
        codebooks = model.config.codebooks_at(bandwidth)
        decoded = model.decode([replace(encoded, codes=encoded.codes[:codebooks]) for encoded in finest])
        pairs = list(zip(clips, decoded, strict=True))
        scores[key("si_snr", bandwidth)] = np.mean([metrics.si_snr(*pair) for pair in pairs])
        scores[key("mel_distance", bandwidth)] = np.mean(
            [metrics.mel_distance(*pair, model.sample_rate) for pair in pairs]
        )
        samples |= {f"{number}_{bandwidth:g}kbps": decoded[index] for number, index in enumerate(heard)}
    if logs:
        for name, audio in samples.items():
            logs.sample(name, step, audio, model.sample_rate)
        logs.scalars(VALIDATION, step, scores)
    return models.overall_score(scores)


class Best:
    """Keeps the run's best model up to date."""

    def __init__(self) -> None:
        self._score: float | None = None

    def offer(self, model: Model, step: int, score: float, clips: Sequence[np.ndarray], run: Run) -> None:
        if self._score is None:
            self._score = _score_again(run, clips)
        if score < self._score:
            models.save(model, step, run / BEST)
            self._score = score


def _score_again(run: Run, clips: Sequence[np.ndarray]) -> float:
    """Score an earlier command's best model. If the clips have changed, it stays best on the old ones, and is kept."""
    if (saved := models.saved_in(run / BEST)) is None:
        return np.inf
    score = validate(best := models.load(run, BEST), clips)
    if not math.isclose(score, models.scores(run).get(saved.step, score), rel_tol=1e-3):
        models.keep(run, best, saved.step)
    return score


def key(score: str, bandwidth: float) -> str:
    return f"valid/{score}/{bandwidth:g}kbps"


def show(run: Run, model: ModelConfig, headings: Mapping[str, str], display: Display) -> bool:
    """The first and the last value of each score, if there are any."""
    if rows := read_rows(run / VALIDATION):

        def change(key: str) -> str:
            return " -> ".join("NaN" if row.get(key) is None else f"{row[key]:.2f}" for row in (rows[0], rows[-1]))

        display.say(f"Validation scores, step {rows[0]['step']} -> step {rows[-1]['step']}:")
        cells = (
            [model.describe_bandwidth(bandwidth), *(change(key(score, bandwidth)) for score in headings)]
            for bandwidth in bandwidths_of(model)
        )
        display.table(["kbps", *headings.values()], cells)
    return bool(rows)
