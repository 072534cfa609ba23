"""A fine-tune against the model that it began from: the changes of its scores, a collapse, and the verdict."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from codec.config import ModelConfig
from codec.errors import CodecError
from codec.evaluation import intervals
from codec.files import read_rows
from codec.runs import models
from codec.runs.folder import VALIDATION, Run

RATIO, LOW, HIGH = (f"valid/overall/mel_distance_ratio{end}" for end in ("", "_low", "_high"))
SI_SNR_CHANGE, SAME_TOKENS = "valid/overall/si_snr_change", "valid/overall/same_tokens"


class Results(NamedTuple):
    """What a model makes of the validation clips."""

    codes: np.ndarray
    """[codebooks, frames] of all clips, one after another."""
    scores: dict[str, np.ndarray]
    """[bandwidths, clips] for each score."""


def by_bandwidth(now: Results, start: Results, model: ModelConfig, bandwidths: list[float]) -> dict[str, np.ndarray]:
    """Each score's change, and the share of the tokens that are unchanged, with a value for each bandwidth."""
    changes = {f"{name}_change": (values - start.scores[name]).mean(1) for name, values in now.scores.items()}
    same = now.codes == start.codes
    return changes | {"same_tokens": np.array([same[: model.codebooks_at(kbps)].mean() for kbps in bandwidths])}


def overall(now: Results, start: Results) -> dict[str, float]:
    """The changes over all bandwidths. The mel distance's has an interval, if there are enough clips."""
    after, before = (results.scores["mel_distance"].mean(0) for results in (now, start))
    values = {
        RATIO: after.mean() / before.mean(),
        SI_SNR_CHANGE: np.mean(now.scores["si_snr"] - start.scores["si_snr"]),
        SAME_TOKENS: np.mean(now.codes == start.codes),
    }
    if len(after) >= intervals.FEWEST_CLIPS and (interval := intervals.bootstrap(after - before, np.ones(len(after)))):
        values[LOW], values[HIGH] = 1 + np.array(interval) / before.mean()
    return {key: float(value) for key, value in values.items()}


def describe(row: Mapping[str, Any]) -> str:
    """The values of `overall` in words. A stored row has None for NaN."""
    ratio, decibels, same = (np.nan if row[key] is None else row[key] for key in (RATIO, SI_SNR_CHANGE, SAME_TOKENS))
    interval = f" ({row[LOW] - 1:+.1%} to {row[HIGH] - 1:+.1%})" if row.get(LOW) is not None else ""
    # Rounding up to 100% would promise that a language model of the old tokens still fits.
    tokens = "every token" if same == 1 else f"{min(same, 0.999):.1%} of the tokens"
    return f"mel distance {ratio - 1:+.1%}{interval}, SI-SNR {decibels:+.2f} dB, {tokens} unchanged"


def start_and_end(row: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Takes a fine-tune's row, and returns the starting model's row and that one, for a table with two decimals.

    The starting model's scores are the row's minus their changes.
    """
    start, end = {"step": 0}, dict(row)
    for key, value in row.items():
        if key.startswith("valid/same_tokens/"):
            start[key], end[key] = 1, 1 if value == 1 else min(value, 0.99)
        elif "_change/" in key and value is not None:
            score = key.replace("_change/", "/")
            start[score] = row[score] - value
    return start, end


def stop_if_collapsed(now: Results, start: Results, limit: float | None, run: Run, step: int) -> None:
    ratio = overall(now, start)[RATIO]
    if limit is None or ratio <= limit:
        return
    codes, codes_before = (len(np.unique(results.codes[0])) for results in (now, start))
    fewer = f", and its first codebook uses {codes:,} codes in place of {codes_before:,}"
    raise CodecError(
        f"The fine-tune has collapsed, so it was stopped. At step {step} its validation mel distance is {ratio:.1f} "
        f"times the starting model's{fewer if codes < codes_before / 2 else ''}. {run}@best is {_best_in_words(run)}. "
        "The usual cause is too high a rate: try a lower optimizer.learning_rate, with a new --out. To train "
        "without this stop, add train.stop_if_worse_by=null."
    )


def verdict(run: Run) -> str | None:
    """Whether the run has made a better model than it began from. None if its validations do not compare the two."""
    rows = {row["step"]: row for row in read_rows(run / VALIDATION) if RATIO in row and row["step"]}
    if not rows:
        return None
    best, last = models.best_step(run), max(rows)
    if best not in rows:
        return f"Verdict: not better. {run}@best is {_best_in_words(run)}. Step {last} has {describe(rows[last])}."
    high = rows[best].get(HIGH)
    changes = f"Against the starting model, step {best} has {describe(rows[best])}."
    if high is None:
        remedy = f"That takes {intervals.FEWEST_CLIPS} clips: give more audio with --valid, or use `codec eval`."
        return f"Verdict: too few validation clips to tell. {remedy} {changes}"
    return f"Verdict: {'better' if high < 1 else 'no clear change'}. {changes}"


def _best_in_words(run: Run) -> str:
    return f"step {step}" if (step := models.best_step(run)) else "still the starting model"
