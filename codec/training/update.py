"""From what a global batch measured to the next state. Every layout does this alike, outside the pipeline."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from codec.config import Config
from codec.families.module import quantizer_of
from codec.losses import balancer
from codec.quantizers.residual import Variables
from codec.training import optimizers
from codec.training.chain import Shared
from codec.training.mesh_step import Metrics
from codec.training.state import Average, TrainState


class Measured(NamedTuple):
    """Means over the global batch."""

    generator: Variables
    """Gradients."""
    discriminator: Variables | None
    losses: dict[str, Array]
    norms: dict[str, Array]
    ema: Variables
    candidates: Array


def update(
    config: Config, state: TrainState, measured: Measured, shared: Shared, step: Array
) -> tuple[TrainState, Metrics]:
    gradient_norm = optax.tree.norm(measured.generator)
    finite = jnp.isfinite(gradient_norm + optax.tree.norm(measured._replace(generator={})))
    # An update from an empty norm would wreck Adam's moments for hundreds of steps, so that step only measures.
    primed = jnp.stack([state.balancer[name].known for name in shared.scales]).all()
    rate = config.optimizer.learning_rate * optimizers.schedule(config, step)
    norms = balancer.update(state.balancer, measured.norms, config.loss.balancer_decay)

    def discard() -> tuple[TrainState, Array, Array]:
        first = {name: _choose(finite & ~old.known, norms[name], old) for name, old in state.balancer.items()}
        kept = state._replace(balancer=first, skipped=state.skipped + ~finite)
        return kept, jnp.zeros_like(gradient_norm), jnp.int32(0)

    def apply() -> tuple[TrainState, Array, Array]:
        new, change = _update_generator(config, state._replace(balancer=norms), measured.generator, rate)
        new, dead = _update_codebooks(config, new, measured, shared.active)
        if measured.discriminator is not None:
            new = _update_discriminator(config, new, measured.discriminator, shared.update_discriminator, step)
        return _update_average(config, new, dead), change, dead.sum(dtype=jnp.int32)

    new, change, replaced = jax.lax.cond(primed & finite, apply, discard)
    trained = config.model.codebooks_at(config.model.bandwidths[-1])
    return new, {
        **{f"loss/{name}": value for name, value in measured.losses.items()},
        **{f"balancer/{name}_norm": value for name, value in measured.norms.items()},
        **_codebook_metrics(new.quantizer["ema"]["usage"][:trained]),
        "codebook/replaced": replaced,
        "codebook/active": shared.active,
        "train/learning_rate": rate,
        "train/gradient_norm": gradient_norm,
        "train/update_norm": change,
        "train/discriminator_updated": shared.update_discriminator & (measured.discriminator is not None),
        "train/skipped": new.skipped,
    }


def _update_generator(config: Config, state: TrainState, grads: Variables, rate: Array) -> tuple[TrainState, Array]:
    """Also gives the norm of the change."""
    direction, moments = optimizers.chosen(config).update(grads, state.generator_optimizer, state.generator)
    change: Any = optax.tree.scale(rate, direction)
    if config.train.freeze == "encoder":
        # Zero gradients are not enough for a run that had moments before it was frozen.
        change["encoder"] = optax.tree.zeros_like(change["encoder"])
    weights: Any = optax.apply_updates(state.generator, change)
    return state._replace(generator=weights, generator_optimizer=moments), optax.tree.norm(change)


def _update_codebooks(config: Config, state: TrainState, measured: Measured, active: Array) -> tuple[TrainState, Array]:
    """Also says which codes were replaced."""
    old = state.quantizer
    if config.train.freeze != "nothing":
        return state, jnp.zeros(old["ema"]["usage"].shape, bool)
    # Averaging equal copies can change their last bit, and a dropped stage must not move at all.
    on = jnp.arange(config.model.codebooks) < active
    ema = jax.tree.map(lambda new, old: jax.vmap(jnp.where)(on, new, old), measured.ema, old["ema"])
    refresh = quantizer_of(config.model).refresh
    quantizer, dead = refresh(old | {"ema": ema}, measured.candidates, config.quantizer.replace_below, active)
    return state._replace(quantizer=quantizer), dead


def _update_discriminator(
    config: Config, state: TrainState, grads: Variables, wanted: Array, step: Array
) -> TrainState:
    share = optimizers.schedule(config, step, config.discriminator.start_step or 1)

    def learn(weights: Variables, moments: Any) -> tuple[Any, Any]:
        direction, moments = optimizers.adam(config).update(grads, moments, weights)
        change = optax.tree.scale(share * config.optimizer.discriminator_learning_rate, direction)
        return optax.apply_updates(weights, change), moments

    weights, moments = jax.lax.cond(wanted, learn, lambda *old: old, state.discriminator, state.discriminator_optimizer)
    return state._replace(discriminator=weights, discriminator_optimizer=moments)


def _update_average(config: Config, state: TrainState, replaced: Array) -> TrainState:
    old, centroids = state.average, state.quantizer["codebook"]["centroids"]
    weight = config.optimizer.average_decay * old.weight + 1
    latest = state.generator, centroids
    generator, blended = jax.tree.map(lambda a, b: a + (b - a) / weight, (old.generator, old.centroids), latest)
    # Halfway between a dead code and its replacement there is no data.
    return state._replace(average=Average(generator, jnp.where(replaced[..., None], centroids, blended), weight))


def _choose(condition: Array, new: Any, old: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), new, old)


def _codebook_metrics(usage: Array) -> Mapping[str, Array]:
    shares = usage / usage.sum(-1, keepdims=True)
    perplexity = jnp.exp(jax.scipy.special.entr(shares).sum(-1))
    return {
        "codebook/usage": jnp.mean(shares * usage.shape[1] >= 0.25),
        "codebook/perplexity": perplexity.mean(),
        "codebook/lowest_perplexity": perplexity.min(),
    }
