"""The training step's forward and backward passes, as one chain of blocks that every layout runs.

The encoder's layers, the quantizer and the decoder's layers come first. The blocks after them pass the decoded audio
on unchanged, and do their work on the backward pass: each adds its gradient to the running total for each loss. The
block named `balancer` then joins those totals into the one gradient that goes back through the codec.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from codec.config import Config
from codec.discriminators import ensemble
from codec.discriminators.interface import Discriminator
from codec.losses import adversarial, balancer
from codec.losses.objective import ADVERSARIAL, Objective, objective_of
from codec.module import normalise, rescale
from codec.nn.interface import Layer, Variables
from codec.nn.kernels import platforms
from codec.nn.layers import upcast
from codec.quantizers import usage
from codec.quantizers.interface import TrainingStep
from codec.training.codec import distillation
from codec.training.codec.phases import Phase
from codec.wav2vec2.network import Wav2Vec2
from parallel import Backward, Block, Context, Output, block

Gradients = dict[str, Array]
"""The gradient of each loss with respect to the decoded audio, by the loss's name."""


class Batch(NamedTuple):
    audio: Array
    position: Array
    """The index of each example in the global batch."""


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
    span: Array | None = None
    """For how many steps this one measures the norms of the two adversarial losses' gradients. With 0 it does not,
    and they share one backward pass. None if every step measures them."""
    head_is_new: Array | bool = False
    """Whether the distillation head still learns alone."""


def build(config: Config, phase: Phase, objective: Objective | None = None) -> list[Block]:
    """The blocks in order. `objective` is needed only for losses that are not in the config."""
    model, objective = config.model, objective or objective_of(config)
    discriminators = ensemble.members(config.discriminator, config.train.precision)
    if phase is Phase.RECONSTRUCTION:
        discriminators = []
    encoder_layer = _frozen_layer if config.train.freeze == "encoder" else _layer
    return [
        block("normalise", partial(_normalise, config)),
        *(block(f"encoder/{layer.name}", partial(encoder_layer, layer)) for layer in model.encoder_layers()),
        block("quantizer", partial(_quantize, config)),
        *([block("distillation/head", partial(_distil, config))] if config.distillation.teacher else []),
        *(block(f"decoder/{layer.name}", partial(_layer, layer)) for layer in model.decoder_config.decoder_layers()),
        block("rescale", partial(_rescale, config)),
        _loss_block("balancer", _join_gradients),
        _loss_block("reconstruction", partial(_reconstruction, objective)),
        *(
            _loss_block(f"discriminator/{member.name}", partial(_discriminate, config, member, len(discriminators)))
            for member in discriminators
        ),
    ]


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


def total_losses(reports: Mapping[str, Any]) -> dict[str, Array]:
    """Each loss, summed over the blocks that report it."""
    totals: dict[str, Any] = {}
    for _, report in sorted(reports.items()):
        for name, value in report.get("losses", {}).items():
            totals[name] = totals.get(name, 0) + value
    return totals


def statistics_shapes(config: Config, params: Mapping[str, Any], batch: Batch, shared: Shared) -> Any:
    """The shapes of the statistics that the quantizer's block reports, given those of the chain's arguments."""
    shape = len(batch.audio), config.model.frames(config.clip_samples), config.model.latent_dim
    latents = jax.ShapeDtypeStruct(shape, config.train.precision)

    def statistics(params: Any, latents: Array, batch: Batch, shared: Shared) -> Any:
        return _quantize(config, params, latents, Context(batch, shared)).report["statistics"]

    return jax.eval_shape(statistics, params.get("quantizer"), latents, batch, shared)


def _normalise(config: Config, _: None, batch: Batch, context: Context) -> Array:
    return normalise(config.model, batch.audio)[0].astype(config.train.precision)


def _layer(layer: Layer, params: Any, x: Array, context: Context) -> Any:
    return layer.apply({"params": params or {}}, x)


def _frozen_layer(layer: Layer, params: Any, x: Array, context: Context) -> Any:
    return jax.lax.stop_gradient(_layer(layer, params, x, context))


def _rescale(config: Config, _: None, x: Array, context: Context) -> Array:
    original = context.batch.audio
    return rescale(
        config.model.decoder_config.finish(upcast(x))[:, : original.shape[1]], normalise(config.model, original)[1]
    )


def _quantize(config: Config, params: Any, latents: Array, context: Context) -> Output:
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
    quantize: Any = partial(config.model.build_quantizer().apply, variables, upcast(latents), method="quantize")
    active = shared.active[positions]
    result = quantize(active, step)
    loss = jnp.zeros((), jnp.float32)
    for name, value in result.losses.items():
        loss += config.loss.commitment * value if name == "commitment" else value
    values = result.values.astype(latents.dtype)
    if distillation.is_active(config):
        values = values, quantize(jnp.ones_like(active)).values
    counts = usage.mean_counts(result.codes, active, config.model.codebook_size)
    return Output(values, loss, {"statistics": result.statistics, "counts": counts, "losses": dict(result.losses)})


def _distil(config: Config, head: Any, quantized: Any, context: Context) -> Any:
    """Take what all codebooks and what the first alone give. Pass on the former, and compare the latter."""
    if not distillation.is_active(config):
        return quantized
    values, first = quantized
    first = jnp.where(context.shared.head_is_new, jax.lax.stop_gradient(first), first)
    target = distillation.targets(config, context.shared.teacher, context.batch.audio)
    distance = distillation.loss(head, first, jax.lax.stop_gradient(target))
    return Output(values, config.distillation.weight * distance, {"losses": {"distillation": distance}})


def _loss_block(name: str, backward: Callable[[Any, Array, Context, Gradients], Backward]) -> Block:
    """A block that passes the decoded audio on, and does all its work on the backward pass."""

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
        values[name], gradients[name] = jax.value_and_grad(loss)(decoded, context.batch.audio)
    return Backward(None, gradients, report={"losses": values})


def _discriminate(
    config: Config, network: Discriminator, count: int, params: Any, decoded: Array, context: Context, later: Gradients
) -> Backward:
    """One of `count` discriminators, whose losses are averaged or summed.

    One pass over each audio serves both sides: the discriminator's loss reaches its weights, and the other two
    losses reach the decoded audio.
    """
    shared = context.shared
    decoded, original, later = _together((decoded, context.batch.audio, later))

    def score(params: Any, audio: Array) -> Any:
        return network.apply({"params": params}, audio)

    fake, pull_fake = jax.vjp(score, params, decoded)
    real, pull_real = jax.vjp(lambda params: score(params, original), params)
    terms = adversarial.terms(config.loss)
    divisor = count if config.loss.adversarial_reduction == "mean" else 1

    def to_audio(**factors: Any) -> Array:
        """The gradient of a weighted sum of the named losses, in one backward pass."""

        def loss(fake: Any) -> Array:
            return jnp.array([factor * terms[name](fake, real) for name, factor in factors.items()]).sum()

        return pull_fake(jax.grad(loss)(fake))[1] / divisor

    gradients = dict(later)
    for name, gradient in _each_gradient(to_audio, shared).items():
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
    grads, gradients, losses = _together((grads, gradients, losses))
    return Backward(grads, gradients, report={"losses": losses})


def _together(values: Any) -> Any:
    """On an accelerator, none of these is used until all are ready, so one discriminator ends before the next begins.

    XLA would otherwise hold the feature maps of several at once. A CPU gains by running them side by side.
    """
    return platforms.choose(values, cpu=lambda values: values, gpu=jax.lax.optimization_barrier)


def _each_gradient(to_audio: Callable[..., Array], shared: Shared) -> Gradients:
    """The gradients of the adversarial losses in use.

    In a step that does not measure their norms, the adversarial loss's stands for both and the feature loss's is zero.
    The balancer's multipliers then make the same sum of them.
    """
    if shared.span is None:
        return {name: to_audio(**{name: 1}) for name in ADVERSARIAL if name in shared.multipliers}
    measuring = shared.span > 0
    ratio = shared.multipliers["feature"] / shared.multipliers["adversarial"]
    first_pass = to_audio(adversarial=jnp.where(measuring, 0, 1), feature=jnp.where(measuring, 1, ratio))

    def joined() -> Gradients:
        return {"adversarial": first_pass, "feature": jnp.zeros_like(first_pass)}

    def apart() -> Gradients:
        return {"adversarial": to_audio(adversarial=1), "feature": first_pass}

    return jax.lax.cond(shared.span == 0, joined, apart)
