"""What one training step does."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from codec.discriminators.ensemble import Ensemble
from codec.losses import adversarial
from codec.losses.reconstruction import MelLoss
from codec.module import CodecModule
from codec.training.codec.phases import Phase
from parallel.mesh import to_host
from tests.support.cases import assert_close, assert_identical
from tests.support.layouts import FAR, config_for, primed, sampler, start, step_for, take


@pytest.fixture(scope="module")
def step():
    return step_for(config_for())


@pytest.mark.slow
@jax.enable_x64(True)
@pytest.mark.parametrize("number", [1, 101])
def test_the_step_equals_two_plain_gradients(number):
    step = step_for(config_for("train.precision=float64"))
    config, audio = step.config, sampler().batch(1, range(8))
    before = to_host(primed(step))
    after, metrics = take(step, before, number, audio)
    discriminator = Ensemble(config.discriminator)

    def generate(params):
        def forward(module):
            quantized = module.quantizer(module.encoder(jnp.asarray(audio, float)), int(metrics["codebook/active"]))
            return module.decoder(quantized.values), quantized.commitment

        variables = {"params": params, "codebook": {"quantizer": before.quantizer["codebook"]}}
        return CodecModule(config.model).apply(variables, method=forward)

    def over_scales(loss, params, decoded):
        verdicts = (discriminator.apply({"params": params}, x) for x in (decoded, jnp.asarray(audio, float)))
        return jnp.mean(jnp.stack([loss(*pair) for pair in zip(*verdicts, strict=True)]))

    mel = MelLoss(sample_rate=config.model.sample_rate, windows=config.loss.mel_windows)
    terms = {
        "waveform": lambda y: jnp.abs(y - audio).mean(),
        "mel": lambda y: mel(y, jnp.asarray(audio, float)),
        "adversarial": lambda y: over_scales(lambda fake, _: -fake[0].mean(), before.discriminator, y),
        "feature": lambda y: over_scales(
            lambda fake, real: adversarial.feature(fake[1], real[1]), before.discriminator, y
        ),
    }
    weights = {"waveform": 0.1, "mel": 2, "adversarial": 4, "feature": 4}

    def generator_loss(params):
        decoded, commitment = generate(params)
        scales = {name: 8 * weight / 10.1 / before.balancer[name].total for name, weight in weights.items()}
        return commitment + sum(scales[name] * term(decoded) for name, term in terms.items())

    def discriminator_loss(params):
        return over_scales(
            lambda fake, real: adversarial.hinge(fake[0], real[0]), params, generate(before.generator)[0]
        )

    expected = jax.jit(lambda g, d: (jax.grad(generator_loss)(g), jax.grad(discriminator_loss)(d)))(
        before.generator, before.discriminator
    )
    moments = to_host((after.generator_optimizer[0].mu, after.discriminator_optimizer[0].mu))
    assert_close(jax.tree.map(lambda mu: mu / (1 - config.optimizer.betas[0]), moments), expected, 1e-8, floor=1e-3)


@pytest.mark.slow
def test_a_shared_backward_pass_gives_the_gradient_of_separate_ones(step):
    before = to_host(primed(step))
    shared, metrics = to_host(take(step, before, 101))
    separate, _ = to_host(take(step_for(config_for("loss.separate_norms_every=1")), before, 101))
    assert_close(shared.generator_optimizer[0].mu, separate.generator_optimizer[0].mu, 1e-4, floor=1e-3)
    for name in ("adversarial", "feature"):
        assert_identical(shared.balancer[name], before.balancer[name])
        assert separate.balancer[name].weight > before.balancer[name].weight
        assert metrics[f"balancer/{name}_norm"] == pytest.approx(before.balancer[name].mean)
    assert_close(shared.balancer["mel"], separate.balancer["mel"], 1e-5)


@pytest.mark.parametrize(("number", "steps"), [(100, 1), (109, 0), (110, 10)])
def test_a_measured_norm_counts_for_the_steps_since_the_last(step, number, steps):
    before = to_host(primed(step))
    after, metrics = to_host(take(step, before, number))
    expected = before.balancer["feature"]
    for _ in range(steps):
        total, weight = (step.config.loss.balancer_decay * np.float64(value) for value in expected)
        expected = total + metrics["balancer/feature_norm"], weight + 1
    assert tuple(after.balancer["feature"]) == pytest.approx(tuple(map(float, expected)), rel=1e-4)


def test_priming_changes_only_the_balancer(step):
    first, after = start(step.config), to_host(primed(step))
    assert step.needs_priming(first)
    assert not step.needs_priming(after)
    assert_identical(after._replace(balancer=None), first._replace(balancer=None))


def test_replaced_code_is_a_batch_vector_that_survives_the_next_update(step):
    before = to_host(primed(step))
    variables = {"params": before.generator, "codebook": {"quantizer": before.quantizer["codebook"]}}
    encode = jax.jit(lambda x: CodecModule(step.config.model).apply(variables, x, method=lambda m, x: m.encoder(x)))
    latents = np.asarray(encode(sampler().batch(1, range(8)))).reshape(-1, 8)

    first = to_host(take(step, before, 1)[0])
    code = first.quantizer["codebook"]["centroids"][0, 0]
    assert np.abs(latents - code).max(1).min() < 1e-5
    np.testing.assert_array_equal(first.average.codebook["centroids"][0, 0], code)

    second, _ = take(step, first, 2)
    assert np.linalg.norm(second.quantizer["codebook"]["centroids"][0, 0] - code) < 0.2 * np.linalg.norm(code)


def test_dropped_stages_do_not_move(step):
    after, metrics = to_host(take(step, primed(step), 1))
    active = int(metrics["codebook/active"])
    assert active < step.config.model.codebooks
    assert_identical(*(jax.tree.map(lambda x: x[active:], tree.quantizer) for tree in (after, start(step.config))))
    assert (after.quantizer["codebook"]["centroids"][active:, 0] == FAR).all()


@pytest.mark.slow
def test_every_devices_own_cluster_gets_codes():
    step = step_for(config_for("mesh.data=4"))
    levels = np.repeat([-0.9, -0.3, 0.3, 0.9], 2).astype(np.float32)
    audio = np.ones((8, step.config.clip_samples, 1), np.float32) * levels[:, None, None]
    before = to_host(primed(step))
    before.quantizer["codebook"]["centroids"][:] = FAR
    before.quantizer["ema"]["usage"][:, 1:] = 0
    after = to_host(take(step, before, 1, audio)[0])
    variables = {"params": before.generator, "codebook": {"quantizer": before.quantizer["codebook"]}}
    clusters = jax.jit(lambda x: CodecModule(step.config.model).apply(variables, x, method=lambda m, x: m.encoder(x)))(
        audio
    )
    for cluster in np.asarray(clusters)[::2]:
        assert np.abs(cluster[:, None] - after.quantizer["codebook"]["centroids"][0]).max(-1).min() < 1e-5


def test_a_nan_on_one_device_skips_the_step_everywhere():
    step = step_for(config_for("mesh.data=4"))
    before, audio = to_host(primed(step)), sampler().batch(1, range(8))
    audio[5, 100] = np.nan
    after, metrics = take(step, before, 1, audio)
    assert metrics["train/skipped"] == 1
    for device in range(4):
        replica = jax.tree.map(lambda x, device=device: np.asarray(x.addressable_data(device)), after)
        assert_identical(replica._replace(skipped=None), before._replace(skipped=None))


def test_silence_gives_finite_gradients_and_does_not_prime_the_balancer(step):
    silence = np.zeros((8, step.config.clip_samples, 1), np.float32)
    after, metrics = to_host(take(step, primed(step), 1, silence))
    assert metrics["train/skipped"] == 0
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((after, metrics)))

    mute = start(step.config)
    mute.quantizer["codebook"]["centroids"][:] = 0
    assert step.needs_priming(take(step, mute, 1, silence)[0])


def test_the_discriminators_turn_depends_on_seed_and_step_alone():
    config = config_for("discriminator.update_probability=0.667")
    other = config_for("discriminator.update_probability=0.667", "mesh.data=4")
    turns = [
        jax.vmap(lambda n, c=c: step_for(c).draw(start(c), n).update_discriminator)(np.arange(600))
        for c in (config, other)
    ]
    np.testing.assert_array_equal(*turns)
    assert 0.6 < turns[0].mean() < 0.73


@pytest.mark.slow
def test_update_size_holds_across_the_discriminators_start(step):
    current, sizes = start(step.config), []
    for number in range(1, 61):
        phase = step if number > 40 else step_for(step.config, Phase.RECONSTRUCTION)
        if phase.needs_priming(current):
            current, _ = take(phase, current, number)
        current, metrics = take(phase, current, number)
        sizes.append(float(metrics["train/update_norm"]))
    before = np.median(sizes[30:40])
    print(
        f"updates after the start, relative to before: {min(sizes[40:]) / before:.2f} to {max(sizes[40:]) / before:.2f}"
    )
    assert before / 3 < min(sizes[40:]) and max(sizes[40:]) < 3 * before


@pytest.mark.slow
def test_bfloat16_keeps_state_and_losses_finite_in_float32():
    step = step_for(config_for("train.precision=bfloat16", "discriminator.update_probability=0.667"))
    current, seen = primed(step), set()
    for number in range(1, 9):
        before = to_host(current)
        current, metrics = take(step, current, number)
        moved = any(
            jax.tree.leaves(
                jax.tree.map(lambda a, b: (a != b).any(), to_host(current.discriminator), before.discriminator)
            )
        )
        assert moved == metrics["train/discriminator_updated"]
        seen.add(moved)
    assert seen == {True, False}
    assert metrics["train/skipped"] == 0
    for leaf in jax.tree.leaves(to_host((current, metrics))):
        assert leaf.dtype in (np.float32, np.int32, bool) and np.isfinite(leaf).all()
