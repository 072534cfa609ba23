"""The step and the coder lower for GPUs and TPUs, and `--dry-run --tpu` compiles with the TPU's own compiler."""

import importlib.util
import subprocess
import sys

import jax
import numpy as np
import pytest

from codec.coding import predictor
from codec.training import layout
from codec.training.chain import Phase
from codec.training.step import Step
from tests.cases import LIKE_24KHZ, LIKE_48KHZ, random_model, real_audio
from tests.layouts import config_for
from tests.test_entropy import random_params

PLATFORMS = ["cuda", "tpu"]


def lowered(traced, platform):
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert "callback" not in text and "lapack" not in text and "xf64>" not in text
    return text


def test_the_step_lowers_with_xlas_own_convolution_gradients():
    config = config_for("mesh.data=2", "mesh.stages=2", "mesh.microbatches=2", "train.precision=bfloat16")
    traced = Step(config, layout.mesh_for(config), Phase.ADVERSARIAL).traced
    for platform in PLATFORMS:
        text = lowered(traced, platform)
        assert "collective_permute" in text and "all_reduce" in text and "[f, 0, 1, b]x[i, 0, 1, o]" in text


@pytest.mark.parametrize("config", [LIKE_24KHZ, LIKE_48KHZ], ids=["24", "48"])
def test_the_coder_lowers_at_full_precision(config):
    model = random_model(config)
    encoder, decoder, lengths = model._engine.encoder(8), model._engine.decoder, np.array([48], np.int32)
    state = {"carry": {}, "window": {"span": np.array([0, 1], np.int32)}}
    latents, codes = np.zeros((1, 48, 8), np.float32), np.zeros((1, 48, 8), np.int32)
    calls = [
        (encoder._first._function, real_audio(config, 48 * 320).mT, lengths),
        (encoder._second._function, latents, lengths, state),
        (decoder._first._function, codes, lengths, state),
        (decoder._second._function, latents, lengths),
    ]
    if config.causal:
        calls += [
            (model.encoder_stream().step, None, real_audio(config, 2560)),
            (model.decoder_stream().step, None, codes.mT),
        ]
    for function, *arguments in calls:
        for platform in PLATFORMS:
            lines = lowered(jax.jit(lambda *given, f=function: f(*given)).trace(*arguments), platform).splitlines()
            products = [line for line in lines if "stablehlo.dot_general" in line or "stablehlo.convolution" in line]
            assert products and all("HIGHEST" in line for line in products)


@pytest.mark.parametrize("platform", ["cpu", *PLATFORMS])
def test_the_language_model_lowers_without_a_float(platform):
    weights, codes = predictor.to_integers(random_params(random_model(LIKE_24KHZ))), np.zeros((3, 8), np.int32)
    for traced in (
        predictor.summarise.trace(weights, codes),
        predictor.guess.trace(weights, np.zeros(16, np.int32), codes[0]),
    ):
        text = lowered(traced, platform)
        assert "dot_general" in text and "f32" not in text and "f16" not in text


def test_mistakes_with_tpu_are_named(run, monkeypatch):
    assert "goes with --dry-run" in run("train", "tiny", "--tpu", "v5e:2x2")[1]
    assert "such as v5e:2x4" in run("train", "tiny", "--dry-run", "--tpu", "v5litepod-8")[1]
    monkeypatch.setitem(sys.modules, "libtpu", None)
    assert 'pip install "jax[tpu]"' in run("train", "tiny", "--dry-run", "--tpu", "v5e:2x2")[1]


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("libtpu"), reason="needs the tpu extra")
def test_a_dry_run_compiles_for_a_named_tpu(tmp_path):
    command = [sys.executable, "-m", "codec", "train", "tiny", "--dry-run", "--tpu", "v5e:2x2", "mesh.stages=2"]
    # The TPU library has no business on a network here.
    output = subprocess.check_output(["unshare", "--map-root-user", "--net", *command], cwd=tmp_path, text=True)
    assert "2 data shards x 2 stages x 1 microbatch on 4 of 4 TPU v5" in output and "Memory a device" in output
