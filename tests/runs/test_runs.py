"""A run knows its own config, sources and origin, and logs every change to them."""

import json
import shutil
import threading
from importlib import metadata
from pathlib import Path

import pytest

import codec
from codec.config import resolve
from codec.files import read_rows
from codec.formats import native
from codec.runs.checkpoints import Checkpoints
from codec.training import validation
from tests.support.cases import contents, random_model, write_corpus
from tests.support.runs import Killed, after_step, kill

RUN = Path("runs/a")
NAMES = [f"{number}.wav" for number in range(6)]


def test_the_version_is_the_packages(ok):
    assert ok("--version") == f"encodec-jax {metadata.version('encodec-jax')}\n"


@pytest.mark.parametrize(
    "theirs", [["checkpoints/last.pt", "config.yaml", "model/config.json"], ["metrics.jsonl"], ["run.json"], ["best/a"]]
)
def test_another_projects_folder_is_refused(recipe, refused, theirs):
    for name in theirs:
        Path("proj", name).parent.mkdir(parents=True, exist_ok=True)
        Path("proj", name).write_text('{"step": 1}\n')
    before = contents(Path("proj"))
    assert "is not from a training run" in refused("train", recipe, "--out", "proj")
    assert contents(Path("proj")) == before


@pytest.mark.parametrize("marked", [True, False])
def test_a_run_without_checkpoints_does_not_start_afresh(recipe, ok, refused, marked):
    ok("train", recipe)
    shutil.rmtree(RUN / "checkpoints")
    if not marked:
        (RUN / "run.json").unlink()
    before = contents(RUN / "model")
    assert "codec train --init runs/a --out" in refused("train", recipe)
    assert "part of the run" in refused("train", recipe, "--out", RUN / "model" / "new")
    assert contents(RUN / "model") == before
    ok("train", "--init", RUN, "--out", "new", "train.steps=4")


def test_a_run_resumes_by_any_name_with_its_own_sources(recipe, ok, refused, tmp_path, monkeypatch):
    write_corpus(Path("a"), NAMES), write_corpus(Path("dev"), NAMES[:2], seed=1)
    ok("train", recipe, "--data", "a", "--valid", "dev", "train.steps=1", "data.weights=[2]")
    for steps, name in enumerate([recipe, RUN, tmp_path / RUN / "config.yaml", tmp_path / RUN], 2):
        output = ok("train", name, f"train.steps={steps}")
        assert f"Resuming from step {steps - 1}" in output and "on 6 files (2 s); validating on 2 files" in output
        monkeypatch.chdir(tmp_path / "dev" if steps > 2 else tmp_path)
    monkeypatch.chdir(tmp_path)
    assert [path.name for path in Path("runs").iterdir()] == ["a"]

    Path("a").rename("moved")
    assert "give its place with --data" in refused("train", RUN, "train.steps=6")
    assert "validating on 2 files" in ok("train", recipe, "--data", "moved", "train.steps=6")
    assert "bundled sample" in ok("train", recipe, "data.sources=[]", "data.weights=[]", "train.steps=7")


def test_a_flag_goes_on_overriding_the_files_sources_and_an_edit_counts_otherwise(recipe, ok):
    for count in (3, 4, 5):
        write_corpus(Path(str(count)), NAMES[:count], seed=count)
    Path("b.yaml").write_text("extends: a.yaml\ndata: {sources: [3], valid_share: 0}")
    ok("train", "b.yaml", "train.steps=1")
    Path("b.yaml").write_text("extends: a.yaml\ndata: {sources: [4], valid_share: 0}")
    assert "Training on 4 files" in ok("train", "b.yaml", "train.steps=2")
    ok("train", "b.yaml", "train.steps=3", "--data", "5")
    assert "Training on 5 files" in ok("train", "b.yaml", "train.steps=4")


def test_changes_are_logged_with_their_step_and_no_step_writes_nothing(recipe, ok, refused):
    assert "nowhere does not exist" in refused("train", recipe, "--data", "nowhere") and not Path("runs").exists()
    ok("train", recipe, "--data", write_corpus(Path("a"), NAMES))
    before = contents(RUN)
    assert "no step is left to take with these changes: train.seed 0 -> 5" in refused("train", RUN, "train.seed=5")
    assert "already at step 4, so nothing was changed (train.log_every)" in ok("train", RUN, "train.log_every=5")
    assert "already at step 4" in ok("train", RUN, "train.steps=2")
    assert contents(RUN) == before

    write_corpus(Path("a/more"), NAMES[:2], seed=1)
    (RUN / "config.yaml").write_text((RUN / "config.yaml").read_text().replace("log_every: 1\n", "log_every: 2\n"))
    ok("train", RUN, "train.steps=6")
    first, second = read_rows(RUN / "history.jsonl")
    assert (first["step"], first["began_from"], first["data"]) == (
        0,
        "random weights",
        {"training": 5, "validation": 1},
    )
    assert second["step"] == 4 and second["config"] == {"train.steps": [4, 6], "train.log_every": [1, 2]}
    assert second["data"]["new"] == 2
    assert "after step 4: train.steps 4 -> 6; train.log_every 1 -> 2; 2 recordings new" in ok("info", RUN)


def test_a_run_refuses_another_init_and_names_both(recipe, ok, refused):
    for seed, name in enumerate("xy"):
        Path(name).mkdir()
        native.save(random_model(resolve(recipe).model, seed), Path(name, "model"))
    ok("train", recipe, "--init", "x/model")
    output = refused("train", recipe, "--init", "y/model", "train.steps=5")
    assert "runs/model-finetuned began from" in output and "x/model" in output and "y/model" in output
    Path("x").rename("moved")
    assert "Resuming from step 4" in ok("train", recipe, "--init", "moved/model", "train.steps=5")
    assert "Resuming from step 5" in ok("train", "runs/model-finetuned", "train.steps=6")
    assert "x/model (fingerprint" in ok("info", "runs/model-finetuned")

    ok("train", recipe)
    assert "began from random weights" in refused("train", "--init", RUN, "--out", RUN)
    ok("train", "--init", RUN, "train.steps=1")
    ok("train", RUN, "train.steps=5")
    assert "has changed since" in ok("train", "--init", RUN, "train.steps=2")


def test_fine_tuning_that_died_before_a_checkpoint_starts_from_its_model_again(recipe, ok, monkeypatch):
    native.save(random_model(resolve(recipe).model), Path("x"))
    with monkeypatch.context() as patch, pytest.raises(Killed):
        after_step(patch, 1, kill)
        ok("train", recipe, "--init", "x", "--out", RUN)
    assert f"{RUN}@0  best" in ok("info", RUN) and "Fine-tuning" in ok("train", RUN)


def test_a_run_of_a_later_version_asks_for_an_upgrade(recipe, ok, refused):
    ok("train", recipe, "train.steps=1")
    (RUN / "run.json").write_text(json.dumps(json.loads((RUN / "run.json").read_text()) | {"version": 3}))
    assert "Upgrade" in refused("train", RUN) and "Upgrade" in refused("info", RUN)


@pytest.mark.slow
def test_start_up_and_a_dry_run_say_the_true_rates_and_the_size(recipe, ok):
    odd = ["model.sample_rate=22050", "model.strides=[16,20]", "model.codebook_size=1024", "model.bandwidths=[2]"]
    for output in (ok("train", recipe, *odd, "--dry-run"), ok("train", recipe, *odd, "train.steps=1")):
        assert "68.9062 frames a second, at 1.38 (-b 2) kbps" in output and "32,768 codebook values" in output
        assert "uses 2 of the 4 codebooks" in output and "kmeans_frames=512 is too few for 1,024 codes" in output
    model = codec.load(RUN)
    assert "1.38 (-b 2) kbps" in ok("info", RUN) and "1.38 (-b 2) kbps" in repr(model)
    assert model.config.codebooks_at(2) == model.config.codebooks_at(1.38) == 2
    assert "Warning" not in ok("train", recipe, "--dry-run", "--out", "other")


def test_steps_go_on_while_a_checkpoint_is_written_and_a_model_validated(recipe, ok, monkeypatch):
    later, waited = threading.Event(), []

    def held_back(function):
        def call(*arguments):
            if getattr(arguments[1], "step", arguments[1]) == 2:
                waited.append(later.wait(60))
            return function(*arguments)

        return call

    monkeypatch.setattr(Checkpoints, "save", held_back(Checkpoints.save))
    monkeypatch.setattr(validation, "validate", held_back(validation.validate))
    after_step(monkeypatch, 4, later.set)
    ok("train", recipe)
    assert waited == [True, True] and [row["step"] for row in read_rows(RUN / "validation.jsonl")] == [0, 2, 4]


def test_a_save_that_fails_in_the_background_ends_the_run(recipe, refused, monkeypatch):
    def full(*_):
        raise codec.CodecError("the disk is full")

    monkeypatch.setattr(Checkpoints, "save", full)
    assert "the disk is full" in refused("train", recipe, "train.steps=2")
    assert "the disk is full" in refused("train", recipe, "train.steps=1000")
    assert read_rows(RUN / "metrics.jsonl")[-1]["step"] <= 4


def test_profile_writes_a_trace(recipe, ok):
    assert "Traced from step 3" in ok("train", recipe, "--profile")
    (trace,) = RUN.glob("tensorboard/plugins/profile/*/*.xplane.pb")
    assert b"step_num" in trace.read_bytes()


def test_a_folder_that_cannot_rename_is_refused_before_any_work(recipe, refused, cannot_rename):
    output = refused("train", recipe)
    assert "--rename-dir-limit" in output and "Training on" not in output and not RUN.exists()
