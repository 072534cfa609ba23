"""Scores of the averaged weights on held-out clips, at each bandwidth."""

import hashlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from codec.audio.reading import fit, resample
from codec.bitstream.encoded import Encoded
from codec.config import ModelConfig
from codec.evaluation import metrics
from codec.files import read_rows
from codec.inference.model import Model
from codec.runs import models
from codec.runs.folder import BEST, VALIDATION, Run
from codec.training.report import comparison
from codec.training.report.comparison import Results
from codec.training.report.display import Display
from codec.training.report.logs import Logs

SAMPLES = 2
MAX_BANDWIDTHS = 8


class Coded(NamedTuple):
    """The validation clips after a pass through a model."""

    codes: np.ndarray
    """[codebooks, frames] of all clips, one after another."""
    decoded: dict[float, list[np.ndarray]]
    """Each bandwidth's reconstructions, in the order of the clips."""


@dataclass
class Baseline:
    """The results of a fine-tune's starting model. A command's first validation finds them for the later ones."""

    results: Results | None = None


@dataclass(frozen=True)
class Occasion:
    """One validation of a run: its step, its clips, and where its results go."""

    step: int
    clips: Sequence[np.ndarray]
    """Each is [channels, samples] at the config's `clip_rate`. A codec's output is compared with these."""
    run: Run
    logs: Logs
    check_stop: Callable[[], None]
    """Call it between short pieces of work, until the first write. It raises if the validation is abandoned."""
    say: Callable[[str], None] = print


def bandwidths_of(model: ModelConfig) -> list[float]:
    """The bandwidths to score. Each costs a decoding, so of many only the 1st, 2nd, 4th and so on, and the last."""
    offered = list(model.bandwidths)
    if len(offered) <= MAX_BANDWIDTHS:
        return offered
    return [offered[2**power - 1] for power in range((len(offered) - 1).bit_length())] + offered[-1:]


def validate(model: Model, occasion: Occasion, baseline: Baseline, limit: float | None = None) -> Callable[[], None]:
    """Run the model over the clips. Returns the host's part, which scores, logs, and keeps the best model.

    That part raises if a fine-tune's mel distance is over `limit` times its start's.
    """
    run, step, config = occasion.run, occasion.step, model.config
    coded = _reconstruct(model, occasion)
    start = None
    if baseline.results is None and step and (first := models.start_of(run)):
        start = _reconstruct(Model(config, first.variables), occasion)
    best = models.saved_in(run / BEST)
    clips = _digest(occasion.clips)
    rescored = None  # The best model so far is run again if its score is from other clips.
    if best and best.step and (best.score is None or best.score.clips != clips):
        best_model = models.load(run, BEST)
        rescored = best_model, _reconstruct(best_model, occasion)

    def finish() -> None:
        results = _scores(coded, config.output_rate, occasion)
        if start:
            baseline.results = _scores(start, config.output_rate, occasion)
        elif not step and models.kept_start(run):
            baseline.results = results
        to_beat = best.score.value if best and best.score else math.inf
        if best and rescored:
            to_beat = _overall_score(_scores(rescored[1], config.output_rate, occasion))
            _relabel(run, best, rescored[0], models.Score(to_beat, clips))
        if baseline.results and (at_the_start := _overall_score(baseline.results)) <= to_beat:
            to_beat = at_the_start
            if best and best.step and (first := models.start_of(run)):  # It is the better one on today's clips.
                models.keep_start(run, first)
        _log_samples(coded.decoded, config.output_rate, occasion)
        # The scores come after the best model, since a command that finds them does not validate this step again.
        if step and (score := _overall_score(results)) < to_beat:
            models.save(model, step, run / BEST, models.Score(score, clips))
        row = _row(config, results, baseline.results)
        occasion.logs.scalars(VALIDATION, step, row)
        if step or baseline.results:
            models.write_cards(run, model, step)
        if step and baseline.results:
            occasion.say(f"Step {step} against the start: {comparison.describe(row)}.")
            comparison.stop_if_collapsed(results, baseline.results, limit, run, step)

    return finish


def encode_in_batches(
    model: Model, clips: Sequence[np.ndarray], check_stop: Callable[[], None]
) -> Iterator[tuple[Model, dict[int, Encoded]]]:
    """For each batch of clips, yields a copy of `model` and the codes that it made, by the clips' indices.

    That copy holds the weights on the device. They are freed with it, which leaves the memory to the next step.
    """
    coder = Model(model.config, model.variables)
    size = coder.engine.prepare_for(len(clips))
    order = sorted(range(len(clips)), key=lambda index: -clips[index].shape[1])
    for first in range(0, len(order), size):
        check_stop()
        batch = order[first : first + size]
        yield coder, dict(zip(batch, coder.encode([clips[i] for i in batch], model.bandwidths[-1]), strict=True))


def _reconstruct(model: Model, occasion: Occasion) -> Coded:
    config, targets, codes = model.config, occasion.clips, []
    inputs = targets
    if config.output_rate != config.sample_rate:
        inputs = [resample(clip, config.output_rate, config.sample_rate, config.channels) for clip in targets]
    decoded: dict[float, dict[int, np.ndarray]] = {bandwidth: {} for bandwidth in bandwidths_of(config)}
    for coder, batch in encode_in_batches(model, inputs, occasion.check_stop):
        codes += [encoded.codes for encoded in batch.values()]
        for bandwidth, done in decoded.items():
            occasion.check_stop()
            codebooks = config.codebooks_at(bandwidth)
            outputs = coder.decode([replace(encoded, codes=encoded.codes[:codebooks]) for encoded in batch.values()])
            # Two changes of rate may round a length by a sample.
            done |= {i: fit(audio.T, targets[i].shape[1]).T for i, audio in zip(batch, outputs, strict=True)}
    in_order = {bandwidth: [done[index] for index in sorted(done)] for bandwidth, done in decoded.items()}
    return Coded(np.concatenate(codes, 1), in_order)


def _scores(coded: Coded, sample_rate: int, occasion: Occasion) -> Results:
    ratios, distances = np.zeros((2, len(coded.decoded), len(occasion.clips)))
    for row, versions in enumerate(coded.decoded.values()):
        for column, (clip, version) in enumerate(zip(occasion.clips, versions, strict=True)):
            occasion.check_stop()
            ratios[row, column] = metrics.si_snr(clip, version)
            distances[row, column] = metrics.mel_distance(clip, version, sample_rate)
    return Results(coded.codes, {"si_snr": ratios, "mel_distance": distances})


def _overall_score(results: Results) -> float:
    """The mean mel distance, as `models.overall_score` computes it from the logged row."""
    return float(results.scores["mel_distance"].mean(1).mean())


def _row(model: ModelConfig, results: Results, start: Results | None) -> dict[str, float]:
    """The line of validation.jsonl: each score's mean over the clips, and in a fine-tune its change."""
    bandwidths = bandwidths_of(model)
    means = {name: values.mean(1) for name, values in results.scores.items()}
    means |= comparison.by_bandwidth(results, start, model, bandwidths) if start else {}
    row = {key(name, kbps): float(values[i]) for i, kbps in enumerate(bandwidths) for name, values in means.items()}
    return row | (comparison.overall(results, start) if start else {})


def _log_samples(decoded: Mapping[float, Sequence[np.ndarray]], sample_rate: int, occasion: Occasion) -> None:
    versions = {"original": occasion.clips} | {f"{bandwidth:g}kbps": audio for bandwidth, audio in decoded.items()}
    chosen = np.unique(np.linspace(0, len(occasion.clips) - 1, SAMPLES).astype(int))
    for name, audio in versions.items():
        for number, index in enumerate(chosen):
            occasion.logs.sample(f"{number}_{name}", occasion.step, audio[index], sample_rate)


def _relabel(run: Run, best: models.Saved, model: Model, score: models.Score) -> None:
    """Give the best model its score on today's clips. If that differs, it stays best on the old ones, and is kept."""
    before = best.score.value if best.score else models.scores(run).get(best.step, score.value)
    if not math.isclose(score.value, before, rel_tol=1e-3):
        models.keep(run, model, best.step)
    models.save(model, best.step, run / BEST, score)


def _digest(clips: Sequence[np.ndarray]) -> str:
    digest = hashlib.sha256(repr([clip.shape for clip in clips]).encode())
    for clip in clips:
        digest.update(clip.tobytes())
    return digest.hexdigest()[:24]


def key(score: str, bandwidth: float) -> str:
    return f"valid/{score}/{bandwidth:g}kbps"


def show(run: Run, model: ModelConfig, headings: Mapping[str, str], display: Display) -> bool:
    """Print a table of each score's first and last value. Returns False if the run has no scores."""
    if rows := read_rows(run / VALIDATION):
        first, last = comparison.start_and_end(rows[-1]) if comparison.RATIO in rows[-1] else (rows[0], rows[-1])

        def change(key: str) -> str:
            return " -> ".join("NaN" if row.get(key) is None else f"{row[key]:.2f}" for row in (first, last))

        display.say(f"Validation scores, step {first['step']} -> step {last['step']}:")
        cells = (
            [model.describe_bandwidth(bandwidth), *(change(key(score, bandwidth)) for score in headings)]
            for bandwidth in bandwidths_of(model)
        )
        display.table(["kbps", *headings.values()], cells)
    return bool(rows)
