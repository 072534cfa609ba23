"""The discriminator of compressed magnitudes."""

import jax
import numpy as np
import optax
import pytest

from codec.config import resolve_model
from codec.discriminators.magnitude import MagnitudeDiscriminator
from codec.losses import adversarial
from tests.support.cases import real_audio


def test_it_soon_notices_a_faint_hiss_in_clips_that_it_has_not_heard():
    clips = jax.numpy.asarray(real_audio(resolve_model("speech_quick"), 2048, batch=32)).swapaxes(1, 2)
    hissing = clips + 2e-3 * np.random.default_rng(0).standard_normal(clips.shape, np.float32)
    network, optimizer = MagnitudeDiscriminator(128, filters=8), optax.adam(4e-3)

    def loss(params, rows):
        return adversarial.least_squares(*(network.apply(params, audio[rows])[0] for audio in (hissing, clips)))

    def step(_, state):
        updates, moments = optimizer.update(jax.grad(loss)(state[0], np.s_[::2]), state[1])
        return optax.apply_updates(state[0], updates), moments

    @jax.jit
    def loss_after_training():
        params = network.init(jax.random.key(0), clips[:1])
        return loss(jax.lax.fori_loop(0, 200, step, (params, optimizer.init(params)))[0], np.s_[1::2])

    assert loss_after_training() < 0.25  # A guess gives 0.5.


@pytest.mark.parametrize("samples", [10, 64, 65, 200, 333])
def test_a_clip_of_any_length_gets_a_score(samples):
    network, audio = MagnitudeDiscriminator(64, filters=2), np.zeros((3, samples, 2), np.float32)
    (logits, features), _ = jax.eval_shape(network.init_with_output, jax.random.key(0), audio)
    assert all(x.shape[0] == 3 and x.size for x in (logits, *features))
