"""Mimi's files, without PyTorch. tests/reference checks them against the real packages."""

import json
import re

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
import yaml

import codec
from codec.config import resolve
from codec.data import SAMPLE, sources
from codec.data.clips import ClipSampler
from codec.families.mimi import moshi
from codec.families.mimi.model import MimiConfig
from codec.formats import transformers
from codec.training.codec import finetune, state
from codec.training.codec.phases import Phase
from codec.training.codec.step import Step
from codec.training.layout import meshes
from tests.support import torch_files
from tests.support.cases import LIKE_24KHZ, assert_identical, random_model, real_audio, relative_error
from tests.support.layouts import sampler, take

TINY = resolve("mimi_tiny").model


def variant(**changes):
    return MimiConfig(**TINY.model_dump() | changes)


PLAIN = variant(norm="none").with_codebook_counts([1, 2, 4])


@pytest.fixture(scope="module")
def model():
    model = random_model(PLAIN)
    for averages in model.variables["ema"]["quantizer"].values():
        averages["usage"] = np.random.default_rng(0).dirichlet(np.ones(32), len(averages["usage"])).astype(np.float32)
        averages["usage"][:, 0] = 0
    return model


@pytest.fixture(scope="module")
def exports(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mimi")
    moshi.write(model, folder / "moshi.safetensors")
    transformers.write(model, folder / "transformers")
    (folder / "preset.yaml").write_text(yaml.safe_dump({"model": PLAIN.model_dump(mode="json")}))
    return folder


@pytest.fixture
def bare(exports):
    """moshi's tensors, without our metadata."""
    return safetensors.numpy.load_file(exports / "moshi.safetensors")


def assert_same_model(actual, expected):
    assert actual.config == expected.config and actual.fingerprint == expected.fingerprint
    assert_identical(*({name: m.variables[name] for name in ("params", "codebook")} for m in (actual, expected)))


def with_settings(exports, folder, changes):
    settings = json.loads((exports / "transformers" / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(settings | changes))
    (folder / "model.safetensors").symlink_to(exports / "transformers" / "model.safetensors")
    return folder


@pytest.mark.parametrize("name", ["moshi.safetensors", "transformers"])
def test_a_round_trip_keeps_every_bit_of_the_weights_and_the_codebooks(model, exports, name):
    assert_same_model(codec.load(exports / name), model)


@pytest.mark.slow
@pytest.mark.parametrize(
    "spellings",
    [
        {"in_proj_weight": "in_projs.0.weight", "out_proj": "out_projs.0", "embedding_sum": "embed_sum"},
        {"in_proj_weight": "in_proj.weight", "_initialized": "inited", "r_usage": "r_size", "ding_sum": "_avg"},
        {"^": "mimi."},
    ],
)
def test_every_spelling_of_moshis_names(model, exports, bare, tmp_path, spellings):
    for old, new in spellings.items():
        bare = {re.sub(old, new, name): value for name, value in bare.items()}
    path = torch_files.save(tmp_path / "mimi.pt", {"model": bare})
    assert_same_model(codec.load(path, str(exports / "preset.yaml")), model)


def test_bfloat16_tensors(model, exports, bare, tmp_path):
    safetensors.numpy.save_file({name: value.astype(jnp.bfloat16) for name, value in bare.items()}, tmp_path / "half")
    loaded = codec.load(tmp_path / "half", str(exports / "preset.yaml"))
    centroids = (m.variables["codebook"]["quantizer"]["acoustic"]["centroids"] for m in (loaded, model))
    assert 0 < relative_error(*centroids) < 2**-8


@pytest.mark.slow
def test_a_file_without_a_config_is_not_guessed_at(bare, tmp_path, ok, refused):
    safetensors.numpy.save_file(bare, path := tmp_path / "bare.safetensors")
    assert "presets that fit: mimi_tiny" in ok("info", path)
    assert "holds a Mimi" in refused("info", path, "--preset", "encodec_24khz")
    assert codec.load(path, "mimi_tiny").config == TINY


@pytest.mark.slow
def test_kyutais_repositories_name_their_codec(model, exports, tmp_path, refused):
    (tmp_path / moshi.RELEASED_FILE).symlink_to(exports / "moshi.safetensors")
    assert_same_model(codec.load(tmp_path), model)
    (tmp_path / moshi.RELEASED_FILE).rename(tmp_path / "mimi@125.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(settings := {"mimi_name": "mimi@125.safetensors"}))
    assert_same_model(codec.load(tmp_path), model)
    (tmp_path / "config.json").write_text(json.dumps(settings | {"mimi_config_name": "mimi.json"}))
    assert "mimi_config_name" in refused("info", tmp_path)


@pytest.mark.slow
def test_a_host_may_keep_its_weights_under_another_name(model, exports, tmp_path):
    stored = safetensors.numpy.load_file(exports / "transformers" / "model.safetensors")
    stored = {f"codec_model.{name}": value for name, value in stored.items()}
    safetensors.numpy.save_file(stored, tmp_path / "shard.safetensors")
    index = "transformers.safetensors.index.json"
    (tmp_path / index).write_text(json.dumps({"weight_map": dict.fromkeys(stored, "shard.safetensors")}))
    (tmp_path / "model.safetensors").write_text("another tool's weights")
    settings = json.loads((exports / "transformers" / "config.json").read_text())
    host = {"model_type": "csm", "codec_config": settings, "transformers_weights": index}
    (tmp_path / "config.json").write_text(json.dumps(host))
    assert_same_model(codec.load(tmp_path), model)


UNSUPPORTED = {
    "use_causal_conv": False, "pad_mode": "reflect", "trim_right_ratio": 0.5, "num_semantic_quantizers": 2,
    "hidden_act": "gelu_new", "norm_eps": 1e-6, "attention_bias": True, "upsample_groups": 1, "num_key_value_heads": 1,
    "head_dim": 4, "vector_quantization_hidden_dimension": 4, "frame_rate": 25, "_frame_rate": 25,
    "rope_parameters": {"rope_type": "yarn"}, "rope_scaling": {"type": "linear"}, "decoder_config": None,
}  # fmt: skip


@pytest.mark.parametrize("key", UNSUPPORTED)
def test_a_setting_that_is_not_implemented_is_refused_by_name(exports, tmp_path, key):
    with pytest.raises(codec.CodecError, match=f" has {key}="):
        codec.load(with_settings(exports, tmp_path, {key: UNSUPPORTED[key]}))


def test_a_mismatch_is_reported_under_the_files_own_names(exports, tmp_path):
    with pytest.raises(codec.CodecError, match=r"encoder_transformer\.layers\.0\.mlp\.fc1\.weight is \[32, 16\]"):
        codec.load(with_settings(exports, tmp_path, {"intermediate_size": 8}))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "target", "reason"),
    [
        (LIKE_24KHZ, "moshi", "of the family encodec. Use --to encodec"),
        (PLAIN, "encodec", "of the family mimi. Use --to moshi"),
        (variant(quantizer={"kind": "rvq"}), "moshi", "with the quantizer rvq"),
        (variant(loudness_scale=True), "transformers", "with a loudness scale"),
        (variant(quantizer={"codebook_dim": 16}), "transformers", "codebook_dim equals its latent_dim"),
    ],
)
def test_what_a_tool_cannot_express_is_not_written(tmp_path, refused, config, target, reason):
    source = random_model(config).save(tmp_path / "source")
    assert reason in refused("convert", source, tmp_path / "out", "--to", target)
    assert not (tmp_path / "out").exists()


def test_info_describes_a_mimi(exports, ok):
    described = ok("info", exports / "moshi.safetensors")
    assert "under moshi's names" in described and "4 codebooks of 32 x 8 (split)" in described


@pytest.mark.slow
def test_folding_the_weight_norm_keeps_the_audio_and_what_codes_mean(tmp_path, ok):
    model = random_model(TINY)
    ok("convert", model.save(tmp_path / "source"), tmp_path / "mimi.safetensors")
    folded, codes = codec.load(tmp_path / "mimi.safetensors"), model.encode(real_audio(TINY, 2000)).codes
    assert folded.config.norm == "none" and folded.fingerprint.codebooks == model.fingerprint.codebooks
    assert relative_error(folded.decode(codes), model.decode(codes)) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("name", ["moshi.safetensors", "transformers"])
def test_fine_tuning_takes_the_mimi_recipe_and_the_files_architecture(exports, name):
    config, _ = finetune.configure(str(exports / name), None, None, [], {})
    recipe = resolve("finetune_mimi")
    assert (config.model, config.optimizer, config.loss) == (PLAIN, recipe.optimizer, recipe.loss)
    assert config.distillation.teacher is None


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    """An export whose codebooks fit the latents of real audio."""
    config, folder = resolve("mimi_tiny", ["model.norm=none"]), tmp_path_factory.mktemp("fitted") / "transformers"
    transformers.write(state.averaged_model(config, state.initial(config, sampler())), folder)
    return folder


QUICK = ["mesh.data=1", "discriminator.start_step=null", "loss.mel=1", "loss.mel_windows=[64]"]


@pytest.mark.slow
def test_a_frozen_encoder_keeps_its_tokens_while_the_decoder_learns(fitted, tmp_path, ok):
    options = [*QUICK, "train.steps=4", "train.freeze=encoder", "optimizer.weight_decay=0.05"]
    ok("train", "mimi_tiny", *options, "--init", fitted, "--out", tmp_path / "run")
    source, tuned, audio = codec.load(fitted), codec.load(tmp_path / "run"), real_audio(TINY, 4000)
    assert tuned.fingerprint.codebooks == source.fingerprint.codebooks
    assert tuned.fingerprint.weights != source.fingerprint.weights
    np.testing.assert_array_equal(tuned.encode(audio).codes, source.encode(audio).codes)


@pytest.mark.slow
def test_the_first_update_moves_imported_codebooks_no_more_than_later_ones(fitted, tmp_path):
    stored = safetensors.numpy.load_file(fitted / "model.safetensors")
    for name, value in stored.items():
        if name.endswith(("cluster_usage", "embed_sum")):
            value *= 50_000
            value[:3] *= 1e-8
    safetensors.numpy.save_file(stored, tmp_path / "model.safetensors")
    (tmp_path / "config.json").symlink_to(fitted / "config.json")
    still = ["optimizer.learning_rate=1e-9", "quantizer.bandwidth_dropout=false", "loss.balancer=false"]
    config, begin = finetune.configure(str(tmp_path), None, "mimi_tiny", [*QUICK, *still], {})
    step, moves = Step(config, meshes.mesh_for(config), Phase.RECONSTRUCTION), []

    def centroids(current):
        return np.concatenate([part["centroids"] for part in current.quantizer["codebook"].values()])

    clips = ClipSampler(sources.index(str(SAMPLE)).recordings, config)
    current = state.initial(config, clips, begin)
    for number in range(1, 11):
        before = centroids(current)
        current, metrics = take(step, current, number, clips.batch(number, range(config.train.batch_size)))
        moves.append(np.linalg.norm(centroids(current) - before))
        assert metrics["codebook/replaced"] == 0
    assert 0 < moves[0] <= max(moves[1:]) and moves[0] < 1.5 * np.median(moves[1:])
