"""The keys that DAC's and Mimi's recipes add: dropout, decay, adversarial-only training, and the clips' level."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import soundfile

from codec import CodecError
from codec.config import resolve
from codec.data import augmentation, sources
from codec.data.clips import ClipSampler
from codec.losses.correlation import CorrelationLoss
from codec.losses.objective import objective_of
from codec.training import optimizers, validation
from codec.training.codec import state
from codec.training.codec.phases import Phase
from codec.training.codec.task import CodecTask, build_step
from codec.training.layout import meshes
from parallel.mesh import to_host
from tests.support.cases import assert_identical, relative_error
from tests.support.layouts import sampler, take

ADVERSARIAL_ONLY = ["loss.waveform=0", "loss.mel=0"]
RATE = 48000


def sine(hz, seconds=1.0, phase=0.0, rate=RATE):
    return np.sin(2 * np.pi * hz * np.arange(round(seconds * rate)) / rate + phase, dtype=np.float64)[:, None]


def counts_drawn(*overrides):
    """[steps, examples] numbers of codebooks. The bandwidths of `tiny` have 1, 2 and 4."""
    config = resolve("tiny", ["mesh.data=1", "loss.balancer=false", *overrides])
    step = build_step(config, meshes.mesh_for(config), Phase.RECONSTRUCTION)
    return np.asarray(jax.vmap(lambda number: step.draw(state.shapes(config), number).active)(np.arange(400)))


def test_a_share_of_the_batch_draws_any_number_of_codebooks_evenly():
    keys = ["quantizer.dropout_to=any_count", "quantizer.dropout_by_example=true", "quantizer.dropout_share=0.45"]
    counts = counts_drawn(*keys)
    assert (counts[:, 3:] == 4).all() and (counts[:, 0] != counts[:, 2]).mean() > 0.6
    np.testing.assert_allclose(np.bincount(counts[:, :3].ravel()) / 1200, [0, 0.25, 0.25, 0.25, 0.25], atol=0.04)


def test_the_rate_decays_exponentially_without_float32s_rounding_of_the_factor():
    config = resolve("tiny", ["optimizer.rate_decay=0.999996"])
    for step in (1, 2, 400_000):
        assert optimizers.schedule(config, np.int32(step)) == pytest.approx(0.999996 ** (step - 1), rel=1e-6)


def test_only_the_named_blocks_decay():
    config = resolve("tiny", ["optimizer.weight_decay=0.5", "optimizer.weight_decay_blocks=['*/lstm', quantizer]"])

    def decayed(optimizer, params):
        change, _ = optimizer.update(optax.tree.zeros_like(params), optimizer.init(params), params)
        return jax.tree.map(float, change)

    one, still, shrunk = {"kernel": np.float32(1)}, {"kernel": 0}, {"kernel": -0.5}
    params = {"encoder": {"lstm": one, "input": {"lstm": one}}, "quantizer": one}
    expected = {"encoder": {"lstm": shrunk, "input": {"lstm": still}}, "quantizer": shrunk}
    assert decayed(optimizers.for_generator(config), params) == expected
    assert decayed(optimizers.for_discriminator(config), {"scale_0": one}) == {"scale_0": still}


def test_a_pattern_that_would_decay_nothing_is_refused(refused, tmp_path):
    keys = ["optimizer.weight_decay=0.1", "optimizer.weight_decay_blocks=[lstm]"]
    output = refused("train", "tiny", *keys, "--out", tmp_path / "run")
    assert "matches no block" in output and "encoder/lstm" in output
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("other", ["discriminator.start_step=null", "discriminator.start_step=2", "loss.feature=0"])
def test_adversarial_only_training_needs_feature_matching_from_the_first_step(other):
    assert resolve("tiny", ADVERSARIAL_ONLY).loss.adversarial_only
    with pytest.raises(CodecError, match="nothing ties the output to the input"):
        resolve("tiny", [*ADVERSARIAL_ONLY, other])


@pytest.mark.slow
def test_with_adversarial_losses_only_the_codec_waits_for_a_new_discriminator_and_then_learns():
    small = ["model.lstm_layers=0", "model.residual_layers=0", "discriminator.windows=[64]", "loss.mel_windows=[64]"]
    config = resolve("tiny", [*ADVERSARIAL_ONLY, *small, "mesh.data=1", "optimizer.weight_decay=0.1"])
    first, mesh = state.initial(config, sampler()), meshes.mesh_for(config)
    warming, learning = build_step(config, mesh, Phase.WARMUP), build_step(config, mesh, Phase.ADVERSARIAL)
    assert not warming.needs_priming(first)
    warm = to_host(take(warming, first, 1)[0])
    assert_identical((warm.generator, warm.quantizer), (first.generator, first.quantizer))
    assert relative_error(*(own.discriminator["scale_0"]["conv_0"]["kernel"] for own in (warm, first))) > 1e-3
    after, metrics = to_host(take(learning, take(learning, warm, 2)[0], 2))
    assert all(np.any(moment) for moment in jax.tree.leaves(after.generator_optimizer[0].mu))
    assert {key for key in metrics if "balancer" in key} == {"balancer/adversarial_norm", "balancer/feature_norm"}


def test_validation_scores_a_few_of_many_bandwidths():
    model = resolve("encodec_24khz").model
    for offered, scored in [(8, range(1, 9)), (9, [1, 2, 4, 8, 9]), (32, [1, 2, 4, 8, 16, 32])]:
        chosen = validation.bandwidths_of(model.with_codebook_counts(range(1, offered + 1)))
        assert chosen == [model.kbps(count) for count in scored]


def test_advice_on_memory_names_the_discriminator_if_that_is_the_larger_network():
    for overrides, key in [([], "model.filters"), (["discriminator.extra=[{kind: period}]"], "discriminator.extra")]:
        config = resolve("tiny", overrides)
        assert key in CodecTask(config).needs()[0].keys


def test_loudness_is_that_of_the_standard_and_ignores_pauses():
    assert augmentation.lufs(sine(997), RATE) == pytest.approx(-3.01, abs=0.1)
    assert augmentation.lufs(np.tile(sine(997), 2), RATE) == pytest.approx(0, abs=0.1)
    with_pause = np.concatenate([sine(997, 10), 0.01 * sine(997, 10)])
    assert augmentation.lufs(with_pause, RATE) == pytest.approx(-3.01, abs=0.2)
    assert augmentation.lufs(np.zeros((10, 1)), RATE) == -70
    assert augmentation.lufs(sine(300, rate=1000), 1000) == pytest.approx(-3.7, abs=0.2)


def test_rotating_the_phase_shifts_every_frequency_by_the_angle():
    turned = augmentation.rotate_phase(sine(440) + sine(3001), 1.0)
    assert relative_error(turned[4800:-4800], (sine(440, phase=1) + sine(3001, phase=1))[4800:-4800]) < 0.01


def test_clips_get_the_target_loudness_avoid_quiet_files_and_never_clip(tmp_path):
    def clips(files, *overrides):
        for name, audio in files.items():
            soundfile.write(tmp_path / f"{name}.wav", audio, 8000, "FLOAT")
        config = resolve("tiny", ["data.clip_seconds=0.5", "data.loudness_lufs=-16", *overrides])
        return ClipSampler(sources.index(str(tmp_path)).recordings, config).batch(1, range(12))

    assert not clips({"a": np.zeros(8000)}).any()
    tones = clips({"a": 1e-3 * sine(2000, rate=8000), "b": 0.03 * sine(500, 2, rate=8000)}, "data.rotate_phase=true")
    np.testing.assert_allclose([augmentation.lufs(clip, 8000) for clip in tones], -16, atol=0.1)
    assert (np.abs(np.fft.rfft(tones[..., 0])).argmax(1) == 250).all()
    clicks = 0.3 * (np.arange(8000) % 1000 == 0)
    np.testing.assert_allclose(np.abs(clips({"a": clicks, "b": clicks})).max((1, 2)), 1, rtol=1e-6)


def test_the_encoder_and_the_quantizer_learn_at_their_share_of_the_rate():
    optimizer = optimizers.for_generator(resolve("tiny", ["optimizer.encoder_rate_share=0.1"]))
    params = {network: {"kernel": np.float32(1)} for network in ("decoder", "encoder", "quantizer")}
    change, _ = optimizer.update(params, optimizer.init(params), params)
    assert jax.tree.leaves(change) == pytest.approx([-1, -0.1, -0.1], rel=1e-4)


def test_the_correlation_loss_sees_the_waveform_and_not_its_level():
    loss, audio = CorrelationLoss(sample_rate=8000, window=64), np.random.default_rng(0).normal(size=(2, 2, 9999, 1))
    original, other = jnp.float32(audio)
    values = [float(loss(decoded, original)) for decoded in (original, 0.1 * original, other, -original, 0 * original)]
    assert values == pytest.approx([0, 0, 1, 2, 1], abs=0.03)
    assert np.isfinite(jax.grad(loss)(0 * original, 0 * original)).all()


def test_mel_excess_weighs_only_what_is_too_loud():
    original = 0.01 * jax.random.normal(jax.random.key(0), (1, 800, 1))
    plain, strict = (objective_of(resolve("tiny", [f"loss.mel_excess={n}"])).reconstruction["mel"] for n in (1, 4))
    assert strict(original / 2, original) == plain(original / 2, original)
    assert float(strict(original * 2, original) / plain(original * 2, original)) == pytest.approx(4, rel=0.01)
    with pytest.raises(CodecError, match="does not use mel_excess"):
        resolve("dac_tiny", ["loss.mel_excess=4"])
