"""The step and the coder lower for GPUs and TPUs, and `--dry-run --tpu` compiles with the TPU's own compiler."""

import importlib.util
import subprocess
import sys
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import codec
from codec.bitstream import payloads, predictor
from codec.cli import runtime
from codec.config.language import resolve_language
from codec.errors import CodecWarning
from codec.families.encodec import tensors
from codec.formats import presets
from codec.nn.kernels import platforms
from codec.training.codec.phases import Phase
from codec.training.codec.task import build_step
from codec.training.language.step import Batch, chain
from codec.training.layout import meshes
from parallel import Context
from parallel.runtime import gpus
from tests.bitstream.test_entropy import random_params
from tests.support import torch_files
from tests.support.cases import LIKE_24KHZ, LIKE_48KHZ, SPEECH, on_platform, random_model, real_audio
from tests.support.layouts import config_for

PLATFORMS = ["cuda", "tpu"]


def lowered(traced, platform):
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert "callback" not in text and "lapack" not in text and "xf64>" not in text
    return text


def lowered_step(config, platform):
    with platforms.forcing(platform.replace("cuda", "gpu")):
        return lowered(build_step(config, meshes.mesh_for(config), Phase.ADVERSARIAL).traced, platform)


@pytest.mark.slow
def test_the_step_lowers_with_xlas_own_convolution_gradients():
    config = config_for("mesh.data=2", "mesh.stages=2", "mesh.microbatches=2", "train.precision=bfloat16")
    for platform in PLATFORMS:
        text = lowered_step(config, platform)
        assert "collective_permute" in text and "all_reduce" in text and "[f, 0, 1, b]x[i, 0, 1, o]" in text


def products(text):
    return [line for line in text.splitlines() if "stablehlo.dot_general" in line or "stablehlo.convolution" in line]


@pytest.mark.parametrize("exact", [pytest.param(False, marks=pytest.mark.slow), True])
def test_true_float32_reaches_every_product_of_the_step(exact):
    config = config_for(f"train.true_float32={exact}", "model.residual_layers=0", "discriminator.windows=[64]")
    lines = products(lowered_step(config, "cuda"))
    assert all("HIGHEST" in line for line in lines) == exact and len(lines) > 50


def test_the_module_and_the_language_models_encoder_make_codes_at_full_precision():
    model, audio = random_model(LIKE_24KHZ), real_audio(LIKE_24KHZ, 640).mT
    # The inner jit has its gradient traced after the module's call has ended.
    gradient = jax.grad(lambda variables: jax.jit(model.module.apply)(variables, audio).sum())
    config = resolve_language(LIKE_24KHZ, [], {"books": ""})
    with jax.default_matmul_precision("bfloat16"):
        learnt = jax.jit(lambda v: chain(config)[0].rule(None, Batch(audio, None), Context(None, v))[0]).trace(
            model.variables
        )
    for traced in (jax.jit(gradient).trace(model.variables), learnt):
        assert (lines := products(lowered(traced, "cuda"))) and all("HIGHEST" in line for line in lines)


@pytest.mark.parametrize("config", [LIKE_24KHZ, LIKE_48KHZ], ids=["24", "48"])
def test_the_coder_lowers_at_full_precision(config):
    model = on_platform("gpu", random_model(config))
    (encoder,), (decoder,) = model.engine.encoder(8).runners, model.engine.decoder.runners
    lengths, spans, codes = np.array([48], np.int32), np.array([[0, 1]], np.int32), np.zeros((1, 48, 8), np.int32)
    calls = [
        (encoder.program, real_audio(config, 48 * 320).mT, lengths, encoder.initial_state(1), spans),
        (decoder.program, codes, lengths, decoder.initial_state(1), spans),
    ]
    if config.causal:
        calls += [
            (model.encoder_stream().step, None, real_audio(config, 2560)),
            (model.decoder_stream().step, None, codes.mT),
        ]
    for function, *arguments in calls:
        for platform in PLATFORMS:
            lines = products(lowered(jax.jit(lambda *given, f=function: f(*given)).trace(*arguments), platform))
            assert lines and all("HIGHEST" in line for line in lines)


@pytest.mark.parametrize("platform", ["cpu", *PLATFORMS])
def test_the_language_model_lowers_without_a_float(platform):
    weights, codes = predictor.to_integers(random_params(random_model(LIKE_24KHZ))), np.zeros((3, 8), np.int32)
    for traced in (
        predictor.summarise.trace(weights, codes),
        predictor.guess.trace(weights, np.zeros(16, np.int32), codes[0]),
    ):
        text = lowered(traced, platform)
        assert "dot_general" in text and "f32" not in text and "f16" not in text


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("libtpu"), reason="needs the tpu extra")
def test_a_tpus_data_shards_form_a_ring():
    script = (
        "import parallel, parallel.runtime.topology as topology\n"
        "print([device.id for device in parallel.make_mesh(devices=topology.tpu_devices('v5e:2x4')).devices.flat])"
    )
    output = subprocess.check_output(["unshare", "--map-root-user", "--net", sys.executable, "-c", script], text=True)
    assert output.strip() == "[0, 1, 2, 3, 7, 6, 5, 4]"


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


@pytest.mark.slow
def test_the_accelerator_suite_fails_on_a_cpu(request):
    command = ["make", "test-accelerator", "READY=1", f"PYTHON={sys.executable}"]
    done = subprocess.run(command, cwd=request.config.rootpath, capture_output=True, text=True)
    assert done.returncode != 0 and "JAX has no GPU or TPU here" in done.stdout + done.stderr


def test_the_allocator_is_tuned_only_for_a_cpu(monkeypatch):
    calls = []
    monkeypatch.setattr(runtime.platform, "libc_ver", lambda: ("glibc", ""))
    monkeypatch.setattr(runtime.ctypes, "CDLL", lambda _: SimpleNamespace(mallopt=lambda *given: calls.append(given)))
    for platform, tuned in (("cuda", False), ("tpu", False), ("cpu", True)):
        monkeypatch.setattr(gpus, "_first_platform", lambda platform=platform: platform)
        runtime.keep_freed_memory()
        assert bool(calls) == tuned


def test_training_needs_no_constriction_and_a_missing_library_is_named(recipe, ok, refused, monkeypatch):
    missing = ["constriction", "array_record", "array_record.python.array_record_module"]
    script = f"import sys; sys.modules.update(dict.fromkeys({missing})); import codec.training.loop, codec.compression"
    subprocess.run([sys.executable, "-c", script], check=True)
    monkeypatch.setitem(sys.modules, "constriction", None)
    monkeypatch.setitem(sys.modules, missing[-1], None)
    ok("train", recipe)
    assert "no wheel for Windows" in refused("prepare", SPEECH, "prepared")
    with pytest.raises(codec.CodecError, match="no wheel for Arm Linux"):
        payloads.EntropyCoded(None, LIKE_24KHZ, 8, None)


def test_a_bare_32khz_state_dict_gets_a_word_on_padding(tmp_path, monkeypatch):
    model = random_model(LIKE_24KHZ)
    monkeypatch.setattr(presets, "resolve_model", lambda _: LIKE_24KHZ)
    path = torch_files.save(tmp_path / "w.th", tensors.to_torch(LIKE_24KHZ, model.variables))
    with pytest.warns(CodecWarning, match="pads by reflection"):
        codec.load(path, "encodec_32khz")
