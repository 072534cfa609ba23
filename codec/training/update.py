"""From what a global batch measured to the next state. Every layout does this alike, outside the pipeline."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from codec.config import Config
from codec.losses import balancer
from codec.nn.interface import Variables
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
    """The size of each loss's gradient at the decoder's output."""
    statistics: Any
    """The quantizer's own."""


def update(
    config: Config, state: TrainState, measured: Measured, shared: Shared, step: Array
) -> tuple[TrainState, Metrics]:
    gradient_norm = optax.tree.norm(measured.generator)
    finite = jnp.isfinite(gradient_norm + optax.tree.norm(measured._replace(generator={})))
    # An update from an empty norm would wreck Adam's moments for hundreds of steps, so that step only measures.
    known = jnp.array([state.balancer[name].known for name in shared.multipliers], bool)
    primed = known.all() | (not config.loss.balancer)
    rate = config.optimizer.learning_rate * optimizers.schedule(config, step)
    norms = balancer.update(state.balancer, measured.norms, config.loss.balancer_decay)
    quantizer = config.model.build_quantizer()
    update_quantizer = partial(quantizer.update, state.quantizer, measured.statistics, config.quantizer)

    def apply() -> tuple[TrainState, Metrics]:
        new, change = state._replace(balancer=norms), jnp.zeros_like(gradient_norm)
        # With adversarial losses only, the codec has nothing to learn from while the discriminator warms up.
        if learns := bool(shared.multipliers):
            new, change = _update_generator(config, new, measured.generator, rate)
        updated = update_quantizer()
        events = {f"codebook/{name}": value for name, value in updated.metrics.items()}
        if learns and config.train.freeze == "nothing":
            new, restarted = new._replace(quantizer=updated.state), updated.restarted
        else:
            events, restarted = jax.tree.map(jnp.zeros_like, events), None
        if measured.discriminator is not None:
            new = _update_discriminator(config, new, measured.discriminator, shared.update_discriminator, step)
        return _update_average(config, new, restarted), events | {"train/update_norm": change}

    def discard() -> tuple[TrainState, Metrics]:
        first = {name: _choose(finite & ~old.known, norms[name], old) for name, old in state.balancer.items()}
        events = jax.eval_shape(lambda: dict(update_quantizer().metrics))
        zeros = {f"codebook/{name}": jnp.zeros_like(value) for name, value in events.items()}
        kept = state._replace(balancer=first, skipped=state.skipped + ~finite)
        return kept, zeros | {"train/update_norm": jnp.zeros_like(gradient_norm)}

    new, events = jax.lax.cond(primed & finite, apply, discard)
    used = config.model.codebooks_at(config.model.bandwidths[-1])
    usage = quantizer.metrics(new.quantizer, measured.statistics, used)
    return new, {
        **{f"loss/{name}": value for name, value in measured.losses.items()},
        **{f"balancer/{name}_norm": value for name, value in measured.norms.items()},
        **{f"codebook/{name}": value for name, value in usage.items()},
        **events,
        "codebook/active": shared.active.mean(dtype=jnp.float32),
        "train/learning_rate": rate,
        "train/gradient_norm": gradient_norm,
        "train/discriminator_updated": shared.update_discriminator & (measured.discriminator is not None),
        "train/skipped": new.skipped,
    }


def _update_generator(config: Config, state: TrainState, grads: Variables, rate: Array) -> tuple[TrainState, Array]:
    """Apply the codec's optimiser. Also returns the norm of the change."""
    direction, moments = optimizers.for_generator(config).update(grads, state.generator_optimizer, state.generator)
    change = optax.tree.scale(rate, direction)
    weights: Any = optax.apply_updates(state.generator, change)
    return state._replace(generator=weights, generator_optimizer=moments), optax.tree.norm(change)


def _update_discriminator(
    config: Config, state: TrainState, grads: Variables, wanted: Array, step: Array
) -> TrainState:
    share = optimizers.schedule(config, step, config.discriminator.start_step or 1)

    def learn(weights: Variables, moments: Any) -> tuple[Any, Any]:
        direction, moments = optimizers.for_discriminator(config).update(grads, moments, weights)
        change = optax.tree.scale(share * config.optimizer.discriminator_learning_rate, direction)
        return optax.apply_updates(weights, change), moments

    weights, moments = jax.lax.cond(wanted, learn, lambda *old: old, state.discriminator, state.discriminator_optimizer)
    return state._replace(discriminator=weights, discriminator_optimizer=moments)


def _update_average(config: Config, state: TrainState, restarted: Any) -> TrainState:
    old, latest = state.average, state.quantizer.get("codebook", {})
    weight = config.optimizer.average_decay * old.weight + 1
    generator, codebook = jax.tree.map(
        lambda average, new: average + (new - average) / weight,
        (old.generator, old.codebook),
        (state.generator, latest),
    )
    if restarted is not None:
        # Halfway between a dead code and its replacement there is no data.
        codebook = jax.tree.map(jnp.where, restarted, latest, codebook)
    return state._replace(average=Average(generator, codebook, weight))


def _choose(condition: Array, new: Any, old: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), new, old)
