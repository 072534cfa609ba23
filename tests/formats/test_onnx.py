"""onnxruntime gives the model's codes and audio from `codec convert --to onnx`."""

import os
import re
import shutil
import sys
from functools import cache

import jax.numpy as jnp
import numpy as np
import onnx
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument
from onnxruntime.transformers.float16 import convert_float_to_float16

import codec
from codec import extend
from codec.config import ModelConfig
from codec.config.registry import FAMILIES, QUANTIZERS, is_built_in
from codec.formats.onnx import write
from tests.support.cases import contents, disk_full_at, random_model, real_audio, relative_error
from tests.support.extensions import Shallow
from tests.support.onnx_exports import CONFIGS, STREAMING, Export, assert_same_codes, model_named
from tests.support.paths import ROOT

_QUICK = ("spectral", "causal", "wideband")


def cases(names):
    return [name if name in _QUICK else pytest.param(name, marks=pytest.mark.slow) for name in names]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    @cache
    def export(name):
        write(model_named(name), folder := tmp_path_factory.mktemp("onnx") / name)
        return Export(folder)

    return export


def audio_for(config, samples, batch=1):
    return 4 * real_audio(config, samples + 400, batch)[..., 400:]


def lengths_for(config):
    hop, lengths = config.hop, []
    if config.segment_length:
        size, stride = config.segment_length, config.segment_stride
        lengths = [stride, stride + 1, size - 1, size, size + 1, 2 * stride + hop]
    # The last is longer than one block of attention, and much longer than its window.
    return [1, 2, hop - 1, hop, hop + 1, 3 * hop + hop // 2, 7 * hop, *lengths, 150 * hop - 7]


def test_the_cases_cover_every_built_in_family_and_quantizer():
    def built_in(registry):
        return {name for name in registry.names() if is_built_in(registry.find(name))}

    assert {config.family for config in CONFIGS.values()} == built_in(FAMILIES)
    assert {config.quantizer.kind for config in CONFIGS.values()} == built_in(QUANTIZERS)


@pytest.mark.parametrize("name", cases(CONFIGS))
def test_any_length_gives_the_models_codes_and_audio(exported, name):
    model, export = model_named(name), exported(name)
    for length in lengths_for(model.config):
        audio = audio_for(model.config, length, batch=1 + length % 2)
        outputs = export.run("encoder", audio=audio)
        assert_same_codes(model, audio, outputs["codes"])
        if model.config.loudness_scale:
            np.testing.assert_allclose(outputs["scales"], model.encode(audio).scales, rtol=1e-6)
        expected = model.decode(codec.Encoded(outputs["codes"], length, outputs.get("scales")))
        decoded = export.run("decoder", **outputs)["audio"]
        assert relative_error(decoded[..., : model.config.output_samples(length)], expected) < 1e-4
    assert len(np.unique(outputs["codes"])) > 3, "the codebooks are not being exercised"
    for path in export.folder.glob("*.onnx"):
        onnx.checker.check_model(path, full_check=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["spectral", "spectral_stereo_fsq", "dac", "mimi"])
def test_the_decoder_takes_any_leading_number_of_codebooks(exported, name):
    model = model_named(name)
    codes = np.random.default_rng(0).integers(model.config.codebook_size, size=(2, model.config.codebooks, 9))
    for count in (1, 2):
        decoded = exported(name).run("decoder", codes=codes[:, :count])["audio"]
        assert relative_error(decoded, model.decode(codes[:, :count])) < 1e-4


@pytest.mark.parametrize("name", cases(STREAMING))
@pytest.mark.parametrize("rest", [0, 1, 7])
def test_a_stream_gives_the_offline_result(exported, name, rest):
    model, export = model_named(name), exported(name)
    hop, streams = model.config.hop, export.description["streams"]
    audio, cuts = audio_for(model.config, 40 * hop + rest, batch=2), np.array([0, 1, 2, 5, 22, 23])
    ended = np.pad(audio, ((0, 0), (0, 0), (0, streams["encoder"]["final_zeros"])))
    ends = [*(streams["encoder"]["first_samples"] + cuts * hop), *([ended.shape[-1] - rest] if rest else [])]
    codes = export.stream("encoder", np.split(ended, ends, axis=-1))
    assert_same_codes(model, audio, codes)
    decoded = export.stream("decoder", np.split(codes, streams["decoder"]["first_frames"] + cuts, axis=-1))
    assert relative_error(decoded, model.decode(codes)) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(CONFIGS.keys() - set(STREAMING)))
def test_a_model_that_cannot_stream_has_no_streaming_pair(exported, name):
    assert exported(name).description["streams"] is None
    assert set(os.listdir(exported(name).folder)) - {"README.md"} == {"codec.json", "decoder.onnx", "encoder.onnx"}


@pytest.mark.slow
def test_attention_is_as_exact_late_in_a_stream(exported):
    """Once the window has passed, only distances between steps count."""
    export, codes = exported("mimi"), np.random.default_rng(0).integers(32, size=(1, 4, 40))
    state = {
        entry["input"]: np.zeros([1, *entry["shape"][1:]], entry["type"])
        for entry in export.description["streams"]["decoder"]["state"]
    }
    early, late = (export.run("decoder_stream", codes=codes, **state | {"position": np.array([n])}) for n in (0, 10**9))
    assert relative_error(late["audio"][..., -1000:], early["audio"][..., -1000:]) < 1e-4


def test_attention_survives_the_conversion_to_float16(exported, tmp_path):
    export, codes = exported("mimi"), np.random.default_rng(0).integers(32, size=(1, 4, 40))
    halved = convert_float_to_float16(onnx.load(export.folder / "decoder.onnx"), keep_io_types=True)
    onnx.save(halved, tmp_path / "decoder.onnx")
    shutil.copy(export.folder / "codec.json", tmp_path)
    audio, expected = (own.run("decoder", codes=codes)["audio"] for own in (Export(tmp_path), export))
    assert 0 < relative_error(audio, expected) < 10 ** (-50 / 20)


@pytest.mark.slow
def test_channels_that_cancel_and_silence_get_the_models_scales(exported):
    model = model_named("like_48khz")
    audio = audio_for(model.config, 5000)[:, :1] * np.float32([[[1], [-1]], [[0], [0]]])
    scales = exported("like_48khz").run("encoder", audio=audio)["scales"]
    np.testing.assert_allclose(scales, model.encode(audio).scales, rtol=1e-6)


def test_input_that_would_be_misread_fails_with_the_rule_that_it_breaks(exported):
    export, codes, audio = exported("causal"), np.zeros((1, 4, 9), np.int64), np.zeros((1, 1, 95), np.float32)
    segments = {"codes": codes, "length": np.array([1000])}
    for rule, call in [
        ("between 0 and 15", lambda: export.run("decoder", codes=codes + 16)),
        ("between 0 and 15", lambda: export.run("decoder", codes=codes - 1)),
        ("1 to 4 codebooks", lambda: export.run("decoder", codes=np.zeros((1, 5, 9), np.int64))),
        ("at least one frame", lambda: export.run("decoder", codes=codes[..., :0])),
        ("at least one sample", lambda: export.run("encoder", audio=audio[..., :0])),
        ("at least 70 samples", lambda: export.stream("encoder", [audio[..., :60]])),
        ("at least 7 frames", lambda: export.stream("decoder", [codes[..., :6]])),
        ("only the last chunk", lambda: export.stream("encoder", [audio, audio])),
        ("length must be", lambda: exported("overlapping").run("decoder", **segments)),
    ]:
        with pytest.raises((Fail, InvalidArgument), match=rule):
            call()


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return model_named("spectral").save(tmp_path / "model")


def test_the_command_writes_a_described_folder_and_never_replaces_one(saved, ok, refused, tmp_path):
    ok("convert", saved, "out", "--to", "onnx")
    model, description = model_named("spectral"), Export(tmp_path / "out").description
    assert {f"{side}{kind}.onnx" for side in ("encoder", "decoder") for kind in ("", "_stream")} < {*os.listdir("out")}
    assert (description["version"], description["fingerprint"]) == (1, str(model.fingerprint))
    assert (description["sample_rate"], description["hop"], description["streams"]["delay"]) == (8000, 20, 40)
    assert description["bandwidths"] == [{"kbps": 8.0, "codebooks": 4}]
    before = contents(tmp_path)
    assert "exists already" in refused("convert", saved, "out", "--to", "onnx")
    assert "a folder. Leave the suffix out, and give --to onnx." in refused("convert", saved, "other.onnx")
    assert all("is an ONNX export" in refused("info", source) for source in ("out", "out/encoder.onnx"))
    with disk_full_at(2000):
        assert "Could not write other" in refused("convert", saved, "other", "--to", "onnx")
    assert contents(tmp_path) == before and sorted(os.listdir()) == ["model", "out"]


def test_only_a_higher_output_rate_needs_a_reader_of_version_2(exported):
    def rates(name):
        return [
            exported(name).description[key] for key in ("version", "sample_rate", "hop", "output_rate", "output_hop")
        ]

    assert rates("spectral") == [1, 8000, 20, 8000, 20] and rates("wideband") == [2, 8000, 20, 12000, 30]


def test_without_the_extra_the_message_says_how_to_install_it(saved, refused, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    assert ".[onnx]" in refused("convert", saved, "out", "--to", "onnx") and os.listdir() == ["model"]


class BuiltInLayers(Shallow):
    def encoder_layers(self):
        return [layer for layer in super().encoder_layers() if isinstance(layer, extend.Conv)]


class Clipped(BuiltInLayers):
    def finish(self, audio):
        return jnp.clip(audio, -1, 1)


_OWN = {"family": "shallow", "latent_dim": 4, "codebooks": 2, "codebook_size": 16, "bandwidths": []}


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (ModelConfig.model_validate(_OWN), r"encoder's layer squash \(Softsign\)"),
        (BuiltInLayers(**_OWN, quantizer={"kind": "levels"}), "the quantizer levels"),
        (Clipped(**_OWN), "`finish` of the family shallow"),
        (CONFIGS["spectral"].model_copy(update={"stride": 4096, "bandwidths": (0.01,)}), "at most 2048"),
    ],
)
def test_what_has_no_onnx_form_is_refused_by_name(config, reason, tmp_path):
    with pytest.raises(codec.CodecError, match=reason):
        write(random_model(config), tmp_path / "out")
    assert not os.listdir(tmp_path)


@pytest.mark.slow
def test_a_users_family_of_built_in_layers_is_exported(tmp_path):
    model = random_model(BuiltInLayers(**_OWN))
    write(model, tmp_path / "out")
    export, audio = Export(tmp_path / "out"), audio_for(model.config, 333)
    assert_same_codes(model, audio, codes := export.run("encoder", audio=audio)["codes"])
    assert relative_error(export.run("decoder", codes=codes)["audio"], model.decode(codes)) < 1e-4


def test_the_documented_examples_run(exported, tmp_path, monkeypatch):
    (tmp_path / "speech-onnx").symlink_to(exported("spectral").folder)
    monkeypatch.chdir(tmp_path)
    page, names = (ROOT / "docs" / "reference" / "onnx.md").read_text(), {}
    exec("".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    assert names["decoded"].shape == names["audio"].shape
    np.testing.assert_array_equal(names["streamed"], names["codes"])
