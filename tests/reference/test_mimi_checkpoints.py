"""Mimi beside the moshi package and transformers: their files read by us, and ours by them."""

import json
import random

import jax
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
import yaml

import codec
from codec.data import SAMPLE
from codec.families.mimi import moshi
from codec.families.mimi.model import MimiConfig
from tests.reference import mimi_peers
from tests.reference.mimi_peers import Moshi, Transformers
from tests.support.cases import assert_identical, real_audio, relative_error

pytestmark = [pytest.mark.reference, pytest.mark.filterwarnings(mimi_peers.MIMI_WARNINGS)]


def assert_same_codes(model, latents, ours, theirs):
    """Equal but for near-ties, each proven in float64, in under 0.5% of frames. All are [frames, ...]."""
    params, books = (model.variables[name]["quantizer"] for name in ("params", "codebook"))
    differing = ours != theirs
    for part, stages in (("semantic", slice(0, 1)), ("acoustic", slice(1, None))):
        centroids = np.asarray(books[part]["centroids"], float)
        for frame in np.flatnonzero(differing[:, stages].any(1)):
            stage = np.flatnonzero(differing[frame, stages])[0]
            projected = latents[frame] @ np.asarray(params[f"project_in_{part}"]["kernel"], float)
            residual = projected - centroids[np.arange(stage), theirs[frame, stages][:stage]].sum(0)
            a, b = (
                np.linalg.norm(residual - centroids[stage, codes[frame, stages][stage]]) for codes in (ours, theirs)
            )
            assert abs(a - b) < 1e-4 * np.linalg.norm(projected)
    assert differing.any(1).mean() < 0.005
    return differing.any(1).mean()


@torch.no_grad()
def assert_parity(model, peers, audio):
    """`audio` is [channels, samples]. Our codes and audio come from the calls that a user makes."""
    latents = jax.jit(lambda *given: model.module.apply(*given, method="latents"))(model.variables, audio.T[None])[0]
    codes = model.encode(audio, model.bandwidths[-1]).codes
    assert len(np.unique(codes[0])) > 3, "the codebook is not being exercised"
    decoded = model.decode(codes)
    for peer in peers:
        # transformers pads a partial last frame in each layer. We pad the audio once, as moshi does.
        padding = -audio.shape[1] % model.config.hop if isinstance(peer, Transformers) else 0
        given = torch.from_numpy(np.pad(audio, ((0, 0), (0, padding))))[None]
        their_latents, their_codes = peer.latents(given)[0].numpy().T, peer.encode(given)[0].numpy().T
        their_audio = peer.decode(torch.from_numpy(codes.astype(np.int64))[None])[0]
        errors = relative_error(latents, their_latents), relative_error(decoded, their_audio)
        flipped = assert_same_codes(model, their_latents, codes.T, their_codes)
        print(f"{type(peer).__name__}: latents {errors[0]:.1e}, audio {errors[1]:.1e}, near-ties {flipped:.2%}")
        assert max(errors) < 1e-4


def exported(ok, source, folder, *options):
    """The model as each tool loads it from our export."""
    ok("convert", source, folder / "hf", "--to", "transformers", *options)
    ok("convert", source, folder / "moshi.safetensors", "--to", "moshi", *options)
    with safetensors.safe_open(folder / "moshi.safetensors", "pt") as file:
        config = json.loads(file.metadata()["mimi_config"])
    return Moshi(folder / "moshi.safetensors", config), Transformers(folder / "hf")


def assert_same_model(actual, expected):
    assert actual.fingerprint == expected.fingerprint
    assert_identical(*({name: m.variables[name] for name in ("params", "codebook")} for m in (actual, expected)))


def draw_architecture(seed):
    draw = random.Random(seed)
    choices = {
        "filters": [2, 3], "strides": [(4,), (2, 5), (3, 4)], "residual_layers": [0, 1, 2], "dilation_base": [2, 3],
        "compress": [1, 2], "kernel_size": [4, 7], "last_kernel_size": [1, 3, 4], "residual_kernel_size": [2, 3],
        "latent_dim": [12, 24], "heads": [1, 2, 3], "transformer_layers": [1, 2], "mlp_dim": [7, 32],
        "attention_window": [5, 12, 150], "rope_base": [100.0, 10000.0], "codebooks": [2, 5], "codebook_size": [16, 64],
        "sample_rate": [8000, 11025], "quantizer": [{"codebook_dim": 5}, {"codebook_dim": 32}],
    }  # fmt: skip
    values = {key: draw.choice(options) for key, options in choices.items()}
    return MimiConfig(**values, channels=1 + seed % 2, shortcut="conv" if seed % 3 == 1 else "identity", bandwidths=())


def moshis_file(folder, config, audio):
    """Random weights that moshi made and saved, and a preset for them."""
    peer = mimi_peers.random_moshi(moshi.their_config(config), audio[None])
    safetensors.torch.save_model(peer.model, folder / "theirs.safetensors")
    (folder / "preset.yaml").write_text(yaml.safe_dump({"model": config.model_dump(mode="json")}))
    return peer, folder / "theirs.safetensors", str(folder / "preset.yaml")


@pytest.mark.parametrize("seed", range(3))
def test_a_drawn_architecture_in_and_out_past_its_attention_window(ok, tmp_path, seed):
    config = draw_architecture(seed)
    audio = real_audio(config, 400 * config.hop - 3)[0]
    peer, source, preset = moshis_file(tmp_path, config, audio)
    model = codec.load(source, preset)
    from_moshi, from_transformers = exported(ok, source, tmp_path, "--preset", preset)
    assert_parity(model, [peer, from_moshi, from_transformers], audio)

    from_transformers.model.save_pretrained(tmp_path / "saved")
    assert_same_model(codec.load(tmp_path / "saved"), model)
    (tmp_path / "saved" / "model.safetensors").unlink()
    torch.save(from_transformers.model.state_dict(), tmp_path / "saved" / "pytorch_model.bin")
    assert_same_model(codec.load(tmp_path / "saved"), model)


@pytest.fixture
def small(ok, tmp_path):
    """A small model, and transformers' copy of it."""
    config = draw_architecture(0)
    _, source, preset = moshis_file(tmp_path, config, real_audio(config, 100 * config.hop)[0])
    return codec.load(source, preset), exported(ok, source, tmp_path, "--preset", preset)[1].model


_LAYERS = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 4}


@pytest.mark.parametrize("host", ["Moshi", "Csm", "KyutaiSpeechToText"])
def test_the_codec_inside_a_speech_model(tmp_path, small, host):
    model, theirs = small
    sizes = _LAYERS | {"vocab_size": 16, "num_codebooks": 2, "ffn_dim": 8, "intermediate_size": 8}
    key, attribute = ("audio_encoder_config", "audio_encoder") if host == "Moshi" else ("codec_config", "codec_model")
    own = {
        "Moshi": {"depth_decoder_config": sizes},
        "Csm": {"depth_decoder_config": sizes | {"backbone_hidden_size": 8}, "text_vocab_size": 16},
        "KyutaiSpeechToText": {"codebook_vocab_size": 16, "audio_pad_token_id": 3, "audio_bos_token_id": 2},
    }[host]
    config = getattr(transformers, f"{host}Config")(**sizes, **own, **{key: theirs.config.to_dict()})
    whole = getattr(transformers, f"{host}ForConditionalGeneration")(config)
    getattr(whole, attribute).load_state_dict(theirs.state_dict())
    whole.save_pretrained(tmp_path / "host", max_shard_size="20KB")
    assert_same_model(codec.load(tmp_path / "host"), model)


def test_transformers_quantizer_without_projections(tmp_path, small):
    settings = small[1].config.to_dict()
    settings |= dict.fromkeys(("codebook_dim", "vector_quantization_hidden_dimension"), settings["hidden_size"])
    theirs = transformers.MimiModel(transformers.MimiConfig(**settings))
    theirs.load_state_dict({k: v for k, v in small[1].state_dict().items() if "quantizer" not in k}, strict=False)
    for name, buffer in theirs.named_buffers():
        if name.endswith("embed_sum"):
            buffer.normal_()
    theirs.save_pretrained(tmp_path / "plain")
    model = codec.load(tmp_path / "plain")
    assert_parity(model, [Transformers(tmp_path / "plain")], real_audio(model.config, 400 * model.config.hop)[0])


@pytest.mark.full_size
def test_the_released_weights(ok, tmp_path):
    try:
        model = codec.load("kyutai/mimi")
    except codec.CodecError as error:
        if "hub did not give it" not in str(error):
            raise
        pytest.skip(str(error))
    assert model.config == MimiConfig()
    speech = np.concatenate([codec.read_audio(path, 24000, 1) for path in sorted(SAMPLE.glob("speech/*.flac"))], axis=1)
    assert speech.shape[1] > 30 * 24000
    from_transformers = exported(ok, "kyutai/mimi", tmp_path)[1]
    # moshi builds the released architecture from its own settings here, and not from those in our export.
    from_moshi = Moshi(tmp_path / "moshi.safetensors")
    assert_parity(model, [Transformers("kyutai/mimi"), from_moshi], speech[:, : 30 * 24000])
    assert_parity(model, [from_transformers, from_moshi], speech[:, -3 * 24000 - 7 :])

    safetensors.torch.save_model(from_moshi.model, tmp_path / "theirs.safetensors")
    for name in ("hf", "moshi.safetensors", "theirs.safetensors"):
        again = codec.load(tmp_path / name)
        assert again.config == model.config
        assert_same_model(again, model)
