"""What holds for every registered family and quantizer. A new one is tested here by being registered."""

import warnings
from functools import cache

import jax
import numpy as np
import pytest

import codec
import tests.support.extensions  # noqa: F401
from codec.config import Config, preset_names, resolve, validate
from codec.config.registry import FAMILIES, QUANTIZERS
from codec.files import read_rows
from codec.module import initial_variables
from codec.training.codec import state
from codec.training.codec.phases import Phase
from codec.training.codec.task import build_step
from codec.training.layout import meshes
from parallel.mesh import to_host
from tests.support.cases import assert_close, assert_identical, real_audio, relative_error, write_corpus
from tests.support.layouts import sampler, take

pytestmark = pytest.mark.slow

CODES = {"sample_rate": 8000, "latent_dim": 8, "codebooks": 4, "codebook_size": 32}
SMALL = {
    "encodec": {"filters": 2, "strides": [20], "lstm_layers": 1, "residual_layers": 0},
    "spectral": {"stride": 20, "width": 16},
    "source_filter": {"family": "spectral", "stride": 20, "width": 16, "waveform_hz": 2000},
}
"""A family that is not listed takes the preset FAMILY_tiny if there is one, and else its own defaults."""
PAIRS = [(family, "rvq") for family in (*FAMILIES.names(), "source_filter")]
PAIRS += [("encodec", quantizer) for quantizer in QUANTIZERS.names() if quantizer != "rvq"]


@pytest.fixture(params=PAIRS, ids="-".join)
def pair(request):
    return request.param


def config_of(pair, **changes):
    family, quantizer = pair
    values = resolve("tiny").model_dump()
    if f"{family}_tiny" in preset_names():
        model = resolve(f"{family}_tiny").model
    else:
        keys = {"family": family, "quantizer": {"kind": quantizer}, "bandwidths": [], **CODES, **SMALL.get(family, {})}
        model = validate(Config, {"model": keys}).model
    values["model"] = model.with_codebook_counts([1, 2, model.codebooks]).model_dump()
    values["discriminator"] |= {"windows": [64], "filters": 2}
    if family == "source_filter":
        values["discriminator"] |= {"windows": [], "extra": [{"kind": "magnitude", "window": 64, "filters": 2}]}
    values["loss"]["mel_windows"] = [64]
    values["quantizer"]["dropout_by_example"] = True
    values["mesh"]["data"] = 1
    return validate(Config, {name: keys | changes.get(name, {}) for name, keys in values.items()})


@cache
def model_of(pair):
    """Untrained, but with the quantizer fitted to real audio, so that its codes vary."""
    config = config_of(pair)
    model = state.averaged_model(config, state.initial(config, sampler()))
    assert len(np.unique(model.encode(audio_for(model, 400)).codes[0])) > 4
    return model


def audio_for(model, frames):
    return 8 * real_audio(model.config, frames * model.config.hop - 7)[0]


def assert_same_codes(actual, expected):
    """But for near-ties, of which these clips may hold one."""
    assert actual.shape == expected.shape and (actual != expected).any(0).sum() <= 1


@jax.enable_x64(True)
def test_every_layout_takes_the_same_five_steps(pair):
    def five_steps(**mesh):
        config = config_of(pair, mesh=mesh, train={"precision": "float64"})
        step = build_step(config, meshes.mesh_for(config), Phase.ADVERSARIAL)
        current = take(step, first, 1)[0]
        for number in range(1, 6):
            current, metrics = take(step, current, number)
        return to_host((step.gather(current), metrics))

    with jax.enable_x64(False):
        first = state.initial(config_of(pair), sampler())
    first = jax.tree.map(lambda x: x.astype(float) if x.dtype.kind == "f" else x, first)
    alone, divided = five_steps(), five_steps(data=2, stages=2, microbatches=2)
    assert_close(divided, alone, 1e-5)
    moved = jax.tree.map(lambda new, old: (new != old).any(), alone[0].generator, first.generator)
    assert all(jax.tree.leaves(moved)) and alone[1]["train/skipped"] == 0


def test_windows_give_the_result_of_one_pass(pair):
    model = model_of(pair)
    audio = audio_for(model, 1000)
    encoded = model.encode(audio, model.bandwidths[-1])
    codes, _ = model.module.apply(model.variables, audio.T[None], model.bandwidths[-1], method="encode")
    assert_same_codes(encoded.codes, np.asarray(codes[0]).T)
    whole = model.module.apply(model.variables, encoded.codes.T[None], method="decode")[0, : audio.shape[1]]
    assert relative_error(model.decode(encoded), whole.T) < 1e-5


def test_decoding_gives_what_training_sees_at_each_bandwidth(pair):
    model = model_of(pair)
    audio = audio_for(model, 40)
    finest = model.encode(audio, model.bandwidths[-1]).codes
    for bandwidth in model.bandwidths[:2]:
        encoded = model.encode(audio, bandwidth)
        np.testing.assert_array_equal(encoded.codes, finest[: model.config.codebooks_at(bandwidth)])
        trained_on = jax.jit(model.module.apply, static_argnums=2)(model.variables, audio.T[None], bandwidth)
        assert relative_error(model.decode(encoded), trained_on[0].T) < 1e-5


def test_a_clip_gets_the_same_codes_in_any_batch(pair):
    model = model_of(pair)
    clips = [audio_for(model, frames)[:, frames:] for frames in (3, 17, 40, 41, 100, 250)]
    for together, clip in zip(model.encode(clips), clips, strict=True):
        assert_same_codes(together.codes, model.encode(clip).codes)


def test_a_stream_gives_the_offline_result_or_is_refused(pair):
    model = model_of(pair)
    if any(layer.reach[1] > layer.held_steps or layer.spans_input for layer in model.config.encoder_layers()):
        with pytest.raises(codec.CodecError, match="cannot stream"):
            model.encoder_stream()
        return
    audio, encoder, decoder = audio_for(model, 30), model.encoder_stream(), model.decoder_stream()
    codes = np.concatenate([*map(encoder.push, np.array_split(audio, 23, axis=-1)), encoder.flush()], axis=-1)
    assert_same_codes(codes, model.encode(audio).codes)
    heard = np.concatenate([*map(decoder.push, np.array_split(codes, 11, axis=-1)), decoder.flush()], axis=-1)
    assert relative_error(heard, model.decode(codes)) < 1e-5


def test_a_saved_model_loads_and_reads_the_originals_files(pair, tmp_path):
    model = model_of(pair)
    loaded, audio = codec.load(model.save(tmp_path / "model")), audio_for(model, 40)
    assert loaded.config == model.config
    assert_identical(loaded.variables, model.variables)
    with warnings.catch_warnings(action="error"):
        np.testing.assert_array_equal(loaded.decompress(model.compress(audio)), model.decode(model.encode(audio)))

    other = codec.Model(model.config, jax.jit(initial_variables, static_argnums=0)(model.config, jax.random.key(1)))
    with pytest.raises(codec.CodecError, match="another model"):
        other.decompress(model.compress(audio))


def test_tokens_are_the_models_codes(pair, tmp_path, ok):
    model, corpus = model_of(pair), write_corpus(tmp_path / "audio", ["a.wav", "b.wav"])
    ok("tokenize", corpus, tmp_path / "tokens", "-m", model.save(tmp_path / "model"))
    assert len(read_rows(tmp_path / "tokens" / "index.jsonl")) == 2
    for name, stored in zip("ab", sorted((tmp_path / "tokens").rglob("*.npy")), strict=True):
        audio = codec.read_audio(corpus / f"{name}.wav", model.sample_rate, model.channels)
        assert_same_codes(np.load(stored), model.encode(audio).codes)
    assert "fingerprint" in ok("info", tmp_path / "model")
