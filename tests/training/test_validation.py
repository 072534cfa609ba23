"""Where a run's validations are computed, what they leave behind, and how they give way to a signal."""

import signal
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import codec
from codec.config import resolve
from codec.evaluation import metrics
from codec.files import read_rows
from codec.inference import whole_pass
from codec.nn.kernels import platforms
from codec.runs.folder import Run
from codec.training import validation, validator
from codec.training.inputs import Inputs
from codec.training.report.display import Display
from tests.support.cases import LIKE_24KHZ, random_model, real_audio

RUN = Path("runs/a")


def validated():
    return [row["step"] for row in read_rows(RUN / "validation.jsonl")]


@pytest.fixture(params=["between the steps", "beside the steps"])
def place(request, monkeypatch):
    monkeypatch.setattr(validator, "is_accelerated", lambda: request.param == "between the steps")
    return request.param


def terminate_in_validation(monkeypatch, step, only_after=lambda: True):
    """That step's validation sends SIGTERM, and ends only by being abandoned."""
    validate = validation.validate

    def endless(model, occasion, *rest):
        if occasion.step != step:
            return validate(model, occasion, *rest)
        while not only_after():
            time.sleep(0.01)
        time.sleep(0.2)  # After the last step, the main thread is asleep by now.
        signal.raise_signal(signal.SIGTERM)  # This thread takes it, as any thread of a process may.
        for _ in range(2000):
            occasion.check_stop()
            time.sleep(0.01)
        pytest.fail("The validation was not abandoned.")

    monkeypatch.setattr(validation, "validate", endless)


def test_scores_are_those_of_the_loaded_model_and_only_an_accelerator_holds_the_steps(recipe, ok, place, monkeypatch):
    reconstruct, scores, threads = validation._reconstruct, validation._scores, set()

    def noting(function):
        def call(*arguments):
            threads.add((function, threading.current_thread() is threading.main_thread()))
            return function(*arguments)

        return call

    monkeypatch.setattr(validation, "_reconstruct", noting(reconstruct))
    monkeypatch.setattr(validation, "_scores", noting(scores))
    ok("train", recipe)
    assert threads == {(reconstruct, place == "between the steps"), (scores, False)}
    model, (clip,) = codec.load(RUN), Inputs(resolve(RUN / "config.yaml"), Display(quiet=True)).validation_clips()
    expected = metrics.mel_distance(clip, model.decode(model.encode(clip)), model.sample_rate)
    assert read_rows(RUN / "validation.jsonl")[-1]["valid/mel_distance/8kbps"] == pytest.approx(expected, rel=1e-5)


def test_an_accelerator_compiles_each_network_once_and_keeps_no_weights(tmp_path, monkeypatch):
    model, traced, whole = random_model(LIKE_24KHZ), [], whole_pass._whole
    monkeypatch.setattr(whole_pass, "_whole", lambda *given: traced.append(given[4].shape[0]) or whole(*given))
    monkeypatch.setattr("codec.inference.engine.rows_for", lambda *_: 4)
    clips = [real_audio(LIKE_24KHZ, samples)[0] for samples in (2000, 3000, 700, 2500, 3100)]
    occasion = validation.Occasion(0, clips, Run(tmp_path), SimpleNamespace(), lambda: None)
    with platforms.forcing("gpu"):
        validation.validate(model, occasion, validation.Baseline())
        before = len(jax.live_arrays())
        finish = validation.validate(codec.Model(model.config, model.variables), occasion, validation.Baseline())
        assert finish and len(jax.live_arrays()) <= before
        decoded = validation._reconstruct(model, occasion).decoded
    assert traced == [4, 4] and len(decoded) > 1
    for clip, audio in zip(clips, decoded[model.bandwidths[0]], strict=True):
        np.testing.assert_allclose(audio, model.decode(model.encode(clip, model.bandwidths[0])), atol=1e-4)


@pytest.mark.parametrize("step", [2, 4], ids=["midway", "the last"])
def test_sigterm_abandons_a_validation_and_the_next_command_makes_it_up(recipe, run, ok, place, monkeypatch, step):
    with monkeypatch.context() as patch:
        terminate_in_validation(patch, step)
        status, output = run("train", recipe)
    assert status == 143 and "Saved step" in output and validated() == list(range(0, step, 2))
    ok("train", recipe)
    ok("train", recipe, "--out", "unbroken")
    rows = {row["step"]: row for row in read_rows(Path("unbroken/validation.jsonl"))}
    assert validated()[-1] == 4 and all(row == rows[row["step"]] for row in read_rows(RUN / "validation.jsonl"))
    assert place == "beside the steps" or validated() == [0, 2, 4]


@pytest.mark.parametrize(("checkpoint_every", "has_checkpoint"), [(100, True), (300, False)])
def test_a_missed_step_is_validated_from_its_checkpoint_if_it_has_one(
    recipe, run, ok, monkeypatch, checkpoint_every, has_checkpoint
):
    settings = ["train.validate_every=100", f"train.checkpoint_every={checkpoint_every}"]
    with monkeypatch.context() as patch:
        terminate_in_validation(patch, 100, lambda: '"step": 102' in (RUN / "metrics.jsonl").read_text())
        assert run("train", recipe, *settings, "train.steps=1000")[0] == 143
    stopped = Run(RUN).steps()[-1]
    ok("train", RUN, f"train.steps={stopped + 1}")
    assert validated() == [0, 100 if has_checkpoint and stopped < 200 else stopped, stopped + 1]


def test_a_resumed_run_scores_its_best_model_again_only_on_other_clips(recipe, ok, monkeypatch):
    ok("train", recipe)
    passes, reconstruct = [], validation._reconstruct
    monkeypatch.setattr(validation, "_reconstruct", lambda *given: passes.append(given[1].step) or reconstruct(*given))
    ok("train", RUN, "train.steps=6")
    ok("train", RUN, "train.steps=8", "data.valid_clip_seconds=0.3")
    ok("train", RUN, "train.steps=10")
    assert passes == [6, 8, 8, 10]
