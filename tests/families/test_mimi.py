"""Mimi's attention, and coding with several layers that have a state."""

import tarfile
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import codec
from codec import extend
from codec.config import resolve, resolve_model
from codec.families.mimi.model import MimiConfig
from codec.module import variable_shapes
from codec.nn import attention
from codec.nn.attention import TransformerLayer
from codec.nn.kernels import platforms
from codec.nn.kernels.convolution import conv1d
from codec.nn.lstm import LSTM
from tests.support.cases import on_platform, random_model, real_audio, relative_error
from tests.support.paths import STORED

SMALL = MimiConfig(
    sample_rate=8000, filters=2, strides=(5,), residual_layers=0, latent_dim=8, transformer_layers=2, heads=2,
    mlp_dim=8, attention_window=7, codebooks=3, codebook_size=16, bandwidths=(), quantizer={"codebook_dim": 4},
)  # fmt: skip


class ManyRates(extend.Family):
    """Recurrent layers at three rates, among convolutions that look back and ahead."""

    @property
    def hop(self):
        return 12

    def encoder_layers(self):
        return [
            extend.Conv(4, 4, 2, causal=False, name="first"),
            LSTM(1, name="fast"),
            extend.Conv(4, 6, 3, causal=False, name="second"),
            TransformerLayer(2, 4, 9, name="middle"),
            extend.Conv(self.latent_dim, 6, 2, name="third"),
            LSTM(1, name="slow"),
        ]

    def decoder_layers(self):
        return [
            TransformerLayer(2, 4, 9, name="slow"),
            extend.Upsample(4, 3, causal=False, name="first"),
            LSTM(1, name="fast"),
            extend.Upsample(self.channels, 4, name="second"),
        ]


def speech(config, samples):
    """Loud enough that a random model's codes vary."""
    return 20 * real_audio(config, samples)


@cache
def one_pass(config, samples):
    """The latents, the codes and the decoded audio, from the module, which knows no windows."""
    model = random_model(config)

    @jax.jit
    def run(variables, audio):
        codes, _ = model.module.apply(variables, audio, method="encode")
        latents = model.module.apply(variables, audio, method="latents")
        return latents, codes, model.module.apply(variables, codes, method="decode")[:, :samples]

    return [np.asarray(part[0]).T for part in run(model.variables, speech(config, samples).mT)]


def streamed(stream, whole, cuts):
    return np.concatenate([*map(stream.push, np.split(whole, sorted(cuts), axis=-1)), stream.flush()], axis=-1)


@pytest.mark.slow
def test_the_preset_has_the_released_models_size_and_rates():
    config = resolve_model("mimi").model_copy(update={"norm": "none"})
    assert config == MimiConfig()
    assert sum(leaf.size for leaf in jax.tree.leaves(variable_shapes(config)["params"])) == 79_308_609
    assert (config.hop, config.frame_rate, config.codebooks_at(1.1), config.codebooks_at(None)) == (1920, 12.5, 8, 32)


def test_heads_that_do_not_fit_the_width_are_refused():
    with pytest.raises(codec.CodecError, match=r"heads=3 .* a multiple of 6"):
        resolve("mimi_tiny", ["model.heads=3"])


@pytest.mark.parametrize(("steps", "earlier", "window"), [(5, 0, 1), (3, 6, 7), (301, 0, 250), (600, 299, 300)])
def test_attention_in_blocks_is_attention_to_the_window(steps, earlier, window):
    queries, keys, values = np.random.default_rng(0).standard_normal((3, 1, 2, earlier + steps, 4), np.float32)
    queries, first, expected = queries[:, :, earlier:], -(earlier // 2), []
    for step in range(steps):
        seen = slice(earlier + max(first, step - window + 1), earlier + step + 1)
        weights = np.exp(queries[:, :, step : step + 1] @ keys[:, :, seen].mT / 2)
        expected.append(weights / weights.sum(-1, keepdims=True) @ values[:, :, seen])
    attended = jax.jit(attention.attend, static_argnums=3)(queries, keys, values, window, jnp.int32(first))
    assert relative_error(attended, np.concatenate(expected, axis=2)) < 1e-6


def test_the_cost_of_attention_is_linear_in_the_length():
    def flops(steps):
        x = jax.ShapeDtypeStruct((1, 1, steps, 4), jnp.float32)
        return jax.jit(lambda x: attention.attend(x, x, x, 250, jnp.int32(0))).lower(x).cost_analysis()["flops"]

    assert flops(25_600) < 10.1 * flops(2_560)


@pytest.mark.parametrize("start", [0, 25 * 3600 * 24, 2**32 - 100], ids=["start", "day", "overflow"])
def test_rotations_depend_on_the_distance_alone_at_any_position(start):
    x = np.random.default_rng(0).standard_normal((250, 64), np.float32)
    turned = (x[:, :32] + 1j * x[:, 32:]) * np.exp(1j * np.arange(250)[:, None] * 10000 ** (-np.arange(32) / 32))
    rotated = jax.jit(attention.rotate, static_argnums=2)(x, jnp.asarray((start + np.arange(250)).astype("u4")), 1e4)
    assert relative_error(rotated @ rotated.T, (turned @ turned.conj().T).real) < 1e-6


MANY_RATES = ManyRates(sample_rate=8000, latent_dim=4, codebooks=2, codebook_size=16, bandwidths=())
SLOW = pytest.mark.slow


@pytest.mark.parametrize("platform", ["cpu", pytest.param("gpu", marks=SLOW)])
@pytest.mark.parametrize("config", [SMALL, pytest.param(MANY_RATES, marks=SLOW)], ids=["mimi", "many_rates"])
def test_windows_give_the_result_of_one_pass(config, platform):
    samples = 630 * config.hop - 7
    model, audio = on_platform(platform, random_model(config)), speech(config, samples)[0]
    latents, codes, decoded = one_pass(config, samples)
    with platforms.forcing(platform):
        np.testing.assert_allclose(model.latents(audio), latents, atol=1e-4 * latents.std())
        np.testing.assert_allclose(model.decode(codec.Encoded(codes, samples)), decoded, atol=1e-4 * decoded.std())


@SLOW
@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_each_clip_of_an_unequal_batch_gets_its_own_result_and_length(platform):
    model = on_platform(platform, random_model(SMALL))
    clips = [speech(SMALL, samples)[0] for samples in (1, 9, 10, 481, 2555, 3001, 4444)]
    with platforms.forcing(platform):
        encoded = model.encode(clips)
        for clip, codes, decoded in zip(clips, encoded, model.decode(encoded), strict=True):
            np.testing.assert_array_equal(codes.codes, model.encode(clip).codes)
            assert decoded.shape == clip.shape and relative_error(decoded, model.decode(codes)) < 1e-5


@SLOW
def test_a_partial_last_frame_is_completed_with_silence():
    model, audio = random_model(SMALL), speech(SMALL, 93)[0]
    np.testing.assert_array_equal(model.latents(audio), model.latents(np.pad(audio, ((0, 0), (0, 7)))))


@SLOW
@settings(max_examples=20)
@given(length=st.integers(1, 2500), cuts=st.lists(st.integers(0, 2500), max_size=8))
def test_any_chunking_of_a_stream_gives_the_offline_result(length, cuts):
    model, audio = random_model(SMALL), speech(SMALL, length)[0]
    codes = model.encode(audio).codes
    np.testing.assert_array_equal(streamed(model.encoder_stream(), audio, cuts), codes)
    heard = streamed(model.decoder_stream(), codes, [cut // SMALL.hop for cut in cuts])
    assert relative_error(heard, model.decode(codes)) < 1e-5


def test_the_pure_step_scans_past_the_window_with_a_state_of_fixed_size():
    model, samples = random_model(SMALL), 630 * SMALL.hop - 7
    _, codes, decoded = one_pass(SMALL, samples)

    @jax.jit
    def scanned(step, frames):
        state, first = step(None, frames[0])
        return jnp.concatenate([first[None], jax.lax.scan(step, state, frames[1:])[1]])

    frames = speech(SMALL, 40 * SMALL.hop)[0].reshape(40, 1, -1)
    streamed_codes = scanned(model.encoder_stream().step, frames)
    assert len(np.unique(codes[:, :40], axis=1).T) > 5
    np.testing.assert_array_equal(streamed_codes[..., 0].T, codes[:, :40])
    heard = scanned(model.decoder_stream().step, streamed_codes)
    assert relative_error(heard.ravel(), decoded[0, : 40 * SMALL.hop]) < 1e-5


def test_a_stored_model_still_reads_and_writes_its_stored_file(tmp_path):
    with tarfile.open(STORED / "mimi-1.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    model, expected = codec.load(tmp_path / "model"), np.load(tmp_path / "decoded.npy")
    for data in ((tmp_path / "clip.ecdc").read_bytes(), model.compress(np.load(tmp_path / "clip.npy"))):
        np.testing.assert_allclose(model.decompress(data), expected, atol=1e-4 * expected.std())


def test_a_streams_product_with_a_large_kernel_is_the_convolution():
    random = np.random.default_rng(0)
    x, kernel = (random.standard_normal(shape, np.float32) for shape in ((2, 12, 512), (4, 512, 520)))
    convolve = jax.jit(conv1d, static_argnums=(2, 3, 4, 5))
    for stride, dilation in ((2, 1), (1, 3)):
        product, plain = (convolve(x, kernel, stride, dilation, (0, 0), streaming) for streaming in (True, False))
        assert relative_error(product, plain) < 1e-5
