"""Codes depend on the audio alone: not on length, windows, batching or padding."""

import logging
from functools import cache, partial

import jax
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import codec
from codec.audio.reading import fit
from codec.bitstream.encoded import segment_frames
from codec.inference import offline, windows
from codec.module import Encoder
from tests.support.cases import ARCHITECTURES, LIKE_24KHZ, LIKE_48KHZ, random_model, real_audio, relative_error, variant

slow = pytest.mark.slow
MODELS = ARCHITECTURES | {
    "reflecting both ways": variant(ARCHITECTURES["causal"], causal=False, residual_layers=2, dilation_base=3),
    "scaled": variant(ARCHITECTURES["causal"], loudness_scale=True, trim_right=0.5),
}


def assert_same_codes(actual, expected):
    """But for near-ties."""
    assert actual.shape == expected.shape
    assert (actual != expected).any(-2).sum() <= expected[..., 0, :].size // 200


@cache
def in_one_pass(model, length):
    """The Flax module on exactly this length, with no window and no mask."""

    def parts(module, audio):
        codes, scale = module.encode(audio, model.bandwidths[-1])
        return codes.mT, module.decode(codes, scale)[:, :length].mT

    audio = real_audio(model.config, length)
    return audio, *jax.device_get(
        jax.jit(lambda *given: model.module.apply(*given, method=parts))(model.variables, audio.mT)
    )


@pytest.mark.parametrize("name", [pytest.param(name, marks=() if name in ARCHITECTURES else slow) for name in MODELS])
@pytest.mark.parametrize("length", [20_011, pytest.param(47, marks=slow)])
def test_windows_and_masks_give_the_result_of_one_pass(name, length):
    model = random_model(MODELS[name])
    audio, codes, decoded = in_one_pass(model, length)
    encoded = model.encode(audio, model.bandwidths[-1])
    assert_same_codes(encoded.codes, codes)
    assert length < 100 or len(np.unique(codes)) > 8
    assert (
        np.abs(model.decode(codec.Encoded(codes, length, encoded.scales)) - decoded).max()
        < 1e-4 * np.abs(decoded).max()
    )


@cache
def one_window(model):
    """The encoder's own module over all of the audio at once. A mask gives the length, so it compiles once."""
    return jax.jit(partial(Encoder(model.config).apply, {"params": model.variables["params"]["encoder"]}))


@pytest.mark.parametrize("name", ["reflecting both ways", *(pytest.param(n, marks=slow) for n in ("causal", "plain"))])
@given(length=st.integers(1, 9000), cuts=st.lists(st.integers(0, 9000), max_size=5))
@example(length=8995, cuts=[1, 4000])
def test_any_length_in_any_blocks_has_the_latents_of_one_window(name, length, cuts):
    model = random_model(MODELS[name])
    audio, engine = real_audio(model.config, length)[0].T, model.engine
    windowed = np.concatenate(list(engine.encoder(None).chunks(np.split(audio, sorted(cuts)))))
    whole = np.asarray(one_window(model)(fit(audio, 9000)[None], np.array([length], np.int32)))
    np.testing.assert_allclose(windowed, whole[0, : model.config.frames(length)], atol=1e-5 * np.abs(windowed).max())


@pytest.mark.parametrize(
    "config",
    [MODELS["causal"], pytest.param(MODELS["stereo"], marks=slow), LIKE_48KHZ],
    ids=["causal", "group norm", "segments"],
)
@settings(max_examples=6)
@given(lengths=st.lists(st.integers(1, 700), min_size=5, max_size=9))
@example(lengths=[6000, 4000, 1, 319, 321])
def test_each_clip_of_a_batch_gets_what_it_gets_alone(config, lengths):
    model = random_model(config)
    clips = [real_audio(config, length, 2)[1] * (1 + index) for index, length in enumerate(lengths)]
    together = model.encode(clips)
    for clip, encoded, decoded in zip(clips, together, model.decode(together), strict=True):
        alone = model.encode(clip)
        assert_same_codes(encoded.codes, alone.codes)
        np.testing.assert_array_equal(encoded.scales, alone.scales)
        assert decoded.shape == clip.shape and relative_error(decoded, model.decode(encoded)) < 1e-4


@pytest.mark.parametrize("length", [1, 319, 320, 321, 480, 32000, 53760])
def test_the_same_length_comes_back(length):
    model = random_model(LIKE_24KHZ)
    encoded = model.encode(real_audio(LIKE_24KHZ, length)[0])
    assert encoded.codes.shape == (8, -(-length // 320))
    assert model.decode(encoded).shape == (1, length)


def test_frames_are_counted_in_integers():
    model = random_model(variant(LIKE_24KHZ, sample_rate=22050, bandwidths=()))
    assert list(segment_frames(model.config, 60 * 22050)) == [4135]
    assert list(segment_frames(LIKE_24KHZ, 53760)) == [168]


@pytest.mark.parametrize("length", [47520, 47521, 47840, 48000, 95360])
def test_segments_that_end_inside_the_overlap_decode(length):
    model = random_model(LIKE_48KHZ)
    encoded = model.encode(audio := real_audio(LIKE_48KHZ, length)[0])
    decoded = model.decode(encoded)
    assert decoded.shape == audio.shape and np.isfinite(decoded).all()
    assert len(encoded.scales) == -(-length // 47520)


@pytest.mark.parametrize("config", [LIKE_24KHZ, MODELS["scaled"], LIKE_48KHZ], ids=["causal", "scaled", "segments"])
@pytest.mark.parametrize("seconds", [1, 7])
def test_thirty_seconds_in_chunks_have_the_codes_of_one_call(config, seconds):
    model, audio = random_model(config), real_audio(config, 30 * config.sample_rate)[0]
    expected, size = model.encode(audio), seconds * config.sample_rate
    blocks = np.split(np.ascontiguousarray(audio.T), range(size, audio.shape[1], size))
    segments = [(scale, list(codes)) for scale, codes in offline.encode(model.engine, blocks, len(expected.codes))]
    assert_same_codes(np.concatenate([block for _, codes in segments for block in codes]).T, expected.codes)
    if config.loudness_scale:
        np.testing.assert_allclose([scale for scale, _ in segments], expected.scales, rtol=1e-6)


def test_stereo_that_cancels_in_mono_stays_audible():
    left = real_audio(LIKE_48KHZ, 9000)[0, 0]
    model = random_model(LIKE_48KHZ)
    opposed, alike = (model.encode(np.stack([left, sign * left])) for sign in (-1, 1))
    assert opposed.scales == pytest.approx(alike.scales) == [np.sqrt(np.mean(left**2))]
    assert model.decode(opposed).std() > 0.1 * model.decode(alike).std()


def test_latents_quantize_to_the_codes():
    model, audio = random_model(MODELS["causal"]), real_audio(MODELS["causal"], 6001, 2)
    latents = model.latents(audio)
    assert latents.shape == (2, 8, 601)
    assert_same_codes(codes := model.quantize(latents, 12.8), model.encode(audio, 12.8).codes)
    centroids = model.variables["codebook"]["quantizer"]["centroids"]
    np.testing.assert_allclose(model.dequantize(codes)[1, :, 5], centroids[range(4), codes[1, :, 5]].sum(0), atol=1e-6)
    assert model.quantize(latents[0]).shape == (2, 601) and model.decode(codes).shape == (2, 1, 6010)


@pytest.mark.slow
def test_200_lengths_cause_at_most_12_compilations(caplog):
    model = random_model(variant(LIKE_24KHZ, latent_dim=3, lstm_layers=0, residual_layers=0))
    lengths = np.unique(np.geomspace(1000, 400_000, 200).astype(int))
    clips = [real_audio(model.config, int(length))[0] for length in lengths]
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        for clip in clips:
            model.decode(model.encode(clip))
        alone = caplog.text.count("Compiling ")
        model.decode(model.encode(clips))
    print(f"{alone} compilations one by one, {caplog.text.count('Compiling ')} with a batch as well")
    assert len(clips) == 200 and 0 < caplog.text.count("Compiling ") <= 12


def test_a_norm_over_the_whole_input_has_a_stated_limit():
    with pytest.raises(codec.CodecError, match="limited to 873 s"):
        random_model(MODELS["stereo"]).encode(np.zeros((2, windows.MAX_WHOLE_SAMPLES + 12), np.float32))


SILENCE = np.zeros((1, 700), np.float32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.encode(SILENCE, 5), "no bandwidth of 5 kbps. Choose from 1.5, 3, 6"),
        (lambda model: model.encode(SILENCE.T), r"not \[700, 1\]"),
        (lambda model: model.encode(SILENCE[0]), r"must be \[channels, samples\]"),
        (lambda model: model.encode(SILENCE.astype(np.int16)), "floating point"),
        (lambda model: model.encode(SILENCE * np.nan), "NaN"),
        (lambda model: model.encode(SILENCE[:, :0]), "no samples"),
        (lambda model: model.decode(np.array([[3, 1024]])), "code 1024 is outside the codebook"),
        (lambda model: model.dequantize(np.array([[-1]])), "code -1 is outside the codebook"),
        (lambda model: model.decode(np.zeros((9, 4), int)), "at most 8 codebooks"),
        (lambda model: model.decode(codec.Encoded(np.zeros((2, 4), int), 700)), "needs 3 frames"),
        (lambda _: random_model(LIKE_48KHZ).decode(codec.Encoded(np.zeros((2, 4), int), 10**15)), "is far from"),
        (lambda model: model.quantize(np.zeros((5, 4))), "Latents must be"),
        (lambda _: random_model(LIKE_48KHZ).decode(np.zeros((2, 4), int)), "needs an Encoded"),
    ],
)
def test_a_wrong_call_says_what_is_right(call, message):
    with pytest.raises(codec.CodecError, match=message):
        call(random_model(LIKE_24KHZ))


def test_codes_without_frames_give_empty_audio():
    model, empty, codes = random_model(LIKE_24KHZ), np.zeros((8, 0), int), np.zeros((8, 3), int)
    assert model.decode(empty).shape == model.decode(codec.Encoded(empty, 0)).shape == (1, 0)
    assert model.decoder_stream().push(np.zeros((8, 0))).shape == (1, 0)
    assert model.decode(np.stack([empty, empty])).shape == (2, 1, 0)
    first, second = model.decode([empty, codes])
    assert first.shape == (1, 0) and np.array_equal(second, model.decode(codes))
    assert random_model(LIKE_48KHZ).decode(codec.Encoded(empty, 0)).shape == (2, 0)


def test_the_four_axes_of_transformers_codes_are_decoded():
    model, codes = random_model(LIKE_24KHZ), np.random.default_rng(0).integers(1024, size=(1, 2, 4, 3))
    for call in (model.decode, model.dequantize, lambda codes: model.decode(codec.Encoded(codes, 900))):
        np.testing.assert_array_equal(call(codes), call(codes[0]), strict=True)
    assert model.decoder_stream().push(codes).shape == (2, 1, 0)
    with pytest.raises(codec.CodecError, match=r"not \[2, 1, 4, 3\]"):
        model.decode(codes.swapaxes(0, 1))


def test_codes_whose_axes_seem_swapped_give_a_warning():
    model, codes = random_model(LIKE_24KHZ), np.zeros((5, 8), int)
    for call in (model.decode, model.dequantize, lambda codes: model.decoder_stream().push(codes[:, :4])):
        with pytest.warns(codec.errors.CodecWarning, match="5 codebooks of . frames, but their axes may be swapped"):
            call(codes)
    for unsuspected in (codes.T, codes[:4], codes[:, :7], codec.Encoded(codes, 8 * 320)):
        model.decode(unsuspected)
    with pytest.raises(codec.CodecError, match="Swap the last two axes"):
        model.decode(np.zeros((20, 8), int))


def test_a_model_that_is_in_use_also_codes_inside_a_users_mesh():
    model = random_model(MODELS["causal"])
    codes = model.encode(audio := real_audio(model.config, 200)).codes
    with jax.set_mesh(jax.make_mesh((2,), ("rows",))):
        np.testing.assert_array_equal(model.encode(audio).codes, codes)


def test_tracing_a_models_methods_points_to_its_module_and_does_no_harm():
    shared = random_model(LIKE_24KHZ)
    model, codes = codec.Model(shared.config, shared.variables), np.zeros((8, 3), int)
    for call in (
        lambda: jax.jit(model.encode)(SILENCE),
        lambda: jax.jit(model.encode)(SILENCE, 6.0),
        lambda: jax.vmap(model.decode)(codes[None]),
        lambda: jax.grad(lambda audio: model.latents(audio).sum())(SILENCE),
        lambda: jax.jit(model.quantize)(np.zeros((8, 3))),
    ):
        with pytest.raises(codec.CodecError, match=r"cannot be traced here.*model\.module\.apply"):
            call()
    np.testing.assert_array_equal(model.encode(SILENCE).codes, shared.encode(SILENCE).codes)
