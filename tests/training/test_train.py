"""`codec train`, from the command to the loaded model."""

import shutil
import stat

import numpy as np
import pytest

import codec
from codec.cli import main
from codec.config import resolve
from codec.evaluation.metrics import si_snr
from codec.files import read_rows
from codec.runs.checkpoints import Checkpoints
from codec.runs.folder import steps_in
from codec.training.codec import state
from codec.training.inputs import Inputs
from codec.training.layout import meshes
from codec.training.report.display import Display
from codec.training.report.health import CodecHealth
from tests.support.cases import SPEECH, assert_close, assert_identical
from tests.support.runs import stop_after

TINY = [
    "tiny",
    "mesh.data=1",
    "train.steps=300",
    "train.log_every=1",
    "data.valid_clips=11",
    "train.checkpoint_every=50",
]

TWO_BY_TWO = ["mesh.data=2", "mesh.stages=2", "mesh.microbatches=2"]


def final_state(folder):
    return Checkpoints(folder / "checkpoints").read_newest(state.shapes(resolve("tiny")))


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "a run [é]"
    with pytest.raises(SystemExit, match="0"):
        main(["train", *TINY, "--out", str(folder)])
    return folder


def assert_learns(folder):
    rows = read_rows(folder / "metrics.jsonl")
    assert [row["step"] for row in rows] == list(range(1, 301))
    assert rows[-1]["train/skipped"] == 0
    assert {
        f"loss/{name}" for name in ("waveform", "mel", "adversarial", "feature", "discriminator", "commitment")
    } < set(rows[0])
    first, last = (np.mean([row["loss/mel"] for row in part]) for part in (rows[:20], rows[-20:]))
    print(f"mel loss {first:.3f} -> {last:.3f}")
    assert last < 0.7 * first


def test_tiny_learns_and_leaves_a_complete_run(finished):
    assert_learns(finished)
    assert steps_in(finished / "checkpoints") == [200, 250, 300]
    assert resolve(finished / "config.yaml") == resolve(TINY[0], TINY[1:])
    assert (finished / "samples" / "0_8kbps.wav").exists()
    events = b"".join(path.read_bytes() for path in (finished / "tensorboard").iterdir())
    for tag in (
        "loss/mel",
        "codebook/usage",
        "codebook/perplexity",
        "valid/si_snr/2kbps",
        "audio/0_8kbps",
        "spectrogram/0_original",
    ):
        assert tag.encode() in events


@pytest.mark.slow
def test_tiny_learns_in_bfloat16(run, tmp_path):
    assert run("train", *TINY, "train.precision=bfloat16", "--out", tmp_path)[0] == 0
    assert_learns(tmp_path)


def test_the_run_loads_and_codes(finished):
    model = codec.load(finished)
    audio = codec.read_audio(SPEECH, model.sample_rate, model.channels)[:, :4001]
    encoded = model.encode(audio, bandwidth=4)
    assert encoded.codes.shape == (2, 201)
    assert model.decode(encoded).shape == audio.shape


def test_validation_covers_every_clip(finished):
    model, clips = (
        codec.load(finished),
        Inputs(resolve(finished / "config.yaml"), Display(quiet=True)).validation_clips(),
    )
    assert len(clips) == 11
    expected = np.mean([si_snr(clip, model.decode(model.encode(clip, 4))) for clip in clips])
    assert read_rows(finished / "validation.jsonl")[-1]["valid/si_snr/4kbps"] == pytest.approx(expected, abs=0.02)


def test_ctrl_c_saves_and_the_same_command_goes_on_bit_for_bit(finished, run, tmp_path, monkeypatch):
    shutil.copytree(finished, tmp_path, dirs_exist_ok=True)
    shutil.rmtree(tmp_path / "checkpoints" / "300")
    with monkeypatch.context() as patch:
        stop_after(patch, 270)
        status, output = run("train", *TINY, "--out", tmp_path)
    assert status == 130 and "Resuming from step 250" in output and "Saved step 27" in output
    status, output = run("train", *TINY, "--out", tmp_path)
    assert status == 0 and "step 0 -> step 300" in output and "0_original.wav" in output
    assert_identical(final_state(tmp_path), final_state(finished))
    losses = [
        [(row["step"], row["loss/mel"]) for row in read_rows(folder / "metrics.jsonl")]
        for folder in (tmp_path, finished)
    ]
    assert losses[0] == losses[1]


@pytest.mark.slow
@pytest.mark.parametrize("schedule", ["1f1b", "interleaved"])
def test_a_checkpoint_goes_from_one_device_to_a_2x2_mesh_and_back(finished, run, tmp_path, schedule):
    shutil.copytree(finished, tmp_path, dirs_exist_ok=True)
    shutil.rmtree(tmp_path / "checkpoints" / "300")
    for step, mesh in ((251, [*TWO_BY_TWO, f"mesh.schedule={schedule}"]), (252, [])):
        status, output = run("train", *TINY, *mesh, f"train.steps={step}", "--out", tmp_path)
        assert status == 0 and f"Resuming from step {step - 1}" in output
    rows = [read_rows(folder / "metrics.jsonl")[250:252] for folder in (tmp_path, finished)]
    assert_close(
        *([{k: v for k, v in row.items() if k.startswith(("loss", "codebook"))} for row in pair] for pair in rows), 1e-4
    )


@pytest.mark.slow
def test_a_dry_run_prints_the_plan_and_writes_nothing(run, tmp_path):
    status, output = run("train", *TINY, *TWO_BY_TWO, "train.precision=float64", "--dry-run", "--out", tmp_path / "run")
    assert status == 0 and not list(tmp_path.iterdir())
    for part in (
        "2 data shards x 2 stages x 2 microbatches",
        "discriminator/scale_1",
        "0 | F0.. F1.. ..B0 ..B1",
        "idle",
        "GFLOP on the busiest device",
        "Memory a device",
    ):
        assert part in output


def test_a_finished_run_says_so(finished, run):
    status, output = run("train", *TINY, "--out", finished)
    assert status == 0 and "already at step 300" in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            ["model.filters=8", "model.latent_dim=4"],
            "model.filters (4 there, 8 here); model.latent_dim (8 there, 4 here)",
        ),
        (
            ["mesh.data=4", "mesh.microbatches=2", "train.batch_size=30"],
            "4 data shards x 2 microbatches. Use 24 or 32.",
        ),
        (["mesh.data=16", "train.batch_size=16"], "need 16 devices, not 8"),
        (
            ["mesh.data=4", "mesh.stages=4"],
            "things are: mesh.data=2 mesh.stages=4 mesh.microbatches=1; mesh.data=4 mesh.stages=2",
        ),
        (["mesh.stages=40"], "exceeds the 21 blocks"),
        (["mesh.stages=2", "mesh.cuts=[quantiser]"], "Did you mean quantizer?"),
        (["--data", "nowhere"], "nowhere does not exist"),
        (["--out", "gs://bucket/run"], "Mount the bucket"),
    ],
)
def test_a_refusal_is_one_message_and_changes_nothing(finished, run, arguments, message):
    before = (finished / "config.yaml").read_bytes()
    status, output = run("train", *TINY, "--out", finished, *arguments)
    assert status == 1 and message in output and "Traceback" not in output
    assert (finished / "config.yaml").read_bytes() == before


def test_somebody_elses_folder_is_not_overwritten(run, tmp_path):
    (tmp_path / "config.yaml").write_text("extends: tiny")
    assert "config.yaml is not from a training run" in run("train", tmp_path / "config.yaml", "--out", tmp_path)[1]


def test_collapse_is_reported_once_and_endless_nan_ends_the_run():
    warnings = []
    health = CodecHealth(resolve("tiny"), 0, warnings.append)
    for step, perplexity in enumerate([2, 30, 2, 2], 199):
        health.check(step, {"train/skipped": 0, "codebook/lowest_perplexity": perplexity})
    assert len(warnings) == 1 and "collapsed at step 201" in warnings[0]
    with pytest.raises(codec.CodecError, match="50 steps up to 50 all gave NaN"):
        for step in range(1, 60):
            health.check(step, {"train/skipped": step, "codebook/lowest_perplexity": 30})


@pytest.mark.parametrize(
    ("keys", "chance"),
    [([], 2), (["loss.adversarial_form=least_squares"], 0.5), (["loss.adversarial_reduction=sum"], 4)],
)
def test_discriminators_that_stay_at_chance_are_reported_once(keys, chance):
    def warnings_for(share_of_chance):
        warnings = []
        health = CodecHealth(resolve("tiny", ["discriminator.start_step=501", *keys]), 0, warnings.append)
        for step in range(1, 4000):
            loss = {"loss/discriminator": chance * share_of_chance(step)} if step > 500 else {}
            health.check(step, {"train/skipped": 0} | loss)
        return warnings

    (warning,) = warnings_for(lambda step: 1 + 0.05 * (-1) ** step)
    assert "still at chance after 2,000 steps" in warning and f"guessing gives {chance:g}" in warning
    assert not warnings_for(lambda step: 1 if step < 2000 else 0.9)
    assert not warnings_for(lambda step: 0.9 if step < 1000 else 1)


def test_a_gpu_that_jax_cannot_use_is_pointed_out(tmp_path, monkeypatch):
    monkeypatch.setattr("jax.default_backend", lambda: "cpu")
    monkeypatch.delenv("JAX_PLATFORMS")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert meshes.idle_gpu_advice() is None
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: a card'\n")
    (tmp_path / "nvidia-smi").chmod(stat.S_IRWXU)
    assert "make demo EXTRA=cuda12" in meshes.idle_gpu_advice()
