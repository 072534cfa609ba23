"""Checkpoints written by the real packages, and ours read by them."""

import json
import random

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
import yaml
from omegaconf import OmegaConf

import codec
from codec.config import resolve
from codec.discriminators.ensemble import Ensemble
from codec.families.encodec import tensors
from codec.families.encodec.model import EncodecConfig
from codec.formats.transformers import write as write_transformers
from codec.training.codec import finetune
from tests.reference import peers
from tests.reference.parity import PEER_WARNINGS, assert_parity, assert_same_codes
from tests.support.cases import ARCHITECTURES, assert_identical, random_model, real_audio, relative_error, variant

pytestmark = [pytest.mark.reference, pytest.mark.filterwarnings(PEER_WARNINGS)]


def peer_for(build, config, audio):
    torch.manual_seed(0)
    return peers.fit_codebooks(peers.randomise(build(config)), audio)


def audiocraft_settings(config):
    def side(network):
        return peers.seanet_arguments(network) | {"disable_norm_outer_blocks": network.plain_outer_blocks}

    output = {"trim_right_ratio": config.trim_right, "final_activation": "Tanh" if config.output_tanh else None}
    return OmegaConf.create(
        {
            "sample_rate": config.sample_rate,
            "encodec": {"sample_rate": "${sample_rate}", "channels": config.channels, "causal": config.causal},
            "rvq": {"n_q": config.codebooks, "bins": config.codebook_size},
            "seanet": side(config)
            | {"causal": "${encodec.causal}", "channels": "${encodec.channels}", "dimension": config.latent_dim}
            | {"encoder": {}, "decoder": side(config.decoder_config) | output},
        }
    )


def from_pretrained(folder):
    loaded, report = transformers.EncodecModel.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return loaded.eval()


@pytest.mark.parametrize(("name", "digest"), [("encodec_24khz", "d7cc33bc"), ("encodec_48khz", "7e698e3e")])
def test_metas_architectures_in_and_out(run, tmp_path, name, digest):
    config = resolve(name).model
    audio = real_audio(config, config.sample_rate - 7, batch=6)
    peer = peer_for(lambda _: getattr(peers.encodec.EncodecModel, name.replace("_", "_model_"))(False), config, audio)
    torch.save(peer.state_dict(), source := tmp_path / f"{name}-{digest}.th")
    model = codec.load(source)
    assert_parity(model, peer, audio)

    # The public calls: segments, loudness scales and overlap-add.
    long = real_audio(config, 2 * config.sample_rate + 5000)
    peer.set_target_bandwidth(6.0)
    with torch.no_grad():
        frames = peer.encode(torch.from_numpy(long))
        expected = peer.decode(frames)[..., : long.shape[-1]]
    codes, encoded = torch.cat([codes for codes, _ in frames], -1).numpy(), model.encode(long, 6.0)
    assert (encoded.codes != codes).any(1).mean() < 0.005
    assert relative_error(model.decode(codec.Encoded(codes, encoded.length, encoded.scales)), expected) < 1e-4

    assert run("convert", source, tmp_path / "out.safetensors")[0] == 0
    exported = safetensors.torch.load_file(tmp_path / "out.safetensors")
    assert all(
        exported[key].equal(value) for key, value in peer.state_dict().items() if not key.endswith(("_size", "_avg"))
    )
    peer.load_state_dict(exported)
    assert run("convert", source, tmp_path / "hf", "--to", "transformers")[0] == 0
    assert_parity(model, from_pretrained(tmp_path / "hf"), audio)


def test_musicgens_architecture_from_audiocraft_to_transformers(run, tmp_path):
    config = resolve("encodec_32khz").model
    audio = real_audio(config, 2 * config.sample_rate - 7, batch=3)
    peer = peer_for(peers.audiocraft_model, config, audio)
    exported = {
        "best_state": peer.state_dict(),
        "xp.cfg": OmegaConf.to_yaml(audiocraft_settings(config)),
        "exported": True,
    }
    torch.save(exported, tmp_path / "compression_state_dict.bin")
    model = codec.load(tmp_path)
    assert model.config == config
    assert_parity(model, peer, audio)
    assert run("convert", tmp_path, tmp_path / "hf", "--to", "transformers")[0] == 0
    assert_parity(model, from_pretrained(tmp_path / "hf"), audio)


def draw_architecture(seed):
    draw = random.Random(seed)
    causal = draw.random() < 0.5
    choices = {
        "norm": ["weight", "none"] + ["group", "group"] * (not causal), "padding": ["reflect", "zero"],
        "shortcut": ["conv", "identity"], "filters": [3, 4, 6], "residual_layers": [0, 1, 2], "dilation_base": [2, 3],
        "compress": [1, 2], "kernel_size": [3, 6, 7], "last_kernel_size": [1, 4, 7], "residual_kernel_size": [2, 3, 5],
        "lstm_layers": [0, 1, 2], "plain_outer_blocks": [0, 0, 1, 3], "channels": [1, 2], "latent_dim": [5, 16],
        "output_tanh": [False, False, True], "trim_right": [1.0, 0.5] if causal else [1.0], "codebook_size": [32, 64],
        "sample_rate": [8000, 22050], "decoder": [None, None, {"filters": 5, "lstm_layers": 1}],
    }  # fmt: skip
    strides = [draw.randint(1, 6) for _ in range(draw.randint(1, 3))]
    values = {key: draw.choice(options) for key, options in choices.items()}
    return EncodecConfig(**values, causal=causal, strides=strides, codebooks=3, bandwidths=())


@pytest.mark.parametrize("seed", range(10))
def test_random_architectures_from_audiocraft_training_checkpoints(tmp_path, seed):
    config = draw_architecture(seed)
    audio = real_audio(config, 300 * config.hop + seed, batch=2)
    peer = peer_for(peers.audiocraft_model, config, audio)
    raw = peers.audiocraft_model(config)
    content = {
        "best_state": {"model": peer.state_dict()},
        "model": raw.state_dict(),
        "xp.cfg": audiocraft_settings(config),
    }
    torch.save(content | {"optimizer": torch.optim.Adam(raw.parameters()).state_dict()}, tmp_path / "checkpoint.th")
    model = codec.load(tmp_path / "checkpoint.th")
    assert model.config == config
    assert_parity(model, peer, audio)
    with torch.no_grad():
        codes, _ = peer.encode(torch.from_numpy(audio))
        expected = peer.decode(codes).numpy()
    assert (model.encode(audio).codes != codes.numpy()).any(1).mean() < 0.005
    assert relative_error(model.decode(codes.numpy()), expected) < 1e-4


def test_audiocrafts_discriminator_is_imported(tmp_path):
    config = resolve("tiny")
    adversary, settings = peers.adversary(config), audiocraft_settings(config.model)
    settings.msstftd = {"n_ffts": [128, 64], "hop_lengths": [32, 16], "activation_params": {"negative_slope": 0.3}}
    content = {"model": peers.audiocraft_model(config.model).state_dict(), "best_state": {}, "xp.cfg": settings}
    torch.save(
        content | {"adv_losses": torch.nn.ModuleDict({"msstftd": adversary}).state_dict()}, tmp_path / "checkpoint.th"
    )
    assert_same_discriminator(*finetune.configure(str(tmp_path), None, None, [], {}), adversary.adversary)


def test_encodec_pytorchs_files_are_imported(tmp_path):
    from encodec.msstftd import MultiScaleSTFTDiscriminator

    config = EncodecConfig(loudness_scale=True)
    peer, discriminator = peers.meta_model(config), MultiScaleSTFTDiscriminator(32)
    for name, module in (("epoch1_lr0.0003.pt", peer), ("epoch1_disc_lr0.0003.pt", discriminator)):
        optimizer = torch.optim.Adam(module.parameters())
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10)
        content = {"optimizer_state_dict": optimizer.state_dict(), "scheduler_state_dict": scheduler.state_dict()}
        torch.save(
            content | {"epoch": 1, "model_state_dict": torch.nn.DataParallel(module).state_dict()}, tmp_path / name
        )
    tuned, begin = finetune.configure(str(tmp_path / "epoch1_lr0.0003.pt"), "encodec_pytorch", None, [], {})
    assert tuned.model == config
    assert_same_discriminator(tuned, begin, discriminator)


@torch.no_grad()
def assert_same_discriminator(config, begin, peer):
    settings, audio = config.discriminator, real_audio(config.model, 3000)
    ours = Ensemble(settings)
    verdicts = ours.apply({"params": begin.discriminator}, jnp.asarray(audio.mT))
    for (logits, _), expected in zip(verdicts, peer(torch.from_numpy(audio))[0], strict=True):
        assert relative_error(np.moveaxis(logits, -1, 1), expected) < 1e-4


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_views_of_one_storage(tmp_path, dtype):
    config = ARCHITECTURES["causal"]
    weights = {
        k: torch.from_numpy(v).to(dtype) for k, v in tensors.to_torch(config, random_model(config).variables).items()
    }
    storage = torch.zeros(2 * sum(value.numel() for value in weights.values()), dtype=dtype)
    places = storage[1::2].split([value.numel() for value in weights.values()])
    views = {
        key: place.view(value.shape).copy_(value) for (key, value), place in zip(weights.items(), places, strict=True)
    }
    torch.save(views, tmp_path / "views.th")
    (tmp_path / "preset.yaml").write_text(yaml.safe_dump({"model": config.model_dump(mode="json")}))
    expected = tensors.from_torch(config, {key: value.float().numpy() for key, value in weights.items()})
    assert_identical(codec.load(tmp_path / "views.th", str(tmp_path / "preset.yaml")).variables, expected)


@pytest.mark.parametrize("host", ["alone", "musicgen", "bark"])
def test_folders_that_transformers_wrote(run, tmp_path, host):
    config = EncodecConfig(**ARCHITECTURES["causal"].model_dump() | {"sample_rate": 22051, "bandwidths": ()})
    model = random_model(config)
    write_transformers(model, tmp_path / "ours")
    peer = from_pretrained(tmp_path / "ours")
    small = {"hidden_size": 8, "num_heads": 1, "num_layers": 1}
    if host == "musicgen":
        text = transformers.T5EncoderModel(
            transformers.T5Config(vocab_size=8, d_model=8, d_ff=8, num_layers=1, num_heads=1)
        )
        decoder = transformers.MusicgenDecoderConfig(
            hidden_size=8, num_hidden_layers=1, num_attention_heads=1, ffn_dim=8
        )
        peer = transformers.MusicgenForConditionalGeneration(
            None, text, peer, transformers.MusicgenForCausalLM(decoder)
        )
    if host == "bark":
        parts = dict.fromkeys(("semantic_config", "coarse_acoustics_config", "fine_acoustics_config"), small)
        peer, inner = transformers.BarkModel(transformers.BarkConfig(**parts, codec_config=peer.config.to_dict())), peer
        peer.codec_model.load_state_dict(inner.state_dict())
    peer.save_pretrained(tmp_path / "theirs", max_shard_size="20KB")
    loaded = codec.load(tmp_path / "theirs")
    assert loaded.config == config
    assert_identical(*((m.variables["params"], m.variables["codebook"]) for m in (loaded, model)))


def test_a_decoders_own_trimming_and_ending_reach_transformers(tmp_path):
    config = variant(ARCHITECTURES["causal"], output_tanh=True, decoder={"output_tanh": False, "trim_right": 0.5})
    write_transformers(model := random_model(config), tmp_path / "hf")
    codes = np.random.default_rng(0).integers(config.codebook_size, size=(config.codebooks, 30))
    with torch.no_grad():
        theirs = from_pretrained(tmp_path / "hf").decode(torch.from_numpy(codes)[None, None], [None]).audio_values
    assert relative_error(model.decode(codes), theirs[0].numpy()) < 1e-4


def test_a_model_trained_here_gives_the_same_codes_in_both_packages(run, tmp_path, caplog, monkeypatch):
    assert run("train", "tiny", "mesh.data=1", "train.steps=60", "--out", tmp_path / "run")[0] == 0
    assert run("convert", tmp_path / "run", tmp_path / "hf", "--to", "transformers")[0] == 0
    assert run("convert", tmp_path / "run", tmp_path / "meta.safetensors", "--to", "encodec")[0] == 0
    model = codec.load(tmp_path / "run")
    audio = real_audio(model.config, 20000)
    monkeypatch.setattr(transformers.logging.get_logger(), "propagate", True)
    caplog.clear()
    theirs, meta = from_pretrained(tmp_path / "hf"), peers.meta_model(model.config)
    extractor = transformers.AutoFeatureExtractor.from_pretrained(tmp_path / "hf")
    assert not [record for record in caplog.records if record.levelname == "WARNING"]
    meta.load_state_dict(safetensors.torch.load_file(tmp_path / "meta.safetensors"))
    with torch.no_grad():
        latents = meta.encoder(torch.from_numpy(audio))[0].T.numpy()
        for bandwidth in model.bandwidths:
            inputs = extractor(audio[0, 0], sampling_rate=8000, return_tensors="pt")
            in_transformers = theirs.encode(**inputs, bandwidth=bandwidth).audio_codes[0, 0]
            meta.set_target_bandwidth(bandwidth)
            in_meta = meta.encode(torch.from_numpy(audio))[0][0][0]
            for codes in (in_transformers, in_meta):
                assert_same_codes(model, latents, model.encode(audio[0], bandwidth).codes.T, codes.T.numpy())
    assert json.loads((tmp_path / "hf" / "config.json").read_text())["target_bandwidths"] == [2, 4, 8]


@pytest.mark.parametrize("name", ["encodec_24khz", "encodec_48khz", "encodec_32khz"])
def test_released_weights(name):
    try:
        model = codec.load(f"facebook/{name}")
    except codec.CodecError as error:
        if "hub did not give it" not in str(error):
            raise
        pytest.skip(str(error))
    assert_parity(model, from_pretrained(f"facebook/{name}"), real_audio(model.config, model.sample_rate, batch=6))
