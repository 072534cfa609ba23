"""Other tools' checkpoints, in and out. tests/reference does the same against the real packages."""

import json
import random
import shutil
import zipfile
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
import yaml
from huggingface_hub import constants, errors
from safetensors.numpy import load_file, save_file

import codec
from codec.families.encodec import tensors
from codec.families.encodec.model import EncodecConfig
from codec.formats import native, transformers
from codec.formats.torch_file import TorchFile
from tests.support import torch_files
from tests.support.cases import ARCHITECTURES, SPEECH, assert_close, assert_identical, random_model
from tests.support.torch_files import Call, View

CONFIG = ARCHITECTURES["causal"]
BIAS = "decoder.model.0.conv.conv.bias"
AUDIOCRAFT = {
    "sample_rate": 8000,
    "encodec": {"autoencoder": "seanet", "quantizer": "rvq", "sample_rate": "${sample_rate}", "causal": True},
    "rvq": {"n_q": 4, "bins": 16, "q_dropout": True},
    "seanet": {
        "causal": "${encodec.causal}", "dimension": 8, "n_filters": 2, "n_residual_layers": 1, "ratios": [5, 2],
        "norm": "weight_norm", "true_skip": False, "lstm": 0, "encoder": {"lstm": 2}, "decoder": {"lstm": 2},
    },
}  # fmt: skip


@pytest.fixture
def weights():
    return tensors.to_torch(CONFIG, random_model(CONFIG).variables)


@pytest.fixture
def preset(tmp_path):
    (path := tmp_path / "small.yaml").write_text(yaml.safe_dump({"model": CONFIG.model_dump(mode="json")}))
    return str(path)


def assert_same(model, expected):
    assert model.config == expected.config
    assert_identical(*({name: m.variables[name] for name in ("params", "codebook")} for m in (model, expected)))
    assert_close(model.variables["ema"], expected.variables["ema"], 1e-6)


@pytest.mark.parametrize(
    ("name", "target"),
    [(name, target) for name in ARCHITECTURES for target in ("native", "encodec")]
    + [("causal", "transformers"), ("stereo", "transformers")],
)
def test_export_then_import_is_the_same_model(run, tmp_path, name, target):
    model = random_model(ARCHITECTURES[name])
    native.save(model, tmp_path / "source")
    assert run("convert", tmp_path / "source", tmp_path / "dest", "--to", target)[0] == 0
    assert_same(codec.load(tmp_path / "dest"), model)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda weights: weights,
        lambda weights: {f"module.{name}": value for name, value in weights.items()},
        lambda weights: {name.replace("coder.model.", "coder._orig_mod.model."): v for name, v in weights.items()},
        lambda weights: {
            "state_dict": {f"model._orig_mod.{name}": value for name, value in weights.items()}
            | {"discriminator.conv_post.conv.bias": ONES}
        },
        lambda weights: {
            "epoch": 3,
            "model_state_dict": {name.replace("quantizer.vq.", "quantizer.model."): v for name, v in weights.items()},
            "scheduler_state_dict": {
                "last": Call("numpy._core.multiarray", "scalar", (Call("numpy", "dtype", ("f8",)),))
            },
        },
    ],
)
def test_a_state_dict_is_found_whatever_the_file_is_called(tmp_path, weights, preset, wrap):
    assert_same(
        codec.load(torch_files.save(tmp_path / "weights.json.bak", wrap(weights)), preset), random_model(CONFIG)
    )


def remove_weight_norm(weights):
    plain = {name: value for name, value in weights.items() if not name.endswith(("weight_g", "weight_v"))}
    for name, direction in weights.items():
        if name.endswith("weight_v"):
            norm = np.sqrt(np.square(direction).sum((1, 2), keepdims=True))
            plain[name[:-2]] = direction * weights[name[:-1] + "g"] / norm
    return plain


@pytest.mark.parametrize("source", ["meta", "audiocraft", "transformers"])
def test_weights_whose_weight_norm_was_removed_are_the_same_weights(tmp_path, weights, preset, source):
    path = tmp_path / "model"
    if source == "transformers":
        transformers.write(random_model(CONFIG), path)
        save_file(remove_weight_norm(load_file(path / "model.safetensors")), path / "model.safetensors")
    else:
        weights["encoder.model.0.conv.conv.weight_g"] = np.float32([0, 1]).reshape(2, 1, 1)  # A pruned filter.
        plain = remove_weight_norm(weights)
        torch_files.save(path, plain if source == "meta" else {"best_state": plain, "xp.cfg": AUDIOCRAFT})
    loaded = tensors.to_torch(CONFIG, codec.load(path, preset if source == "meta" else None).variables)
    assert_close(remove_weight_norm(loaded), remove_weight_norm(weights), 1e-6)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64])
@pytest.mark.parametrize("save", [torch_files.save, lambda path, content: save_file(content, path)])
def test_other_float_types(tmp_path, weights, preset, dtype, save):
    save(tmp_path / "weights", {name: value.astype(dtype) for name, value in weights.items()})
    loaded = tensors.to_torch(CONFIG, codec.load(tmp_path / "weights", preset).variables)
    np.testing.assert_array_equal(loaded[BIAS], weights[BIAS].astype(dtype).astype(np.float32))


def test_shared_storage_and_strided_views(tmp_path):
    storage = np.arange(12, dtype=np.float32)
    file = TorchFile(
        torch_files.save(
            tmp_path / "views", {"a": View(storage, 1, (2, 3), (1, 4)), "b": View(storage, 10, (2,), (1,))}
        )
    )
    assert {name: value.tolist() for name, value in file.read(file.content).items()} == {
        "a": [[1, 5, 9], [2, 6, 10]],
        "b": [10, 11],
    }


def test_audiocraft_references_and_overrides_are_followed(tmp_path, weights):
    stale = {name: 0 * value for name, value in weights.items()}
    for content in (
        {"best_state": weights, "xp.cfg": yaml.safe_dump(AUDIOCRAFT)},
        {"best_state": {"model": weights}, "model": stale, "xp.cfg": AUDIOCRAFT},
    ):
        model = codec.load(torch_files.save(tmp_path / "checkpoint.th", content))
        assert model.bandwidths == (3.2, 6.4, 12.8)
        assert_same(codec.Model(model.config.with_codebook_counts([2, 4]), model.variables), random_model(CONFIG))
    assert codec.load(tmp_path).config == model.config


def test_the_codec_inside_a_sharded_musicgen_comes_from_the_hub_alone(tmp_path, monkeypatch):
    transformers.write(random_model(CONFIG), tmp_path)
    stored = {f"audio_encoder.{name}": value for name, value in load_file(tmp_path / "model.safetensors").items()}
    stored = {
        name.replace("weight_g", "parametrizations.weight.original0").replace(
            "weight_v", "parametrizations.weight.original1"
        ): v
        for name, v in stored.items()
    }
    (tmp_path / "model.safetensors").unlink()
    save_file(stored | {"text_encoder.weight": np.ones(3)}, tmp_path / "second")
    shards = dict.fromkeys(stored, "second") | {"decoder.weight": "first"}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    inner = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "musicgen", "audio_encoder": inner}))

    def download(repository, name, revision):
        if repository != "someone/musicgen":
            raise errors.LocalEntryNotFoundError("403 Forbidden")
        assert name != "first"
        if not (tmp_path / name).exists():
            raise errors.EntryNotFoundError(name)
        return tmp_path / name

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert_same(codec.load("someone/musicgen"), random_model(CONFIG))
    with pytest.raises(
        codec.CodecError, match=r"someone/else is not a local path, and the .* hub did not give it: 403"
    ):
        codec.load("someone/else")


@pytest.mark.parametrize("text", ["\n\n403 Forbidden: None.\nCannot access content", "403 Forbidden for url 'x'"])
def test_a_refusal_by_the_hub_says_what_to_check(monkeypatch, text):
    def download(repository, name, revision):
        (cause := OSError(text)).response = SimpleNamespace(status_code=403)
        raise errors.LocalEntryNotFoundError("An error happened") from cause

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    with pytest.raises(codec.CodecError, match=r"did not give it: 403 Forbidden\. Check the name\. .* `hf auth login`"):
        codec.load("someone/else")


@pytest.fixture
def cached(tmp_path, monkeypatch):
    """The folder of someone/codec in a hub cache that is offline."""
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    repository, commit = tmp_path / "models--someone--codec", "0" * 40
    (repository / "refs").mkdir(parents=True)
    (repository / "refs" / "main").write_text(commit)
    (repository / "snapshots").mkdir()
    return repository / "snapshots" / commit


def test_a_cached_sharded_model_loads_offline_and_a_missing_shard_is_named(cached):
    transformers.write(random_model(CONFIG), cached)
    stored = load_file(cached / "model.safetensors")
    (cached / "model.safetensors").unlink()
    shards = {name: name.partition(".")[0] for name in stored}
    for shard in set(shards.values()):
        save_file({name: value for name, value in stored.items() if shards[name] == shard}, cached / shard)
    (cached / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    assert_same(codec.load("someone/codec"), random_model(CONFIG))
    (cached / "decoder").unlink()
    with pytest.raises(codec.CodecError, match=r"cached copy of someone/codec .*offline.* lacks decoder"):
        codec.load("someone/codec")
    with pytest.raises(codec.CodecError, match=r"someone/else is not a local path.*offline"):
        codec.load("someone/else")


def test_a_cached_model_loads_offline_without_its_optional_files(cached, weights, ok, tmp_path):
    native.save(random_model(CONFIG), cached)
    ok("convert", "someone/codec", tmp_path / "dest")  # This looks for language models.
    (cached / "config.json").unlink()
    torch_files.save(cached / "compression_state_dict.bin", {"best_state": weights, "xp.cfg": AUDIOCRAFT})
    assert codec.load("someone/codec").bandwidths == (3.2, 6.4, 12.8)


def test_a_preset_is_said_to_fit_weights_whose_weight_norm_was_removed(tmp_path, monkeypatch, weights, preset):
    monkeypatch.setattr("codec.formats.presets._presets", lambda: [preset])
    with pytest.raises(codec.CodecError, match=r"fit its shapes: .*small\.yaml"):
        codec.load(torch_files.save(tmp_path / "plain.th", remove_weight_norm(weights)))


def test_what_shapes_cannot_tell_is_asked_for_or_taken_from_a_released_name(run, tmp_path):
    zeros = {name: np.zeros(shape, np.float16) for name, shape in tensors.expected_shapes(EncodecConfig()).items()}
    path = torch_files.save(tmp_path / "weights.th", zeros)
    status, output = run("convert", path, tmp_path / "dest")
    assert status == 1 and "--preset" in output and "fit its shapes: encodec_24khz, encodec_pytorch." in output
    assert "presets that fit: encodec_24khz, encodec_pytorch\n" in run("info", path)[1]
    assert codec.load(path, "encodec_pytorch").config.loudness_scale
    output = run("info", path.rename(tmp_path / "encodec_24khz-d7cc33bc.th"))[1]
    assert (
        "24000 Hz, mono, 75 frames" in output
        and "1.5, 3, 6, 12, 24 kbps" in output
        and "14,851,810 parameters" in output
    )


def _without(weights, name):
    return {key: value for key, value in weights.items() if key != name}


ONES = np.ones(4, np.float32)
BAD_CONTENT = {
    f"lacks the tensor {BIAS}": lambda w: _without(w, BIAS),
    "unexpected tensor decoder.extra": lambda w: w | {"decoder.extra": ONES},
    f"{BIAS} is [4], not [8]": lambda w: w | {BIAS: ONES},
    f"NaN or infinity in {BIAS}": lambda w: w | {BIAS: w[BIAS] * np.nan},
    "only a pointer to the model facebook/encodec_32khz": lambda w: {"pretrained": "facebook/encodec_32khz"},
    "a discriminator, not a codec": lambda w: {"model_state_dict": {"discriminators.0.conv_post.conv.bias": ONES}},
    "a language model over codes, not a codec": lambda w: {"best_state": {"emb.0.weight": ONES}, "xp.cfg": ""},
    "names such as fc.weight": lambda w: {"fc.weight": ONES},
    "several codecs, under ['ema.', 'model.']": lambda w: {p + k: w[k] for p in ("model.", "ema.") for k in w},
    "holds no named tensors": lambda w: [1, 2],
    "names os.mkdir, which is not on the allow-list": lambda w: w | {"x": Call("os", "mkdir", ("ran",))},
    "names builtins.eval": lambda w: Call("__builtin__", "eval", ("open('ran', 'w')",)),
    "declares [1000000, 1000000], more than its 4": lambda w: w | {BIAS: View(ONES, 0, (10**6, 10**6), (0, 0))},
    "declares [2], more than its 4": lambda w: w | {BIAS: View(ONES, 3, (2,), (1,))},
    "impossible shape": lambda w: w | {BIAS: View(ONES, 3, (2,), (-1,))},
    "the limit for a codec": lambda w: (
        w | dict.fromkeys(map(str, range(1025)), View(np.ones(2**20, np.float16), 0, (2**20,), (1,)))
    ),
    "activation='ReLU', which is not supported": lambda w: {"best_state": w, "xp.cfg": "seanet: {activation: ReLU}"},
    "refers to ${a}, which it does not define": lambda w: {"best_state": w, "xp.cfg": {"seanet": "${a}", "a": "${a}"}},
}


def test_a_preset_is_not_taken_for_a_model(refused, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "dac_44khz is a preset, which has no weights" in refused("info", "dac_44khz")


def assert_refused(run, path, message, *options):
    before = set(path.parent.iterdir())
    status, output = run("convert", path, path.parent / "dest", *options)
    assert status == 1 and message in output and output.count("\n") == 1
    assert set(path.parent.iterdir()) == before


@pytest.mark.parametrize("message", BAD_CONTENT)
def test_bad_content_gets_one_message_and_no_output(run, tmp_path, monkeypatch, weights, preset, message):
    monkeypatch.chdir(tmp_path)
    assert_refused(
        run, torch_files.save(tmp_path / "bad.th", BAD_CONTENT[message](weights)), message, "--preset", preset
    )


def test_cut_short_empty_and_foreign_files(run, tmp_path, weights):
    save_file(weights, tmp_path / "whole.safetensors")
    whole = torch_files.save(tmp_path / "whole.th", weights).read_bytes()
    for content, message in [
        (whole[: len(whole) // 2], "cut short or damaged"),
        ((tmp_path / "whole.safetensors").read_bytes()[:-9], "cut short or damaged"),
        (b"", "is empty"),
        (SPEECH.read_bytes(), "is audio, not a model"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"some notes", "neither a PyTorch checkpoint nor safetensors"),
    ]:
        (tmp_path / "bad.th").write_bytes(content)
        assert_refused(run, tmp_path / "bad.th", message)
    for name, content, message in [
        ("a/notes.txt", b"", "not a PyTorch checkpoint"),
        ("a/data.pkl", b"\x80\x02}r\xff\xff\xff\x7f.", "declares more than it holds"),
        ("a/data.pkl", b"\x80\x04\x8e\xff\xff\xff\xff\xff\x00\x00\x00.", "damaged"),
    ]:
        with zipfile.ZipFile(tmp_path / "bad.th", "w") as archive:
            archive.writestr(name, content)
        assert_refused(run, tmp_path / "bad.th", message)


def test_a_mutated_pickle_gives_only_a_clear_error_or_tensors(tmp_path):
    with zipfile.ZipFile(torch_files.save(tmp_path / "whole", {"a": ONES, "b": View(ONES, 1, (2,), (2,))})) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    draw, refused = random.Random(0), 0
    for _ in range(400):
        mutated = bytearray(members["archive/data.pkl"])
        mutated[draw.randrange(len(mutated))] = draw.randrange(256)
        with zipfile.ZipFile(tmp_path / "mutated", "w") as archive:
            for name, content in (members | {"archive/data.pkl": bytes(mutated)}).items():
                archive.writestr(name, content)
        try:
            file = TorchFile(tmp_path / "mutated")
            file.read(file.content)
        except codec.CodecError:
            refused += 1
    assert refused > 200


@pytest.mark.parametrize("save", [native.save, transformers.write])
def test_a_folder_that_lacks_a_tensor_names_it(run, tmp_path, save):
    save(random_model(CONFIG), tmp_path / "model")
    stored = load_file(tmp_path / "model" / "model.safetensors")
    name = next(name for name in stored if "bias" in name)
    save_file(_without(stored, name), tmp_path / "model" / "model.safetensors")
    assert_refused(run, tmp_path / "model", f"lacks the tensor {name}")


def test_what_a_target_cannot_express_or_would_overwrite_is_refused(run, tmp_path):
    source = tmp_path / "source"
    native.save(random_model(EncodecConfig(**CONFIG.model_dump() | {"norm": "none", "lstm_layers": 0})), source)
    assert_refused(run, source, "cannot express a model without a norm or without an LSTM", "--to", "transformers")
    assert_refused(run, source, "states its own architecture", "--preset", "tiny")
    assert_refused(run, source, "Choose from native, transformers, onnx, dac, encodec, moshi.", "--to", "torch")
    shutil.copytree(source, tmp_path / "dest")
    assert_refused(run, source, "exists already")
    (source / "config.json").write_text(json.dumps({"format": "encodec-jax", "version": 99}))
    with pytest.raises(codec.CodecError, match="format version 99"):
        codec.load(source)
