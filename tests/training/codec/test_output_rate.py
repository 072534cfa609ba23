"""Training a model whose decoder is another family's, at twice the encoder's rate."""

from pathlib import Path

import jax
import numpy as np
import pytest
import soundfile
import soxr

import codec
from codec.config import resolve
from codec.data import SAMPLE, sources
from codec.data.clips import ClipSampler
from codec.evaluation import metrics
from codec.files import read_rows
from codec.losses.reconstruction import MelLoss
from codec.module import CodecModule
from codec.training.codec import chain, state
from codec.training.codec.phases import Phase
from codec.training.codec.task import build_step
from codec.training.inputs import Inputs
from codec.training.layout import meshes
from codec.training.report.display import Display
from parallel.mesh import to_host
from tests.support.cases import assert_close
from tests.support.layouts import take
from tests.support.runs import RECIPE
from tests.support.teachers import write_teacher

DECODER = "model.decoder={family: spectral, sample_rate: 16000, stride: 40, width: 16}"


@pytest.fixture
def config_with(tmp_path):
    (tmp_path / "b.yaml").write_text(RECIPE)
    return lambda *overrides: resolve(tmp_path / "b.yaml", [DECODER, *overrides])


def sampler_of(config):
    return ClipSampler(sources.index(str(SAMPLE / "music")).recordings, config)


def test_the_input_is_what_the_encoders_rate_can_hold_of_each_channel_of_the_target(config_with):
    def tones(rate, *hz):
        return np.sin(2 * np.pi * np.arange(rate // 10)[None, :, None] / rate * np.array(hz), dtype=np.float32)

    clips = tones(16000, 500, 3000) + tones(16000, 5000, 7000)
    batch = chain.batch_of(config_with("model.channels=2"), clips)
    assert batch.target is clips and batch.input.shape == (1, 800, 2)
    np.testing.assert_allclose(batch.input[:, 40:-40], tones(8000, 500, 3000)[:, 40:-40], atol=2e-3)


def test_at_one_rate_a_batch_holds_its_clips_once():
    batch = chain.batch_of(resolve("tiny"), clips := np.zeros((2, 800, 1), np.float32))
    assert batch.input is batch.target is clips and [leaf.ndim for leaf in jax.tree.leaves(batch)] == [3, 1]


def test_it_trains_from_the_command_and_is_validated_at_the_decoders_rate(recipe, ok):
    ok("train", recipe, DECODER, "--data", SAMPLE / "music", "train.steps=20", "train.validate_every=20", "--out", "a")
    model, config = codec.load("a"), resolve("a/config.yaml")
    assert (model.sample_rate, model.output_rate) == (8000, 16000)
    (target,) = Inputs(config, Display(quiet=True)).validation_clips()
    decoded = model.decode(model.encode(soxr.resample(target.T, 16000, 8000).T))
    assert decoded.shape == target.shape == (1, 8000)
    first, last = (row["valid/mel_distance/8kbps"] for row in read_rows(Path("a/validation.jsonl")))
    assert first > last == pytest.approx(metrics.mel_distance(target, decoded, 16000), rel=1e-3)
    for name, audio in {"original": target, "8kbps": decoded}.items():
        saved, rate = soundfile.read(f"a/samples/0_{name}.wav")
        assert rate == 16000 and np.corrcoef(saved, audio[0])[0, 1] > 0.99


def test_the_losses_compare_the_decoded_input_with_the_target(config_with, tmp_path):
    # 803 samples are no whole number of frames. A loudness scale and a teacher both read the input.
    teacher = f"distillation.teacher={write_teacher(tmp_path / 'teacher')}"
    config = config_with("data.clip_seconds=0.1004", "model.loudness_scale=true", teacher)
    sampler = sampler_of(config)
    first, target = state.initial(config, sampler), sampler.batch(1, range(8))
    _, logged = take(build_step(config, meshes.mesh_for(config), Phase.RECONSTRUCTION), first, 1, target)
    variables = state.averaged_model(config, first).variables
    decoded = jax.jit(CodecModule(config.model).apply)(variables, chain.batch_of(config, target).input)
    assert decoded.shape == target.shape == (8, 1606, 1) and logged["loss/distillation"] > 0
    expected = np.abs(decoded - target).mean(), jax.jit(MelLoss(sample_rate=16000, windows=(64,)))(decoded, target)
    np.testing.assert_allclose([logged["loss/waveform"], logged["loss/mel"]], expected, rtol=1e-4)


@pytest.mark.slow
def test_two_layouts_take_the_same_five_steps(config_with):
    config = config_with("discriminator.start_step=1")
    sampler = sampler_of(config)
    first = jax.tree.map(lambda x: x.astype(float) if x.dtype.kind == "f" else x, state.initial(config, sampler))

    @jax.enable_x64(True)
    def change(*mesh):
        config = config_with("discriminator.start_step=1", "train.precision=float64", *mesh)
        step, current = build_step(config, meshes.mesh_for(config), Phase.ADVERSARIAL), first
        for number in (1, 1, 2, 3, 4, 5):  # The first call only measures for the balancer.
            current, logged = take(step, current, number, sampler.batch(number, range(8)))
        assert logged["train/skipped"] == 0 and logged["train/update_norm"] > 0
        return jax.tree.map(np.subtract, to_host(step.gather(current)), first), to_host(logged)

    assert_close(change("mesh.data=2", "mesh.stages=2", "mesh.microbatches=2"), change(), 1e-5)
