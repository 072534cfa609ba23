"""A model whose decoder was chosen apart is stored, described, and exported rightly or not at all."""

import json

import numpy as np
import pytest
import yaml
from huggingface_hub import ModelCard

import codec
from codec.families.encodec import tensors
from tests.support import torch_files
from tests.support.cases import ARCHITECTURES, assert_identical, random_model, relative_error
from tests.support.dac_models import SMALL as DAC
from tests.support.onnx_exports import CONFIGS, with_decoder

ENCODEC, MIMI = ARCHITECTURES["causal"], CONFIGS["mimi"]
OWN_FORMATS = [(ENCODEC, "encodec"), (DAC, "dac"), (MIMI, "moshi")]


def spectral_decoder(config):
    return with_decoder(config, family="spectral", stride=config.hop, width=4)


def at_twice_the_rate(config):
    return with_decoder(config, sample_rate=2 * config.sample_rate, strides=[2, *config.strides])


@pytest.fixture
def saved(tmp_path):
    return lambda config: random_model(config).save(tmp_path / "source")


@pytest.mark.parametrize("name", ["mimi_to_spectral", "wideband", "other_ends"])
def test_a_native_folder_keeps_the_decoder(saved, name):
    loaded = codec.load(saved(CONFIGS[name]))
    assert loaded.config == CONFIGS[name]
    assert_identical(loaded.variables, random_model(CONFIGS[name]).variables)


def test_info_and_the_card_name_both_halves_and_both_rates(saved, ok):
    card = ModelCard.load((source := saved(CONFIGS["wideband"])) / "README.md")
    for text in (ok("info", source), card.text):
        assert "8000 Hz in and 12000 Hz out" in text
        assert "the encoder of spectral (" in text and "the decoder of encodec (causal, 2 filters" in text
    assert "family spectral, with a decoder of the family encodec" in card.text
    assert card.data.tags[-2:] == ["spectral", "encodec"]


@pytest.mark.parametrize(("config", "own"), OWN_FORMATS, ids=[own for _, own in OWN_FORMATS])
@pytest.mark.parametrize(
    ("change", "reason"),
    [(spectral_decoder, "with a decoder of the family spectral"), (at_twice_the_rate, "has a higher sample rate")],
)
def test_no_pytorch_tool_takes_another_family_or_rate(saved, refused, tmp_path, config, own, change, reason):
    source = saved(change(config))
    for target in (own, "transformers"):
        assert f"{reason}. Use --to onnx or --to native." in refused(
            "convert", source, tmp_path / "out", "--to", target
        )
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize(
    ("config", "target", "reason"),
    [
        (with_decoder(ENCODEC, output_tanh=True), "transformers", "that ends in tanh. Use --to encodec"),
        (with_decoder(ENCODEC, padding="zero"), "transformers", "whose decoder differs from its encoder"),
        (with_decoder(MIMI, attention_window=3), "transformers", "whose decoder differs from its encoder"),
        (with_decoder(MIMI, rope_base=100), "moshi", "whose decoder differs from its encoder"),
    ],
)
def test_a_decoders_own_key_is_refused_although_no_shape_shows_it(saved, refused, tmp_path, config, target, reason):
    assert reason in refused("convert", saved(config), tmp_path / "out", "--to", target)


@pytest.mark.parametrize(
    ("config", "target"),
    [
        (CONFIGS["other_ends"], "transformers"),
        (CONFIGS["other_ends"], "encodec"),
        (with_decoder(DAC, decoder_width=8, decoder_strides=[10]), "dac"),
        (with_decoder(DAC, decoder_width=8, strides=[10]), "transformers"),
    ],
)
def test_a_decoders_own_keys_are_exported_where_the_tool_has_them(saved, ok, tmp_path, config, target):
    ok("convert", saved(config), out := tmp_path / "out", "--to", target)
    codes = np.random.default_rng(0).integers(config.codebook_size, size=(2, 9))
    assert relative_error(codec.load(out).decode(codes), random_model(config).decode(codes)) < 1e-5
    if (config.family, target) == ("dac", "transformers"):  # Our own reader goes by the shapes, and theirs by these.
        settings = json.loads((out / "config.json").read_text())
        assert (settings["decoder_hidden_size"], settings["upsampling_ratios"]) == (8, [10])


def test_a_preset_with_another_decoder_is_not_taken_for_a_checkpoint(tmp_path, refused):
    (preset := tmp_path / "a.yaml").write_text(
        yaml.safe_dump({"model": spectral_decoder(ENCODEC).model_dump(mode="json")})
    )
    path = torch_files.save(tmp_path / "w.th", tensors.to_torch(ENCODEC, random_model(ENCODEC).variables))
    assert "describes a model with a decoder of the family spectral" in refused("info", path, "--preset", preset)
