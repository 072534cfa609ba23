"""The optimisers, the rate schedule and the weight average, in a stereo model with group norm and a loudness scale."""

import jax
import numpy as np
import pytest

from codec.config import resolve
from codec.data import SAMPLE, sources
from codec.data.clips import ClipSampler
from codec.module import CodecModule
from codec.training import optimizers
from codec.training.codec import state
from codec.training.codec.phases import Phase
from codec.training.codec.task import build_step
from codec.training.layout import meshes
from parallel.mesh import to_host
from tests.support.cases import assert_close
from tests.support.layouts import take

STEPS, WARMUP, PEAK, FINAL, DECAY = 40, 4, 0.01, 0.1, 0.5
MODEL = {"channels": 2, "causal": False, "norm": "group", "loudness_scale": True, "lstm_layers": 0}
OPTIMIZER = {"name": "muon", "learning_rate": PEAK, "warmup_steps": WARMUP, "final_share": FINAL}
CONFIG = resolve(
    "tiny",
    [f"train.steps={STEPS}", f"optimizer.average_decay={DECAY}", "mesh.data=1", "loss.mel_windows=[64]"],
    {"model": MODEL | {"residual_layers": 0}, "optimizer": OPTIMIZER, "quantizer": {"bandwidth_dropout": False}},
)


@pytest.fixture(scope="module")
def trained():
    """One batch, and the states and metrics of a whole run on it."""
    sampler = ClipSampler(sources.index(str(SAMPLE / "music")).recordings, CONFIG)
    step, audio = build_step(CONFIG, meshes.mesh_for(CONFIG), Phase.RECONSTRUCTION), sampler.batch(1, range(8))
    audio[..., 1] = audio[::-1, :, 0]  # The bundled audio is mono.
    states, history = [to_host(take(step, state.initial(CONFIG, sampler), 1, audio)[0])], []
    for number in range(1, STEPS + 1):
        new, metrics = to_host(take(step, states[-1], number, audio))
        states.append(new)
        history.append(metrics)
    return audio, states, history


def test_it_learns_and_its_loss_is_that_of_the_model_that_users_get(trained):
    audio, states, history = trained
    assert np.abs(audio[..., 0] - audio[..., 1]).max() > 0.01 and history[-1]["train/skipped"] == 0
    assert history[-1]["loss/mel"] < 0.7 * history[0]["loss/mel"]
    variables = {"params": states[-2].generator, "codebook": {"quantizer": states[-2].quantizer["codebook"]}}
    decoded = jax.jit(CodecModule(CONFIG.model).apply, static_argnums=2)(variables, audio, 8.0)
    assert history[-1]["loss/waveform"] == pytest.approx(np.abs(decoded - audio).mean(), rel=1e-3)
    assert np.abs(states[-1].generator["decoder"]["input"]["norm_scale"] - 1).min() > 0


def test_the_rate_warms_up_and_then_follows_a_cosine(trained):
    steps = np.arange(1, STEPS + 1)
    cosine = FINAL + (1 - FINAL) * (1 + np.cos(np.pi * (steps - 1) / STEPS)) / 2
    rates = [row["train/learning_rate"] for row in trained[2]]
    np.testing.assert_allclose(rates, PEAK * np.minimum(steps / WARMUP, 1) * cosine, rtol=1e-5)
    assert optimizers.schedule(CONFIG, 21, first_step=21) == pytest.approx(cosine[20] / WARMUP, rel=1e-5)


def test_muon_moves_a_kernel_evenly_in_all_directions_and_leaves_vectors_to_adam(trained):
    _, (before, after, *_), history = trained
    change = jax.tree.map(lambda a, b: (a - b) / history[0]["train/learning_rate"], after.generator, before.generator)
    convolution, transposed = change["encoder"]["down_1"]["kernel"], change["decoder"]["up_1"]["kernel"]
    for matrix in (convolution.reshape(-1, convolution.shape[-1]), transposed.reshape(len(transposed), -1)):
        singular = np.linalg.svd(matrix, compute_uv=False) / (0.2 * np.sqrt(max(matrix.shape)))
        assert singular.max() < 1.25 and np.median(singular) > 0.65
    np.testing.assert_allclose(np.abs(change["decoder"]["input"]["norm_scale"]).std(), 0, atol=0.02)


def test_the_average_is_the_decayed_mean_of_the_weights_after_each_step(trained):
    states = trained[1][1:7]
    shares = DECAY ** np.arange(len(states))[::-1]
    expected = jax.tree.map(lambda *values: np.average(values, 0, shares), *(item.generator for item in states))
    assert_close(state.averaged_model(CONFIG, states[-1]).variables["params"], expected, 1e-5)
    with pytest.raises(AssertionError):
        assert_close(states[-1].generator, expected, 1e-3)
