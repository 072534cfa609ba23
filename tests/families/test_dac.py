"""DAC without PyTorch: its kernels, its lengths, its files and fine-tuning. tests/reference/test_dac.py has parity."""

import json
import tarfile

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import soundfile

import codec
from codec.config import resolve, resolve_model
from codec.errors import CodecWarning
from codec.families.dac import descript, tensors
from codec.files import read_rows
from codec.formats.weights import write_safetensors
from codec.module import variable_shapes
from codec.nn.kernels import fourier
from codec.nn.kernels.sine import sine_squared
from codec.quantizers.factorized import initial_usage
from codec.training.codec import finetune
from tests.support import torch_files
from tests.support.cases import ARCHITECTURES, SPEECH, assert_identical, random_model, real_audio, relative_error
from tests.support.dac_models import SMALL, random_dac
from tests.support.paths import STORED


@pytest.fixture
def model():
    return random_dac(SMALL)


@pytest.fixture
def stored(model):
    return tensors.to_torch(SMALL, model.variables["params"], "descript")


def test_the_squared_sine_and_its_slope_are_exact_but_for_rounding():
    x = np.float32(np.concatenate([np.linspace(-500, 500, 100_001), np.geomspace(1e-9, 1, 100)]))
    value, slope = jax.jvp(sine_squared, (jnp.asarray(x),), (jnp.ones_like(x),))
    np.testing.assert_allclose(value, np.sin(x.astype(float)) ** 2, atol=6e-7)
    np.testing.assert_allclose(slope, np.sin(2 * x.astype(float)), atol=3e-7)
    np.testing.assert_allclose(value[-100:], np.sin(x[-100:].astype(float)) ** 2, rtol=1e-6)
    assert (sine_squared(jnp.float32([1e6, -1e12, 1e30])) < 1.001).all()


@pytest.mark.parametrize(("taps", "dilation", "steps"), [(7, 1, 1), (7, 9, 181), (5, 3, 36), (8, 2, 40)])
def test_a_convolution_by_tiles_is_the_plain_sum(taps, dilation, steps):
    draw, left = np.random.default_rng(0), (taps - 1) * dilation // 2
    x, kernel = draw.standard_normal((2, steps, 3), np.float32), draw.standard_normal((taps, 3, 4), np.float32)
    padded = np.pad(x.astype(float), ((0, 0), (left, taps * dilation), (0, 0)))
    expected = sum(padded[:, tap * dilation :][:, :steps] @ kernel[tap] for tap in range(taps))
    actual = jax.jit(fourier.convolve, static_argnums=(2, 3, 4))(x, fourier.spectrum(kernel), taps, dilation, left)
    assert relative_error(actual, expected) < 1e-6


@pytest.mark.slow
def test_any_length_comes_back_and_unequal_clips_get_their_own_results(model):
    clips = [real_audio(SMALL, length)[0] for length in (1, 9, 10, 11, 1003, 5000)]
    together = model.encode(clips)
    for clip, encoded, heard in zip(clips, together, model.decode(together), strict=True):
        assert encoded.codes.shape == (SMALL.codebooks, -(-clip.shape[1] // 10)) and heard.shape == clip.shape
        np.testing.assert_array_equal(encoded.codes, model.encode(clip).codes)
        np.testing.assert_allclose(heard, model.decode(encoded), atol=1e-5)
    assert len(np.unique(together[-1].codes[0])) > 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "parameters", "kbps"),
    [("dac_16khz", 74_175_906, 6), ("dac_24khz", 74_708_706, 24), ("dac_44khz", 76_651_890, 7.75)],
)
def test_the_presets_have_the_released_sizes(name, parameters, kbps):
    config = resolve_model(name)
    assert sum(leaf.size for leaf in jax.tree.leaves(variable_shapes(config)["params"])) == parameters
    assert config.codebooks_at(kbps) == config.codebooks_at(None) == config.codebooks == len(config.bandwidths)


def test_the_metrics_tell_a_collapsed_codebook_from_a_live_one():
    quantizer, state = SMALL.build_quantizer(), {"ema": {"usage": jnp.asarray(initial_usage(3, 16))}}
    even, collapsed = jnp.full((3, 16), 1 / 16), jnp.eye(3, 16)
    for statistics, perplexity in ((even, 16), (collapsed, 1)):
        metrics = jax.jit(quantizer.metrics, static_argnums=2)(state, statistics, 3)
        assert metrics["perplexity"] == pytest.approx(perplexity, rel=1e-4)


def test_exports_come_back_and_read_the_originals_files(model, tmp_path, ok):
    source, data = model.save(tmp_path / "model"), model.compress(real_audio(SMALL, 300)[0])
    assert "(dac)" in ok("convert", source, tmp_path / "weights.pth")
    for path in (tmp_path / "weights.pth", tmp_path):
        assert_identical(codec.load(path).variables["params"], model.variables["params"])
    ok("convert", source, tmp_path / "folded", "--to", "transformers")
    folded = codec.load(tmp_path / "folded" / "model.safetensors")
    assert folded.config == SMALL and folded.fingerprint.codebooks == model.fingerprint.codebooks
    with pytest.warns(CodecWarning):  # The weights have other bits.
        assert relative_error(folded.decompress(data), model.decompress(data)) < 1e-5


def test_an_old_file_and_a_bare_state_dict_load(model, stored, tmp_path):
    old = {"state_dict": stored, "metadata": {"kwargs": {"sample_rate": 8000, "n_codebooks": 3}}}
    assert codec.load(torch_files.save(tmp_path / "old.pth", old)).fingerprint == model.fingerprint
    bare = torch_files.save(tmp_path / "bare.pth", {f"module.model.{name}": value for name, value in stored.items()})
    (preset := tmp_path / "preset.yaml").write_text(json.dumps({"model": SMALL.model_dump(mode="json")}))
    assert codec.load(bare, str(preset)).fingerprint == model.fingerprint
    with pytest.raises(codec.CodecError, match="holds a DAC, and tiny describes a model of the family encodec"):
        codec.load(bare, "tiny")


@pytest.mark.parametrize("kind", ["dac", "dac_on_the_hub"])
def test_the_codec_inside_parler_loads(model, stored, tmp_path, kind):
    inner = {"model_type": kind, "num_codebooks": 3, "sampling_rate": 8000, "model_bitrate": 8}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "parler_tts", "audio_encoder": inner}))
    named = {f"audio_encoder.model.{name}": value for name, value in stored.items()}
    write_safetensors(tmp_path / "model.safetensors", named | {"decoder.model.embed.weight": np.ones(3)})
    assert codec.load(tmp_path).fingerprint == model.fingerprint


def test_a_host_that_only_names_its_codec_says_which(tmp_path, refused):
    (tmp_path / "config.json").write_text('{"model_type": "dia"}')
    (tmp_path / "audio_tokenizer_config.json").write_text('{"audio_tokenizer_name_or_path": "descript/dac_44khz"}')
    assert "Load descript/dac_44khz instead" in refused("info", tmp_path)


@pytest.mark.parametrize(
    ("dropped", "message"),
    [
        ("decoder.model.3.alpha", "lacks the tensor decoder.model.3.alpha"),
        ("encoder.block.1.block.4.", "lacks the weight of encoder.block.1.block.4"),
        ("quantizer.quantizers.2.", "lacks the tensor quantizer.quantizers.2.codebook.weight"),
    ],
)
def test_a_missing_tensor_is_named(stored, tmp_path, refused, dropped, message):
    kept = {name: value for name, value in stored.items() if not name.startswith(dropped)}
    content = {"state_dict": kept, "metadata": {"kwargs": {"sample_rate": 8000, "n_codebooks": 3}}}
    assert message in refused("info", torch_files.save(tmp_path / "weights.pth", content))


def test_descripts_compressed_audio_is_named(model, tmp_path, refused):
    with (path := tmp_path / "clip.dac").open("wb") as file:
        np.save(file, {"codes": np.zeros((1, 9, 4), np.uint16), "metadata": {}})
    assert "another tool's compressed audio, not a model" in refused("info", path)
    assert "but a NumPy array" in refused("decompress", path, tmp_path / "a.wav", "-m", model.save(tmp_path / "m"))


def test_what_the_tools_cannot_express_is_refused(tmp_path, refused):
    stereo = random_model(SMALL.model_copy(update={"channels": 2})).save(tmp_path / "stereo")
    for target in ("dac", "transformers"):
        assert "in stereo" in refused("convert", stereo, tmp_path / "out", "--to", target)
    other = random_model(ARCHITECTURES["causal"]).save(tmp_path / "other")
    assert "of the family encodec" in refused("convert", other, tmp_path / "out.pth")
    assert "writes .pth" in refused("convert", "model", tmp_path / "out.safetensors", "--to", "dac")
    assert "writes .pth" in refused("convert", "model", tmp_path / "out.dac", "--to", "dac")
    assert set(tmp_path.iterdir()) == {stereo, other}


def test_a_stored_model_and_its_file_give_the_stored_audio(tmp_path):
    with tarfile.open(STORED / "dac-1.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    expected, data = soundfile.read(tmp_path / "decoded.wav")[0], (tmp_path / "clip.ecdc").read_bytes()
    assert expected.std() > 0.005
    for source in ("model", "weights.pth"):
        np.testing.assert_allclose(codec.load(tmp_path / source).decompress(data)[0], expected, atol=1e-4)


@pytest.mark.slow
def test_fine_tuning_with_a_frozen_encoder_keeps_the_tokens(model, tmp_path, ok):
    descript.write(model, source := tmp_path / "weights.pth")
    config, _ = finetune.configure(str(source), None, None, [], {})
    assert config.model == SMALL and config.loss == resolve("finetune_dac").loss

    options = ["mesh.data=1", "train.steps=3", "train.log_every=1", "train.validate_every=0", "train.freeze=encoder"]
    options += ["discriminator.start_step=null", "optimizer.weight_decay=0.1"]
    ok("train", "dac_tiny", "--init", source, "--out", tmp_path / "run", *options)
    tuned, audio = codec.load(tmp_path / "run"), codec.read_audio(SPEECH, 8000, 1)
    assert tuned.fingerprint.codebooks == model.fingerprint.codebooks
    assert tuned.fingerprint.weights != model.fingerprint.weights
    for part in ("encoder", "quantizer"):
        assert_identical(tuned.variables["params"][part], model.variables["params"][part])
    np.testing.assert_array_equal(tuned.encode(audio).codes, model.encode(audio).codes)
    assert 1 < read_rows(tmp_path / "run" / "metrics.jsonl")[-1]["codebook/perplexity"] < 15.9
