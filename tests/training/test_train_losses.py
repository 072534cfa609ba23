"""A run remembers the losses that a program added to it, though it cannot store their functions."""

from pathlib import Path

import jax.numpy as jnp
import pytest

import codec
from codec.files import read_rows
from codec.runs.folder import Run
from codec.training.codec.task import CodecTask
from tests.support.cases import contents

RUN = Path("runs/a")
UNSHARED_STEP = CodecTask.step


def hiss(decoded, original):
    return jnp.abs(jnp.diff(decoded - original, axis=1)).mean()


def until(step):
    return {"train.validate_every": 0, "train.steps": step}


@pytest.fixture
def own_steps(recipe, monkeypatch):
    """The recipe with steps that are traced for each call's losses, and not shared."""
    monkeypatch.setattr(CodecTask, "step", UNSHARED_STEP)
    return recipe


def test_a_run_does_not_go_on_without_its_losses(recipe, refused):
    codec.train(recipe, overrides=until(1))
    run = Run(RUN)
    run.write_record(run.record().model_copy(update={"losses": {"hiss": 0.5}}))
    before = contents(RUN)
    for name in (RUN, recipe):
        assert 'losses={"hiss": (function, 0.5)}' in refused("train", name, "train.steps=2")
    with pytest.raises(codec.CodecError, match="To go on without them"):
        codec.train(RUN, overrides=until(2))
    assert contents(RUN) == before


@pytest.mark.slow
def test_losses_that_are_added_reweighted_and_dropped_are_told_and_recorded(own_steps, ok, refused, capsys):
    codec.train(own_steps, overrides=until(1))
    told = ["loss hiss added with weight 1.0", "weight of loss hiss 1.0 -> 2.0", "loss hiss dropped"]
    for step, losses in enumerate([{"hiss": (hiss, 1)}, {"hiss": (hiss, 2.0)}, {}], 2):
        codec.train(RUN, overrides=until(step), losses=losses)
        output = capsys.readouterr().out
        assert f"Resuming from step {step - 1}" in output and f"from step {step} on: {told[step - 2]}" in output
        if losses:
            assert "Give them again" in refused("train", RUN, "train.steps=9")
    assert ["loss/hiss" in row for row in read_rows(RUN / "metrics.jsonl")] == [False, True, True, False]
    changes = [row.get("losses") for row in read_rows(RUN / "history.jsonl")]
    assert changes == [None, {"hiss": [None, 1.0]}, {"hiss": [1.0, 2.0]}, {"hiss": [2.0, None]}]
    info = ok("info", RUN)
    assert all(line in info for line in told)
    assert "Resuming from step 4" in ok("train", RUN, "train.steps=5")
