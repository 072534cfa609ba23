"""The recipe's choices: fixed weights, further losses and discriminators, clipping, decay, freezing and dropout."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import codec
import tests.support.extensions
from codec import extend
from codec.config import resolve
from codec.config.schema import QuantizerConfig
from codec.discriminators.ensemble import Ensemble
from codec.losses import adversarial
from codec.losses.objective import objective_of
from codec.module import CodecModule, with_quantizer_variables
from codec.quantizers.interface import TrainingStep
from codec.training import optimizers
from codec.training.codec import state
from codec.training.codec.phases import Phase
from codec.training.codec.task import build_step
from codec.training.layout import meshes
from parallel.mesh import to_host
from tests.support.cases import assert_close, assert_identical
from tests.support.layouts import sampler, take


def test_fixed_weights_and_further_losses_and_discriminators_give_the_plain_gradient():
    model = {"family": "shallow", "sample_rate": 8000, "latent_dim": 8, "codebooks": 2, "codebook_size": 32}
    config = resolve(
        "tiny",
        ["mesh.data=1", "loss.extra=[{kind: slope, lag: 2, weight: 3}]", "discriminator.extra=[{kind: waves}]"],
        {"model": None},
        {"model": model | {"bandwidths": [], "quantizer": {"kind": "signs"}}, "discriminator": {"windows": []}},
        {"loss": {"balancer": False, "mel": 0, "mel_windows": [64], "adversarial": 0.5, "feature": 2}},
    )
    own = {"power": (lambda decoded, original: jnp.mean(decoded**2), 5.0)}
    step, first = (
        build_step(config, meshes.mesh_for(config), Phase.ADVERSARIAL, own),
        state.initial(config, sampler(), None, ("power",)),
    )
    assert not step.needs_priming(first)
    after, metrics = to_host(take(step, first, 1))
    audio = jnp.asarray(sampler().batch(1, range(8)))

    def total(params):
        def forward(module):
            quantized = module.quantizer.quantize(module.encoder(audio), jnp.full(8, 2))
            return module.decoder(quantized.values), quantized.losses["pull"]

        variables = with_quantizer_variables({"params": params}, first.quantizer)
        decoded, pull = CodecModule(config.model).apply(variables, method=forward)
        (fake,), (real,) = (
            Ensemble(config.discriminator).apply({"params": first.discriminator}, x) for x in (decoded, audio)
        )
        error = decoded - audio
        losses = (
            0.1 * jnp.abs(error).mean() + 3 * jnp.square(error[:, 2:] - error[:, :-2]).mean() + 5 * (decoded**2).mean()
        )
        return losses + pull - 0.5 * fake[0].mean() + 2 * adversarial.feature(fake[1], real[1])

    gradient = jax.tree.map(lambda mu: mu / (1 - config.optimizer.betas[0]), after.generator_optimizer[0].mu)
    assert_close(gradient, jax.jit(jax.grad(total))(first.generator), 1e-4)
    assert {"loss/slope", "loss/power", "loss/pull", "loss/mel"} <= metrics.keys()


@pytest.mark.parametrize(("freeze", "moving"), [("nothing", 3), ("quantizer", 2), ("encoder", 1)])
def test_clipping_and_decay_are_adamws_on_the_parts_that_learn(freeze, moving):
    config = resolve("tiny", ["optimizer.clip_norm=2", "optimizer.weight_decay=0.1", f"train.freeze={freeze}"])
    names = ["decoder", "encoder", "quantizer"]
    params = optimizers.trained(config, {name: {"kernel": np.float32([1, -2, i])} for i, name in enumerate(names)})
    assert list(params) == names[:moving]
    ours = optimizers.for_generator(config)
    plain = optax.chain(optax.clip_by_global_norm(2), optax.adamw(1.0, 0.5, 0.9, weight_decay=0.1))
    our_state, plain_state = ours.init(params), plain.init(params)
    assert jax.tree.structure(our_state) == jax.tree.structure(optimizers.for_generator(resolve("tiny")).init(params))
    for size in (0.01, 50):
        grads = optax.tree.scale(size, params)
        (change, our_state), (expected, plain_state) = (
            ours.update(grads, our_state, params),
            plain.update(grads, plain_state, params),
        )
    assert_close(change, expected, 1e-6)


def test_an_example_that_drops_a_stage_does_not_count_for_it():
    quantizer = codec.ResidualQuantizer(3, 4, 2)
    latents = np.random.default_rng(0).standard_normal((4, 6, 2), np.float32)
    variables = jax.jit(quantizer.init)(jax.random.key(0), latents)

    @jax.jit
    def updated(latents, active):
        step = TrainingStep(jax.random.split(jax.random.key(0)), jnp.arange(len(latents)), len(latents), active.max())
        result = quantizer.apply(variables, latents, active, step, method="quantize")
        return result, quantizer.update(variables, result.statistics, QuantizerConfig(replace_below=0)).state

    result, mixed = updated(jnp.asarray(latents), jnp.array([2, 2, 1, 1]))
    _, alone = updated(jnp.asarray(latents[:2]), jnp.array([2, 2]))
    assert_close(*(jax.tree.map(lambda x: x[1], tree) for tree in (mixed, alone)), 1e-6)
    assert_identical(*(jax.tree.map(lambda x: x[2], tree) for tree in (mixed, variables)))
    np.testing.assert_allclose(
        result.values[2:], quantizer.apply(variables, result.codes[2:, :, :1], method="decode"), atol=1e-6
    )


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.quantizer.kind=nope", "no quantizer called 'nope'.*rvq"),
        ("model.quantizer=signs", "a section with a kind"),
        ("model.quantizer={kind: signs, pul: 1}", "Unknown key model.quantizer.pul. Did you mean pull"),
        ("model.family=shallow", "Unknown key model.filters"),
        ("loss.extra=[{weight: 1}]", "kind is missing"),
        ("loss.extra=[{kind: slope, lag: x}]", "loss.extra.0.lag='x'"),
        ("discriminator.extra=[{kind: banded, window: 16}]", "discriminator.extra.0.window=16.* 32"),
        ("discriminator.extra=[{kind: period, widths: [4, 0]}]", "discriminator.extra.0.widths.1=0"),
        ("loss.extra=[{kind: log_mel, windows: [100]}]", "loss.extra.0.windows.0=100.* multiple of 8"),
        ("discriminator.windows=[]", "both empty"),
    ],
)
def test_a_wrong_choice_is_named(override, message):
    with pytest.raises(codec.CodecError, match=message):
        resolve("tiny", [override])


@pytest.mark.parametrize(
    ("losses", "message"),
    [
        ({"mine": jnp.subtract}, "a function and its weight"),
        ({"mine": (jnp.subtract, 1)}, "must return one float"),
        ({"mine": (lambda a, b: np.asarray(a - b).mean(), 1)}, "must use jax.numpy"),
        ({"mel": (jnp.vdot, 1)}, "already"),
        ({"mine": (jnp.vdot, float("nan"))}, "finite number"),
    ],
)
def test_a_loss_that_cannot_work_is_refused(losses, message):
    with pytest.raises(codec.CodecError, match=message):
        objective_of(resolve("tiny"), losses)


def test_a_built_in_name_cannot_be_taken():
    with pytest.raises(codec.CodecError, match="built in"):
        extend.register("mel")(tests.support.extensions.Slope)
