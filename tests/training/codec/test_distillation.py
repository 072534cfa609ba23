"""The first codebook learns from a frozen teacher. tests/reference compares the teacher with transformers."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest
import soxr

import codec
from codec.config import resolve
from codec.files import read_rows
from codec.nn.resampling import resample
from codec.training.codec import distillation, state
from codec.training.codec.phases import Phase
from codec.training.codec.task import build_step
from codec.training.layout import meshes
from codec.wav2vec2.architecture import Architecture
from parallel.mesh import to_host
from tests.support.cases import assert_close, relative_error
from tests.support.layouts import sampler, take
from tests.support.teachers import write_teacher

SMALL = ["model.strides=[20]", "model.lstm_layers=0", "model.residual_layers=0", "discriminator.start_step=null"]


def echo(hidden_state):
    return SimpleNamespace(architecture=Architecture(model_type="wav2vec2"), hidden_state=hidden_state)


@pytest.mark.parametrize("rate", [8000, 16000, 22050, 24000, 44100])
def test_the_teacher_hears_the_clip_at_its_own_rate(rate):
    config, heard = resolve("tiny", [f"model.sample_rate={rate}", "model.bandwidths=[]"]), []
    time = np.arange(rate // 2) / rate
    audio = (np.sin(2000 * time) * np.hanning(len(time))).astype(np.float32)
    distillation.targets(config, echo(lambda x: heard.append(x) or np.ones((1, 25, 1))), audio[None, :, None])
    assert relative_error(heard[0][0, 40:-40], soxr.resample(audio, rate, 16000)) < 1e-3


@pytest.mark.parametrize("rate", [24000, 44100, 47999])
def test_the_teacher_hears_all_of_its_band_and_nothing_above(rate):
    tones = np.sin(2 * np.pi * np.array([[100], [6800], [8400], [11000]]) * np.arange(rate) / rate)
    heard = np.asarray(resample(tones.astype(np.float32), rate, 16000))
    assert heard.shape == (4, 16000)
    np.testing.assert_allclose(heard[:, 800:-800].std(1) * 2**0.5, [1, 1, 0, 0], atol=1e-3)


def test_a_frames_target_is_the_mean_of_eight_teacher_frames_around_its_four():
    config = resolve("tiny", ["model.sample_rate=24000", "model.strides=[40,48]", "model.bandwidths=[]"])
    teacher = echo(lambda x: np.eye((x.shape[1] - 400) // 320 + 1)[None])
    weights = np.asarray(distillation.targets(config, teacher, np.zeros((1, 5 * 1920, 1), np.float32))[0])
    np.testing.assert_allclose(weights[2], [0] * 6 + [1 / 8] * 8 + [0] * 6, atol=1e-6)
    np.testing.assert_allclose(weights[0], [1 / 6] * 6 + [0] * 14, atol=1e-6)


@pytest.mark.parametrize(
    ("changes", "layer", "message"),
    [
        ({"model_type": "whisper"}, 1, "type 'whisper'"),
        ({"hidden_act": "relu"}, 1, "hidden_act='relu'"),
        ({"without": ["wav2vec2.encoder.layer_norm.bias"]}, 1, "lacks the tensor encoder.layer_norm.bias"),
        ({}, 3, "only 2 layers"),
    ],
)
def test_a_teacher_that_cannot_serve_is_refused(tmp_path, changes, layer, message):
    folder = write_teacher(tmp_path / "teacher", **changes)
    with pytest.raises(codec.CodecError, match=message):
        distillation.teacher(resolve("tiny", [f"distillation.teacher={folder}", f"distillation.layer={layer}"]))


@pytest.mark.slow
def test_every_layout_takes_the_same_steps_and_the_teacher_reaches_the_encoder(tmp_path):
    keys = [*SMALL, f"distillation.teacher={write_teacher(tmp_path / 'teacher')}", "train.precision=float64"]

    @jax.enable_x64(True)
    def three_steps(*more):
        config = resolve("tiny", [*keys, *more])
        step = build_step(config, meshes.mesh_for(config), Phase.RECONSTRUCTION)
        current = jax.tree.map(lambda x: x.astype(float) if x.dtype.kind == "f" else x, first)
        for number in (1, 1, 2, 3):
            current, _ = take(step, current, number)
        return to_host(step.gather(current)).generator

    first = state.initial(resolve("tiny", keys[:-1]), sampler())
    alone = three_steps("mesh.data=1")
    divided = three_steps("mesh.data=2", "mesh.stages=2", "mesh.microbatches=2", "mesh.cuts=[distillation/head]")
    assert_close(divided, alone, 1e-5)
    untaught = three_steps("mesh.data=1", "distillation.weight=0")
    assert relative_error(untaught["encoder"]["input"]["kernel"], alone["encoder"]["input"]["kernel"]) > 1e-4
    warming_up = three_steps("mesh.data=1", "distillation.warmup_steps=3")
    assert_close(warming_up["encoder"], untaught["encoder"], 1e-9)
    assert (
        relative_error(warming_up["distillation"]["head"]["kernel"], first.generator["distillation"]["head"]["kernel"])
        > 0.1
    )


@pytest.mark.slow
def test_a_run_learns_from_its_teacher_resumes_elsewhere_and_leaves_the_head_out_of_its_model(
    tmp_path, monkeypatch, ok
):
    write_teacher(tmp_path / "teacher")
    monkeypatch.chdir(tmp_path)
    ok("train", "tiny", *SMALL, "mesh.data=1", "distillation.teacher=teacher", "train.steps=50", "--out", "run")
    monkeypatch.chdir(tmp_path / "run")
    ok("train", ".", "train.steps=100")
    losses = [row["loss/distillation"] for row in read_rows(tmp_path / "run" / "metrics.jsonl") if "loss/mel" in row]
    assert losses[-1] < 0.8 * losses[0]
    for step in (None, 50):
        assert codec.load(".", step=step).variables["params"].keys() == {"encoder", "decoder"}
