"""The quantizer alone, on features that are not a codec's."""

import jax
import jax.numpy as jnp
import numpy as np

from codec import ResidualQuantizer
from codec.evaluation.metrics import log_mel
from tests.support.cases import ARCHITECTURES, assert_close, real_audio, relative_error

KEY = jax.random.key(0)


def frames(count, dim=4, seed=0):
    return np.random.default_rng(seed).standard_normal((count, dim), np.float32)


def train_step(quantizer, variables, x):
    result, updated = quantizer.apply(variables, x, mutable=["ema"])
    return quantizer.refresh(variables | updated, result.residuals[:, np.arange(quantizer.codebook_size) % len(x)])


train_step = jax.jit(train_step, static_argnums=0)
fit = jax.jit(ResidualQuantizer.fit, static_argnums=0)


def test_every_stage_gives_a_commitment_gradient_and_the_slope_is_one():
    quantizer, x = ResidualQuantizer(4, 8, 4), frames(50)
    variables = fit(quantizer, KEY, frames(200, seed=1))
    slope = jax.jit(jax.grad(lambda x: quantizer.apply(variables, x).values.sum()))(x)
    np.testing.assert_array_equal(slope, 1)

    codes = np.asarray(quantizer.apply(variables, x, method="encode"))
    partial_sums = np.cumsum([np.asarray(variables["codebook"]["centroids"])[q][codes[:, q]] for q in range(4)], axis=0)
    gradient = jax.jit(jax.grad(lambda x: quantizer.apply(variables, x).commitment))(x)
    assert relative_error(gradient, (2 * (x - partial_sums) / x.size).mean(0)) < 1e-5


def test_healthy_codes_stay_when_there_are_fewer_frames_than_codes():
    quantizer = ResidualQuantizer(1, 1024, 4)
    variables = fit(quantizer, KEY, frames(16384))
    replaced = 0
    for step in range(200):
        variables, dead = train_step(quantizer, variables, frames(600, seed=step + 1))
        replaced += int(dead.sum())
    assert replaced < 20


def test_the_kmeans_batch_again_barely_moves_the_centroids():
    quantizer, x = ResidualQuantizer(4, 8, 4), frames(200, seed=1)
    variables = fit(quantizer, KEY, x)
    assert_close(train_step(quantizer, variables, x)[0]["codebook"], variables["codebook"], 2e-3)


def test_ten_frames_and_1024_codes_stay_finite():
    quantizer = ResidualQuantizer(2, 1024, 4)
    variables, dead = train_step(quantizer, fit(quantizer, KEY, frames(10)), frames(10, seed=1))
    assert dead.sum() > 1000
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(variables))


def test_averaged_updates_of_halves_are_the_update_of_the_whole():
    quantizer, x = ResidualQuantizer(4, 8, 4), frames(200, seed=1)
    variables = fit(quantizer, KEY, x)
    update = jax.jit(lambda x: quantizer.apply(variables, x, mutable=["ema"])[1])
    halves = jax.tree.map(lambda a, b: (a + b) / 2, update(2 * x[:100]), update(2 * x[100:]))
    assert_close(halves, update(2 * x), 1e-6)


def test_mel_frames_get_closer_with_each_stage():
    mel = log_mel(real_audio(ARCHITECTURES["causal"], 48000)[0], 8000).astype(np.float32)
    quantizer = ResidualQuantizer(3, 16, 80)
    variables = fit(quantizer, KEY, mel)
    codes = quantizer.apply(variables, mel, method="encode")
    assert codes.shape == (1, mel.shape[1], 3)
    errors = [relative_error(quantizer.apply(variables, codes[..., :n], method="decode"), mel) for n in (1, 2, 3)]
    assert errors[0] > errors[1] > errors[2]
    assert np.isnan(quantizer.apply(variables, jnp.array([[16], [-1]]), method="decode")).all()
