"""The training step's forward and backward passes, as one chain of blocks that every layout runs.

The encoder's layers, the quantizer and the decoder's layers come first. The blocks after them pass the decoded audio
on unchanged, and do their work on the backward pass: each adds its gradient to the running total for each loss. The
block named `balancer` then joins those totals into the one gradient that goes back through the codec.
"""

from collections.abc import Callable, Container, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from codec.config import Config
from codec.config.architecture import KEPT
from codec.discriminators import ensemble
from codec.discriminators.interface import Discriminator
from codec.losses import adversarial, balancer
from codec.losses.objective import ADVERSARIAL, Objective, objective_of
from codec.module import normalise, rescale
from codec.nn.interface import Layer, Variables
from codec.nn.kernels import platforms
from codec.nn.layers import upcast
from codec.nn.resampling import resample
from codec.quantizers import usage
from codec.quantizers.interface import TrainingStep
from codec.training.codec import distillation
from codec.training.codec.phases import Phase
from codec.wav2vec2.network import Wav2Vec2
from parallel import Backward, Block, Context, Output, block

Gradients = dict[str, Array]
"""The gradient of each loss with respect to the decoded audio, by the loss's name."""


class Batch(NamedTuple):
    """Examples, each with an input that is encoded and a target that the decoded audio is compared with."""

    target: Array
    """[batch, samples, channels] at the decoder's rate."""
    position: Array
    """The index of each example in the global batch."""
    resampled: Array | None = None
    """The target at the encoder's rate. None if the rates are equal, so that a step holds its clips only once."""
    features: Array | None = None
    """For stored clips, what the frozen part made of the input: [batch, steps, channels]."""

    @property
    def input(self) -> Array:
        return self.target if self.resampled is None else self.resampled


class Shared(NamedTuple):
    """What a step fixes before its first microbatch."""

    quantizer: Variables
    """The quantizer's state."""
    active: Array
    """The number of codebooks that each example of the global batch uses."""
    quantizer_keys: Array
    """The data of two random keys, for the quantizer's own draws."""
    update_discriminator: Array
    multipliers: dict[str, Array]
    """What the gradient of each loss in use is multiplied by."""
    teacher: Wav2Vec2 | None = None
    """The frozen model that the first codebook learns from, if there is one."""
    norm_steps: Array | int = 1
    """For how many steps the balancer counts the adversarial losses' gradient norms that this step measures."""
    head_is_new: Array | bool = False
    """Whether the distillation head still learns alone."""

    @property
    def measures_norms(self) -> Array | bool:
        """Measuring takes a backward pass for each of the two losses. In the other steps they share one."""
        return self.norm_steps > 0


def batch_of(config: Config, clips: Any) -> Batch:
    """The examples for [batch, samples, channels] clips, which the sampler draws at the decoder's rate.

    Stored clips are a pair of those and their features.
    """
    if isinstance(clips, tuple):
        return Batch(clips[0], jnp.arange(len(clips[0]), dtype=jnp.int32), features=clips[1])
    model, batch = config.model, Batch(clips, jnp.arange(len(clips), dtype=jnp.int32))
    if model.output_rate == model.sample_rate:
        return batch
    with jax.default_matmul_precision("highest"):  # Fewer bits would add noise that a user's audio does not have.
        resampled = jax.vmap(lambda channel: resample(channel, model.output_rate, model.sample_rate), -1, -1)(clips)
    return batch._replace(resampled=resampled[:, : config.clip_samples])


def build(config: Config, phase: Phase, objective: Objective | None = None) -> list[Block]:
    """The blocks in order. `objective` is needed only for losses that are not in the config."""
    model, objective = config.model, objective or objective_of(config)
    discriminators = ensemble.members(config.discriminator, config.train.precision)
    if phase is Phase.RECONSTRUCTION:
        discriminators = []

    def blocks_of(network: str, layers: list[Layer]) -> list[Block]:
        named = {f"{network}/{layer.name}": layer for layer in layers}
        return [block(name, partial(_layer, layer, is_frozen(config, name))) for name, layer in named.items()]

    codec = [
        block("normalise", partial(_normalise, config)),
        *blocks_of("encoder", model.encoder_layers()),
        block("quantizer", partial(quantize, config)),
        *([block("distillation/head", partial(_distil, config))] if config.distillation.teacher else []),
        *blocks_of("decoder", model.whole_decoder()),
    ]
    if config.stores_clips:
        learning = [item for item in codec[1:] if not is_frozen(config, item.name)]
        codec = [block("stored", partial(_stored, config)), *learning]
    return [
        *codec,
        block("rescale", partial(_rescale, config)),
        _loss_block("balancer", _join_gradients),
        _loss_block("reconstruction", partial(_reconstruction, objective)),
        *(
            _loss_block(f"discriminator/{member.name}", partial(_discriminate, config, member, len(discriminators)))
            for member in discriminators
        ),
    ]


def is_frozen(config: Config, name: str) -> bool:
    """Whether `train.freeze` holds the block of this name still."""
    kept = [f"decoder/{KEPT}"] if config.model.kept_layers else []
    frozen = {"nothing": [], "quantizer": ["quantizer"], "encoder": ["encoder/", "quantizer", *kept]}
    return name.startswith(tuple(frozen[config.train.freeze]))


def _stored(config: Config, _: None, batch: Batch, context: Context) -> Array:
    return jnp.asarray(batch.features, config.train.precision)


def _normalise(config: Config, _: None, batch: Batch, context: Context) -> Array:
    return normalise(config.model, batch.input)[0].astype(config.train.precision)


def _layer(layer: Layer, frozen: bool, params: Any, x: Array, context: Context) -> Any:
    y = layer.apply({"params": params or {}}, x)
    return jax.lax.stop_gradient(y) if frozen else y


def _rescale(config: Config, _: None, x: Array, context: Context) -> Array:
    batch = context.batch
    decoded = config.model.decoder_config.finish(upcast(x))[:, : batch.target.shape[1]]
    # A stored target is at its loudness scale already.
    return decoded if config.stores_clips else rescale(decoded, normalise(config.model, batch.input)[1])


def quantize(config: Config, params: Any, latents: Array, context: Context) -> Output:
    """Gives the quantized latents and the quantizer's losses, and reports what its update and the metrics need."""
    shared, positions = context.shared, context.batch.position
    if config.train.freeze != "nothing":
        params = jax.lax.stop_gradient(params)
    keys = jax.random.wrap_key_data(shared.quantizer_keys)
    step = TrainingStep(
        keys,
        positions,
        config.train.batch_size,
        shared.active.max(),
        config.quantizer.skip_share,
        config.quantizer.semantic_commitment,
    )
    variables = {"params": params or {}, **shared.quantizer}
    run: Any = partial(config.model.build_quantizer().apply, variables, upcast(latents), method="quantize")
    active = shared.active[positions]
    result = run(active, step)
    loss = jnp.zeros((), jnp.float32)
    for name, value in result.losses.items():
        loss += config.loss.commitment * value if name == "commitment" else value
    values = result.values.astype(latents.dtype)
    if distillation.is_active(config):
        values = values, run(jnp.ones_like(active)).values
    counts = usage.mean_counts(result.codes, active, config.model.codebook_size)
    return Output(values, loss, {"statistics": result.statistics, "counts": counts, "losses": dict(result.losses)})


def _distil(config: Config, head: Any, quantized: Any, context: Context) -> Any:
    """Takes the latents from all codebooks, which it passes on, and from the first alone, which learn the teacher."""
    if not distillation.is_active(config):
        return quantized
    values, first = quantized
    first = jnp.where(context.shared.head_is_new, jax.lax.stop_gradient(first), first)
    target = distillation.targets(config, context.shared.teacher, context.batch.input)
    distance = distillation.loss(head, first, jax.lax.stop_gradient(target))
    return Output(values, config.distillation.weight * distance, {"losses": {"distillation": distance}})


def _loss_block(name: str, backward: Callable[[Any, Array, Context, Gradients], Backward]) -> Block:
    """A block that passes the decoded audio on, and does all its work on the backward pass.

    `backward` takes the block's weights, the decoded audio, the context, and the gradients of the later blocks' losses.
    """

    def rule(params: Any, decoded: Array, context: Context) -> tuple[Array, Callable[[Any], Backward]]:
        return decoded, lambda later: backward(params, decoded, context, later or {})

    return Block(name, rule)


def _join_gradients(_: None, decoded: Array, context: Context, gradients: Gradients) -> Backward:
    multipliers = context.shared.multipliers
    weighted = (multiplier * gradients[name] for name, multiplier in multipliers.items())
    joined = sum(weighted, jnp.zeros_like(decoded))
    norms = {name: balancer.example_norm(gradients[name]) for name in multipliers}
    return Backward(None, joined, report={"norms": norms})


def _reconstruction(objective: Objective, _: None, decoded: Array, context: Context, later: Gradients) -> Backward:
    values, gradients = {}, dict(later)
    for name, loss in objective.reconstruction.items():
        values[name], gradients[name] = jax.value_and_grad(loss)(decoded, context.batch.target)
    return Backward(None, gradients, report={"losses": values})


def _discriminate(
    config: Config, network: Discriminator, count: int, params: Any, decoded: Array, context: Context, later: Gradients
) -> Backward:
    """One of `count` discriminators, whose losses are averaged or summed.

    One pass over each audio serves both sides: the discriminator's loss reaches its weights, and the other two
    losses reach the decoded audio.
    """
    shared = context.shared
    decoded, target, later = _barrier((decoded, context.batch.target, later))

    def score(params: Any, audio: Array) -> Any:
        return network.apply({"params": params}, audio)

    fake, pull_fake = jax.vjp(score, params, decoded)
    real, pull_real = jax.vjp(lambda params: score(params, target), params)
    terms = adversarial.terms(config.loss)
    divisor = count if config.loss.adversarial_reduction == "mean" else 1

    def audio_gradient(**weights: Any) -> Array:
        """The gradient of a weighted sum of the named losses, in one backward pass."""

        def loss(fake: Any) -> Array:
            return jnp.array([weight * terms[name](fake, real) for name, weight in weights.items()]).sum()

        return pull_fake(jax.grad(loss)(fake))[1] / divisor

    gradients = dict(later)
    for name, gradient in _adversarial_gradients(config, shared, audio_gradient).items():
        gradients[name] = later.get(name, 0) + gradient

    def weight_gradients() -> Any:
        to_fake, to_real = jax.grad(terms["discriminator"], (0, 1))(fake, real)
        return jax.tree.map(lambda a, b: (a + b) / divisor, pull_fake(to_fake)[0], pull_real(to_real)[0])

    if config.discriminator.update_probability == 1:
        grads = weight_gradients()
    else:
        zeros = partial(jax.tree.map, jnp.zeros_like, params)
        grads = jax.lax.cond(shared.update_discriminator, weight_gradients, zeros)
    losses = {name: term(fake, real) / divisor for name, term in terms.items()}
    grads, gradients, losses = _barrier((grads, gradients, losses))
    return Backward(grads, gradients, report={"losses": losses})


def _barrier(values: Any) -> Any:
    """On an accelerator, none of these is used until all are ready, so one discriminator ends before the next begins.

    XLA would otherwise hold the feature maps of several at once. A CPU gains by running them side by side.
    """
    return platforms.choose(values, cpu=lambda values: values, gpu=jax.lax.optimization_barrier)


def _adversarial_gradients(config: Config, shared: Shared, audio_gradient: Callable[..., Array]) -> Gradients:
    """The gradient of each adversarial loss in use.

    A step that does not measure their norms saves a backward pass. It gives the gradient of their weighted sum as the
    adversarial loss's, and zero as the feature loss's, from which the balancer's multipliers make the same total.
    """
    if not may_share_a_pass(config, shared.multipliers):
        return {name: audio_gradient(**{name: 1}) for name in ADVERSARIAL if name in shared.multipliers}
    # Every step needs one pass, which stays outside the condition: of the feature loss alone, or else of the sum.
    feature_share = shared.multipliers["feature"] / shared.multipliers["adversarial"]
    adversarial_weight = jnp.where(shared.measures_norms, 0, 1)
    feature_weight = jnp.where(shared.measures_norms, 1, feature_share)
    first_pass = audio_gradient(adversarial=adversarial_weight, feature=feature_weight)

    def joined() -> Gradients:
        return {"adversarial": first_pass, "feature": jnp.zeros_like(first_pass)}

    def apart() -> Gradients:
        return {"adversarial": audio_gradient(adversarial=1), "feature": first_pass}

    # The usual case is the true branch, which is the one whose kernels a dry run counts.
    return jax.lax.cond(jnp.logical_not(shared.measures_norms), joined, apart)


def may_share_a_pass(config: Config, losses_in_use: Container[str]) -> bool:
    """Whether the two adversarial losses share a backward pass in the steps that do not measure their norms."""
    return config.loss.separate_norms_every > 1 and all(name in losses_in_use for name in ADVERSARIAL)


def cuts_for(config: Config, phase: Phase) -> tuple[str, ...] | None:
    """`mesh.cuts`, unless they lie in a discriminator that has not started yet."""
    cuts = config.mesh.cuts
    waiting = phase is Phase.RECONSTRUCTION and len(Phase.starts(config)) > 1
    return None if cuts and waiting and cuts[-1].startswith("discriminator/") else cuts


def by_block(networks: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """Parameters by block name: {"encoder": {"input": ...}} becomes {"encoder/input": ...}."""
    blocks: dict[str, Any] = {}
    for network, layers in networks.items():
        if network == "quantizer":
            blocks[network] = layers
        else:
            blocks |= {f"{network}/{layer}": value for layer, value in layers.items()}
    return blocks


def block_of(path: Sequence[str]) -> str:
    """The name of the block that holds the parameter at this path, which begins with its network."""
    return path[0] if path[0] == "quantizer" else f"{path[0]}/{path[1]}"


def by_network(blocks: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """The inverse of `by_block`."""
    networks: dict[str, dict[str, Any]] = {}
    for name, value in blocks.items():
        network, _, layer = name.partition("/")
        networks.setdefault(network, {}).update({layer: value} if layer else value)
    return networks


def with_blocks(networks: Mapping[str, Any], others: Any) -> dict[str, Any]:
    """The networks with the blocks of `others` put in."""
    return {name: {**networks.get(name, {}), **others.get(name, {})} for name in {**networks, **others}}


def total_losses(reports: Mapping[str, Any]) -> dict[str, Array]:
    """Each loss, summed over the blocks that report it."""
    totals: dict[str, Any] = {}
    for _, report in sorted(reports.items()):
        for name, value in report.get("losses", {}).items():
            totals[name] = totals.get(name, 0) + value
    return totals
