"""A fine-tune against the model that it began from: `@best`, the verdict, a collapse, and what is said on the way."""

import time
from pathlib import Path
from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import pytest
from huggingface_hub import ModelCard

import codec
from codec.config import resolve
from codec.config.registry import FAMILIES
from codec.files import read_rows
from codec.quantizers import usage
from codec.runs.checkpoints import Checkpoints
from codec.runs.folder import Run
from codec.training.codec import finetune
from codec.training.report import comparison, waiting
from codec.training.report.forecast import Forecast, describe_work
from codec.training.report.health import FineTuneHealth
from tests.support.cases import assert_identical, random_model

RUIN = ["optimizer.learning_rate=1", "optimizer.warmup_steps=0", "optimizer.average_decay=0"]
SMALL = ["model.width=32", "model.codebook_size=32", "model.bandwidths=[0.5,1]"]
TINY = {
    "encodec": ["tiny"],
    "dac": ["dac_tiny"],
    "mimi": ["mimi_tiny"],
    "spectral": ["speech_quick", *SMALL, "model.waveform_hz=null", "loss.mel_contrast=0", "loss.mel_phase_hz=null"],
    "speech": ["speech_quick", *SMALL],
}


def test_every_family_has_a_recipe_and_a_tiny_model_here():
    built_in = {name for name in FAMILIES.names() if FAMILIES.find(name).__module__.startswith("codec.")}
    models = {name: resolve(preset, keys).model for name, (preset, *keys) in TINY.items()}
    assert built_in == {model.family for model in models.values()}
    for name, model in models.items():
        config = resolve(model.fine_tuning_recipe)
        assert model.fine_tuning_recipe == f"finetune_{name}"
        assert config.model.family == model.family and config.distillation.teacher is None
        assert config.optimizer.warmup_steps and config.optimizer.clip_norm


@pytest.mark.slow
@pytest.mark.parametrize("family", TINY)
def test_the_recipe_leaves_a_trained_model_no_worse_and_a_ruined_run_keeps_the_start(family, ok, refused, tmp_path):
    on_a_cpu = ["mesh.data=1", "train.batch_size=8", "data.clip_seconds=0.3", "data.valid_clips=8"]
    trained = ["discriminator.start_step=null", "train.steps=300", "train.validate_every=0"]
    ok("train", *TINY[family], *on_a_cpu, *trained, "--out", tmp_path / "trained")
    source = codec.load(tmp_path / "trained")
    tuning = ["train", "--init", source.save(tmp_path / "source"), *on_a_cpu, "train.steps=120", "--out"]

    assert "Verdict: " in ok(*tuning, tmp_path / "tuned")
    last = read_rows(tmp_path / "tuned/validation.jsonl")[-1]
    assert last["step"] == 120 and last[comparison.RATIO] < 1.01

    assert "has collapsed" in refused(*tuning, tmp_path / "ruined", *RUIN)
    assert read_rows(tmp_path / "ruined/validation.jsonl")[1]["step"] <= 10
    assert codec.load(f"{tmp_path}/ruined@best").fingerprint == source.fingerprint


@pytest.fixture
def source(recipe, ok):
    ok("train", recipe, "train.steps=150", "train.validate_every=0", "train.checkpoint_every=150", "--out", "first")
    folder = codec.load("first").save("source")
    (folder / "README.md").write_text("---\nlicense: cc-by-4.0\nbase_model: anna/codec\n---\n")
    return folder


def test_a_collapse_stops_the_run_and_the_start_stays_best_with_its_licence(recipe, source, ok, refused):
    command = ["train", recipe, "--init", source, "--out", "run", *RUIN, "train.validate_every=5000"]
    output = refused(*command, "train.steps=5000", "train.checkpoint_every=5000", "train.log_every=5000")
    assert "has collapsed" in output and "run@best is still the starting model" in output
    start, wreck = read_rows(Path("run/validation.jsonl"))
    assert wreck["step"] <= 10 and wreck[comparison.RATIO] > 1.5 and wreck["valid/same_tokens/8kbps"] < 0.5
    change = wreck["valid/si_snr/8kbps"] - start["valid/si_snr/8kbps"]
    assert wreck["valid/si_snr_change/8kbps"] == pytest.approx(change) and start["valid/same_tokens/8kbps"] == 1
    assert read_rows(Path("run/metrics.jsonl"))[0]["codebook/lowest_usage"] < 0.25
    assert codec.load("run@best").fingerprint == codec.load("run@0").fingerprint == codec.load(source).fingerprint

    assert "Verdict: not better. run@best is still the starting model" in ok(*command, "train.stop_if_worse_by=null")
    ok("convert", "run", "exported")
    for folder in ("run/model", "run/best", "exported"):
        card = ModelCard.load(f"{folder}/README.md")
        assert (card.data.license, card.data.base_model) == ("cc-by-4.0", "anna/codec") and "anna/codec" in card.text
    assert "that model unchanged" in Path("run/best/README.md").read_text()
    assert finetune.configure("run", None, None, [], {})[1].credit["license"] == "cc-by-4.0"


def test_a_frozen_part_has_no_moments_and_a_resumed_run_still_compares_with_its_start(recipe, source, ok):
    logged = {}
    overrides = {"train.freeze": "encoder", "train.log_every": 3}
    codec.train(recipe, init=source, out="run", overrides=overrides, on_log=logged.__setitem__)
    rows = {row.pop("step"): row for row in read_rows(Path("run/validation.jsonl"))}
    assert list(logged) == [2, 3, 4] and not any(key.startswith("valid/") for key in logged[3])
    for step in (2, 4):
        assert rows[step].items() <= logged[step].items() and "loss/mel" in logged[step]
    moments = [name for name in Checkpoints(Path("run/checkpoints")).read(4) if name.startswith("generator_optimizer")]
    assert any(".decoder." in name for name in moments) and not any(".encoder." in name for name in moments)

    output = ok("train", "run", "train.steps=6", "train.freeze=nothing")
    last = read_rows(Path("run/validation.jsonl"))[-1]
    ratio = last["valid/mel_distance/8kbps"] / rows[0]["valid/mel_distance/8kbps"]
    assert last[comparison.RATIO] == pytest.approx(ratio) and "Step 6 against the start" in output
    assert rows[4][comparison.SAME_TOKENS] == 1 > last[comparison.SAME_TOKENS]


def test_a_freeze_that_begins_on_resuming_keeps_the_tokens_of_that_step(recipe, source, ok):
    ok("train", recipe, "--init", source, "--out", "run")
    before = codec.load("run").variables
    ok("train", "run", "train.steps=6", "train.freeze=encoder")
    after = codec.load("run").variables
    assert_identical(after["params"]["encoder"], before["params"]["encoder"])
    assert_identical(after["codebook"], before["codebook"])


def test_the_closing_table_needs_no_row_of_the_start_and_rounds_no_changed_token_away():
    row = {"step": 9, "valid/si_snr/6kbps": 5, "valid/si_snr_change/6kbps": 2, "valid/same_tokens/6kbps": 0.999}
    start, end = comparison.start_and_end(row)
    assert start == {"step": 0, "valid/si_snr/6kbps": 3, "valid/same_tokens/6kbps": 1}
    assert end == row | {"valid/same_tokens/6kbps": 0.99}


@pytest.mark.parametrize(
    ("distances", "finding"),
    [([0.8, 0.9] * 4, "better"), ([0.5, 1.4] * 4, "no clear change"), ([0.5] * 2, "too few validation clips")],
)
def test_the_verdict_goes_by_the_interval(tmp_path, monkeypatch, distances, finding):
    def results(values, changed):
        codes = (np.arange(10_000) < changed)[None]
        return comparison.Results(codes, {"mel_distance": np.array([values]), "si_snr": np.zeros((1, len(values)))})

    row = comparison.overall(results(distances, 1), results([1.0] * len(distances), 0))
    monkeypatch.setattr(comparison, "read_rows", lambda _: [{"step": 5, **row}])
    monkeypatch.setattr("codec.runs.models.best_step", lambda _: 5)
    verdict = comparison.verdict(Run(tmp_path))
    assert verdict.startswith(f"Verdict: {finding}") and "99.9% of the tokens" in verdict


@pytest.mark.parametrize("frames", [25, 20_000])
def test_usage_shows_a_collapse_in_one_batch_of_any_size(frames):
    codes = np.random.default_rng(0).integers(2048, size=(2, frames, 3))
    codes[..., 2] = 0  # As in a codebook that dropout leaves out.

    def metrics():
        return usage.batch_metrics(2 * usage.mean_counts(jnp.array(codes), jnp.array([2, 1]), 2048))

    assert metrics()["lowest_usage"] > 0.9
    codes[..., 0] %= 2
    assert metrics()["lowest_usage"] < 0.05 and 0.45 < metrics()["usage"] < 0.55


def test_only_several_bad_steps_in_a_row_raise_the_alarm_and_only_once():
    health, alarms = FineTuneHealth(resolve("tiny"), 0, print), []
    for step, mel in enumerate([1, 5, 5, 5, 1, 5, 5, 5, 5, 5, 5], 1):
        health.check(step, {"train/skipped": 0, "loss/mel": mel, "codebook/lowest_usage": 0.5})
        alarms += [step] * health.alarmed
        health.alarmed = False
    assert alarms == [9]


def test_the_plan_counts_passes_and_a_forecast_of_months_says_what_to_change():
    config = resolve("mimi")
    assert "4,000,000 steps of 128 clips of 12 s" in (plan := describe_work(config, 3600)) and "1,706,667 pass" in plan
    for pace, expected in [(2.0, ["about 3 months", "train.steps=40000", "a GPU"]), (0.01, ["about 11 hours."])]:
        said = []
        forecast = Forecast(config, True, said.append, lambda: now)  # noqa: B023
        for step in range(1, 100):
            now = step * pace
            forecast.after(step)
        assert len(said) == 1 and all(words in said[0] for words in expected) and ("lower" in said[0]) == (pace > 1)


def test_a_slower_program_is_announced_and_timed_without_its_compilation():
    said, now, phases = [], 0, [1, 51]
    forecast = Forecast(resolve("tiny", ["train.steps=100"]), True, said.append, lambda: now)
    for step in range(1, 101):
        if step in phases:
            now += 500
            forecast.begin(step, phases)
        now += 9 if step == 5 else 1 if step < 51 else 4
        forecast.after(step - 1)  # The loop reads a step's metrics during the next one.
    assert said[0].startswith("At 1 s a step") and "from step 51 on" in said[0]
    assert said[1:] == ["At 4 s a step, the other 44 steps will take about 3 minutes."]


def test_a_long_phase_is_named_while_it_lasts(monkeypatch):
    monkeypatch.setattr(waiting, "_LINE_SECONDS", 0.02)
    said, deadline = [], time.monotonic() + 60
    with waiting.reported(SimpleNamespace(status=SimpleNamespace(phase="compiling", position=1)), said.append):
        while len(said) < 2 and time.monotonic() < deadline:
            time.sleep(0.01)
    assert said[1].startswith("Still compiling (")


def test_a_file_of_a_few_keys_changes_only_those_of_the_recipe(tmp_path):
    folder = random_model(resolve("mimi_tiny").model).save(tmp_path / "model")
    (tmp_path / "mine.yaml").write_text("train: {steps: 50}\ndistillation: {teacher: somewhere}")
    config, _ = finetune.configure(str(folder), None, str(tmp_path / "mine.yaml"), [], {})
    assert config.optimizer == resolve("finetune_mimi").optimizer and config.train.steps == 50
    assert config.distillation.warmup_steps == 5
    with pytest.raises(codec.CodecError, match="finetune_dac is for other models"):
        finetune.configure(str(folder), None, "finetune_dac", [], {})
    with pytest.raises(codec.CodecError, match=r"Did you mean train\.freeze"):
        finetune.configure(str(folder), None, None, ["freeze=encoder"], {})
