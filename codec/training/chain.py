"""The training step's forward and backward passes, as one chain of blocks that every layout runs.

Encoder layers, the quantizer and decoder layers come first. Each block after them passes the decoded audio on
untouched, and on the way back adds to one cotangent a loss. The balancer joins those.
"""

import enum
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from codec.config import Config
from codec.discriminators.stft import DiscriminatorOutput, DiscriminatorScale
from codec.families.encodec import decoder_layers, encoder_layers, finish
from codec.families.module import normalise, quantizer_of, rescale
from codec.losses import balancer
from codec.losses import reconstruction as losses
from codec.nn.layers import Layer, widen
from codec.quantizers.residual import Variables
from parallel import Backward, Block, Context, Output, block


class Phase(enum.Enum):
    """Each phase is a program of its own, so that an unused discriminator costs nothing."""

    RECONSTRUCTION = "no discriminator"
    WARMUP = "the discriminator learns, and the generator ignores it"
    ADVERSARIAL = "both networks learn from each other"

    @staticmethod
    def at(config: Config, step: int) -> "Phase":
        start = config.discriminator.start_step
        if start is None or step < start:
            return Phase.RECONSTRUCTION
        return Phase.WARMUP if step < start + config.discriminator.warmup_steps else Phase.ADVERSARIAL

    @staticmethod
    def starts(config: Config) -> dict["Phase", int]:
        """The phases of a run, each with its first step."""
        start = config.discriminator.start_step or 1
        steps = sorted({1, start, start + config.discriminator.warmup_steps}, reverse=True)
        return dict(reversed({Phase.at(config, step): step for step in steps if step <= config.train.steps}.items()))


class Batch(NamedTuple):
    audio: Array
    position: Array
    """Of each example in the global batch."""


class Shared(NamedTuple):
    """What a step fixes before its first microbatch."""

    quantizer: Variables
    active: Array
    """Codebooks in use."""
    candidate_example: Array
    """[codebooks, codes]: from which example each code would be replaced, if it turns out to be dead."""
    candidate_frame: Array
    update_discriminator: Array
    scales: dict[str, Array]
    """The balancer's, for the losses in use."""


def build(config: Config, phase: Phase) -> list[Block]:
    scales = range(0 if phase is Phase.RECONSTRUCTION else len(config.discriminator.windows))
    encoder_layer = _frozen_layer if config.train.freeze == "encoder" else _layer
    return [
        block("normalise", partial(_normalise, config)),
        *(block(f"encoder/{layer.name}", partial(encoder_layer, layer)) for layer in encoder_layers(config.model)),
        block("quantizer", partial(_quantize, config)),
        *(block(f"decoder/{layer.name}", partial(_layer, layer)) for layer in decoder_layers(config.model)),
        block("rescale", partial(_rescale, config)),
        _judge("balancer", _balance),
        _judge("reconstruction", partial(_reconstruction, config)),
        *(_judge(f"discriminator/scale_{index}", partial(_discriminate, config, index)) for index in scales),
    ]


def cuts_for(config: Config, phase: Phase) -> tuple[str, ...] | None:
    """`mesh.cuts`, unless they lie in a discriminator that has not started yet."""
    cuts = config.mesh.cuts
    waiting = phase is Phase.RECONSTRUCTION and len(Phase.starts(config)) > 1
    return None if cuts and waiting and cuts[-1].startswith("discriminator/") else cuts


def by_block(networks: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """{"encoder": {"input": ...}} as {"encoder/input": ...}."""
    return {f"{network}/{layer}": value for network, layers in networks.items() for layer, value in layers.items()}


def by_network(blocks: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    networks: dict[str, dict[str, Any]] = {}
    for name, value in blocks.items():
        network, layer = name.split("/")
        networks.setdefault(network, {})[layer] = value
    return networks


def total_losses(reports: Mapping[str, Any]) -> dict[str, Array]:
    totals: dict[str, Any] = {}
    for _, report in sorted(reports.items()):
        for name, value in report.get("losses", {}).items():
            totals[name] = totals.get(name, 0) + value
    return totals


def _normalise(config: Config, _: None, batch: Batch, context: Context) -> Array:
    return normalise(config.model, batch.audio)[0].astype(config.train.precision)


def _layer(layer: Layer, params: Any, x: Array, context: Context) -> Any:
    return layer.apply({"params": params}, x)


def _frozen_layer(layer: Layer, params: Any, x: Array, context: Context) -> Any:
    return jax.lax.stop_gradient(_layer(layer, params, x, context))


def _rescale(config: Config, _: None, x: Array, context: Context) -> Array:
    original = context.batch.audio
    return rescale(finish(config.model, widen(x))[:, : original.shape[1]], normalise(config.model, original)[1])


def _quantize(config: Config, _: None, latents: Array, context: Context) -> Output:
    shared, index = context.shared, context.batch.position
    quantizer = quantizer_of(config.model, config.quantizer.decay)
    result: Any
    result, updated = quantizer.apply(shared.quantizer, latents, shared.active, mutable=["ema"])
    # Exactly one microbatch holds each candidate. It gives it the weight that averaging will take away.
    row = shared.candidate_example - index[0]
    mine = (row >= 0) & (row < len(index))
    picked = result.residuals[jnp.arange(len(row))[:, None], jnp.where(mine, row, 0), shared.candidate_frame]
    candidates = jnp.where(mine[..., None], picked * (config.train.batch_size // len(index)), 0)
    report = {"ema": updated["ema"], "candidates": candidates, "losses": {"commitment": result.commitment}}
    return Output(result.values, config.loss.commitment * result.commitment, report)


def _judge(name: str, backward: Callable[[Any, Array, Context, dict[str, Array]], Backward]) -> Block:
    """A block that does all its work on the way back."""

    def rule(params: Any, decoded: Array, context: Context) -> tuple[Array, Callable[[Any], Backward]]:
        return decoded, lambda later: backward(params, decoded, context, later or {})

    return Block(name, rule)


def _balance(_: None, decoded: Array, context: Context, cotangents: dict[str, Array]) -> Backward:
    scales = context.shared.scales
    joined = sum(scale * cotangents[name] for name, scale in scales.items())
    return Backward(None, joined, report={"norms": {name: balancer.example_norm(cotangents[name]) for name in scales}})


def _reconstruction(config: Config, _: None, decoded: Array, context: Context, later: dict[str, Array]) -> Backward:
    mel = partial(losses.mel, sample_rate=config.model.sample_rate, windows=config.loss.mel_windows)
    values, cotangents = {}, dict(later)
    for name, loss in (("waveform", losses.l1), ("mel", mel)):
        values[name], cotangents[name] = jax.value_and_grad(loss)(decoded, context.batch.audio)
    return Backward(None, cotangents, report={"losses": values})


def _discriminate(
    config: Config, index: int, params: Any, decoded: Array, context: Context, later: dict[str, Array]
) -> Backward:
    """One pass over each audio serves both networks: the hinge loss reaches the weights, the other two the audio."""
    settings, shared = config.discriminator, context.shared
    scale = DiscriminatorScale(settings.windows[index], settings.filters, settings.leaky_slope, config.train.precision)

    def judge(params: Any, audio: Array) -> Any:
        return scale.apply({"params": params}, audio)

    fake, pull_fake = jax.vjp(judge, params, decoded)
    real, pull_real = jax.vjp(lambda params: judge(params, context.batch.audio), params)
    terms: dict[str, Callable[[DiscriminatorOutput, DiscriminatorOutput], Array]] = {
        "adversarial": lambda fake, real: losses.adversarial(fake[0]),
        "feature": lambda fake, real: losses.feature(fake[1], real[1]),
        "discriminator": lambda fake, real: losses.hinge(fake[0], real[0]),
    }
    count = len(settings.windows)
    cotangents = dict(later)
    for name in ("adversarial", "feature"):
        if name in shared.scales:
            cotangents[name] = later.get(name, 0) + pull_fake(jax.grad(terms[name])(fake, real))[1] / count

    def learn() -> Any:
        to_fake, to_real = jax.grad(terms["discriminator"], (0, 1))(fake, real)
        return jax.tree.map(lambda a, b: (a + b) / count, pull_fake(to_fake)[0], pull_real(to_real)[0])

    if settings.update_probability == 1:
        grads = learn()
    else:
        grads = jax.lax.cond(shared.update_discriminator, learn, lambda: jax.tree.map(jnp.zeros_like, params))
    return Backward(
        grads, cotangents, report={"losses": {name: term(fake, real) / count for name, term in terms.items()}}
    )
