"""From latents back to audio, with no codes in between."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import codec
from codec.module import apply_quantizer
from tests.support.cases import real_audio, relative_error
from tests.support.onnx_exports import model_named


@pytest.mark.parametrize("name", ["causal", "mimi", "overlapping"])
def test_dequantized_codes_decode_as_the_codes_do_at_any_length(name):
    model = model_named(name)
    for samples in (1, 215, 404, 60_001):
        encoded = model.encode(8 * real_audio(model.config, samples, 2))
        audio = model.decode_latents(model.dequantize(encoded.codes), dequantized=True)
        assert samples <= audio.shape[-1] < samples + model.config.hop
        assert relative_error(audio[..., :samples], model.decode(encoded)) < 1e-5


def test_the_encoders_latents_go_through_the_quantizers_projections():
    model = model_named("mimi")
    clips = [8 * real_audio(model.config, frames * model.config.hop)[0] for frames in (3, 9)]
    latents, weights = model.latents(clips), model.variables["params"]["quantizer"]
    parts = ("semantic", "acoustic")
    projection = sum(
        weights[f"project_in_{part}"]["kernel"] @ weights[f"project_out_{part}"]["kernel"] for part in parts
    )
    for audio, own, clip in zip(model.decode_latents(latents), latents, clips, strict=True):
        assert audio.shape == clip.shape
        assert relative_error(audio, model.decode_latents(projection.T @ own, dequantized=True)) < 1e-5


@pytest.mark.parametrize("name", ["dac", "spectral_stereo_fsq"])
def test_unrounded_values_are_those_that_training_takes_its_gradient_through(name):
    model = model_named(name)
    latents = np.random.default_rng(0).standard_normal((1, 5, model.config.latent_dim), np.float32)

    def slope(method, *arguments):
        def call(x):
            return jax.tree.leaves(apply_quantizer(model.config, model.variables, method, x, *arguments))[0]

        return jax.jit(lambda x: jax.jvp(call, (x,), (x,))[1])(latents)

    assert relative_error(slope("unrounded"), slope("quantize", jnp.array([model.config.codebooks]))) < 1e-5


def test_latents_that_fit_no_audio_are_refused():
    model = model_named("causal")
    assert model.decode_latents(np.zeros((8, 0))).shape == (1, 0)
    for latents, cause in [(np.zeros((5, 8)), "Swap"), (np.full((8, 2), np.nan), "NaN"), (np.zeros(8), "8, frames")]:
        with pytest.raises(codec.CodecError, match=cause):
            model.decode_latents(latents)
