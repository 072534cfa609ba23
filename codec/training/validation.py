"""Scores of the averaged weights on held-out clips, at each bandwidth."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from codec.coding.model import Model
from codec.evaluation import metrics
from codec.files import read_rows
from codec.training.display import Display
from codec.training.logs import VALIDATION, Logs

SAMPLES = 2


def validate(model: Model, clips: Sequence[np.ndarray], logs: Logs, step: int) -> None:
    """Each score is a mean over all of the [channels, samples] clips."""
    scores = {}
    finest = model.encode(list(clips), model.bandwidths[-1])
    heard = np.unique(np.linspace(0, len(clips) - 1, SAMPLES).astype(int))
    for number, index in enumerate(heard):
        logs.sample(f"{number}_original", step, clips[index], model.sample_rate)
    for bandwidth in model.bandwidths:
        codebooks = model.config.codebooks_at(bandwidth)
        decoded = model.decode([replace(encoded, codes=encoded.codes[:codebooks]) for encoded in finest])
        pairs = list(zip(clips, decoded, strict=True))
        scores[key("si_snr", bandwidth)] = np.mean([metrics.si_snr(*pair) for pair in pairs])
        scores[key("mel_distance", bandwidth)] = np.mean(
            [metrics.mel_distance(*pair, model.sample_rate) for pair in pairs]
        )
        for number, index in enumerate(heard):
            logs.sample(f"{number}_{bandwidth:g}kbps", step, decoded[index], model.sample_rate)
    logs.scalars(VALIDATION, step, scores)


def key(score: str, bandwidth: float) -> str:
    return f"valid/{score}/{bandwidth:g}kbps"


def show(folder: Path, bandwidths: Sequence[float], headings: Mapping[str, str], display: Display) -> bool:
    """The first and the last value of each score, if there are any."""
    if rows := read_rows(folder / VALIDATION):

        def change(key: str) -> str:
            return " -> ".join("NaN" if row[key] is None else f"{row[key]:.2f}" for row in (rows[0], rows[-1]))

        display.say(f"Validation scores, step {rows[0]['step']} -> step {rows[-1]['step']}:")
        cells = ([f"{bandwidth:g}", *(change(key(score, bandwidth)) for score in headings)] for bandwidth in bandwidths)
        display.table(["kbps", *headings.values()], cells)
    return bool(rows)
