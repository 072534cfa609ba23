"""The update: from a global batch's gradients and statistics to the next state. Every layout does this alike."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array

from codec.config import Config
from codec.losses import balancer
from codec.losses.objective import ADVERSARIAL
from codec.nn.interface import Variables
from codec.nn.kernels import platforms
from codec.quantizers.interface import Update
from codec.training import optimizers
from codec.training.codec.chain import Shared, may_share_a_pass, with_blocks
from codec.training.codec.state import TrainState
from codec.training.layout.mesh_step import Metrics
from parallel.pipeline.averaging import SMALL_ARRAY


class Measured(NamedTuple):
    """Means over the global batch."""

    grads: Any
    """As the pipeline returns them."""
    losses: dict[str, Array]
    norms: dict[str, Array]
    """The size of each loss's gradient at the decoder's output."""
    statistics: Any
    """The quantizer's own."""


class Placement(Protocol):
    """Runs functions where the blocks' weights lie. That is one plain call, or with stages one call on each stage."""

    def sum_over_blocks(self, function: Callable, grads: Any) -> Any:
        """The sum of `function(gradients by network)` over the stages."""

    def update_blocks(self, function: Callable, state: TrainState, grads: Any, scalars: Any) -> tuple[TrainState, Any]:
        """`function(state, gradients by network, scalars)` returns the blocks' next state, and a value that is summed.

        It must use no other traced array, since JAX cannot close over one in a `shard_map` within another.
        """


class _Scalars(NamedTuple):
    """What the update of any block needs to know about the whole step."""

    number: Array
    rate: Array
    generator_norm: Array
    discriminator_norm: Array
    update_discriminator: Array


def update(
    config: Config,
    placement: Placement,
    state: TrainState,
    measured: Measured,
    shared: Shared,
    number: Array,
    local: bool,
) -> tuple[TrainState, Metrics]:
    """Apply the optimisers, update the quantizer and move the averages. Returns the next state and the metrics.

    A step in which anything is not finite is discarded. A `local` step leaves dead codes and averages to the next sync.
    """
    dtype, has_discriminator = state.average.weight.dtype, "discriminator" in measured.losses
    squared_norms = placement.sum_over_blocks(partial(_squared_norms, dtype), measured.grads)
    generator_norm, discriminator_norm = jnp.sqrt(squared_norms)
    finite = jnp.isfinite(generator_norm + discriminator_norm + optax.tree.norm(measured._replace(grads={})))
    # An update from an empty norm would wreck Adam's moments for hundreds of steps, so that step only measures.
    known = jnp.array([state.balancer[name].known for name in shared.multipliers], bool)
    primed = known.all() | (not config.loss.balancer)
    rate = config.optimizer.learning_rate * optimizers.schedule(config, number)
    running_norms, logged_norms = _running_norms(config, state.balancer, measured.norms, shared)
    quantizer = config.model.build_quantizer()
    settings = config.quantizer.model_copy(update={"replace_below": 0.0}) if local else config.quantizer

    def update_quantizer() -> Update:
        return Update({}) if config.stores_clips else quantizer.update(state.quantizer, measured.statistics, settings)

    # With adversarial losses only, the codec has nothing to learn from while the discriminator warms up.
    codec_learns = bool(shared.multipliers)

    def update_weights(state: TrainState, grads: Variables, scalars: _Scalars) -> tuple[TrainState, Array]:
        grads, squared_change = dict(grads), jnp.zeros((), dtype)
        discriminator_grads = grads.pop("discriminator", {})
        if codec_learns:
            state, squared_change = _update_generator(config, state, grads, scalars)
        if has_discriminator:
            state = _update_discriminator(config, state, discriminator_grads, scalars)
        return (state if local else average_weights(config, state)), squared_change

    def apply() -> tuple[TrainState, Metrics]:
        scalars = _Scalars(number, rate, generator_norm, discriminator_norm, shared.update_discriminator)
        new = state._replace(balancer=running_norms)
        new, squared_change = placement.update_blocks(update_weights, new, measured.grads, scalars)
        updated = update_quantizer()
        events = {f"codebook/{name}": value for name, value in updated.metrics.items()}
        if codec_learns and config.train.freeze == "nothing":
            new, restarted = new._replace(quantizer=updated.state), updated.restarted
        else:
            events, restarted = jax.tree.map(jnp.zeros_like, events), None
        if not local:
            new = average_codebook(config, new, restarted)
        return new, events | {"train/update_norm": jnp.sqrt(squared_change)}

    def discard() -> tuple[TrainState, Metrics]:
        """Change nothing but the count of skipped steps, and the norms that the balancer lacked."""
        norms = {
            name: jax.tree.map(partial(jnp.where, finite & ~old.known), running_norms[name], old)
            for name, old in state.balancer.items()
        }
        events = jax.eval_shape(lambda: dict(update_quantizer().metrics))
        zeros = {f"codebook/{name}": jnp.zeros_like(value) for name, value in events.items()}
        kept = state._replace(balancer=norms, skipped=state.skipped + ~finite)
        return kept, zeros | {"train/update_norm": jnp.zeros((), dtype)}

    new, events = platforms.cond(primed & finite, apply, discard)
    used = config.model.codebooks_at(config.model.bandwidths[-1])
    usage = {}
    if not config.stores_clips:
        usage = quantizer.metrics(new.quantizer, measured.statistics, used)
        usage = {**usage, "active": shared.active.mean(dtype=jnp.float32)}
    return new, {
        **{f"loss/{name}": value for name, value in measured.losses.items()},
        **{f"balancer/{name}_norm": value for name, value in logged_norms.items()},
        **{f"codebook/{name}": value for name, value in usage.items()},
        **events,
        "train/learning_rate": rate,
        "train/gradient_norm": generator_norm,
        "train/discriminator_updated": shared.update_discriminator & has_discriminator,
        "train/skipped": new.skipped,
    }


def _running_norms(
    config: Config, before: balancer.Balancer, norms: dict[str, Array], shared: Shared
) -> tuple[balancer.Balancer, dict[str, Array]]:
    """The balancer's next state, and the norms to log. A norm that the step did not measure is logged as its mean."""
    decay = config.loss.balancer_decay
    after = balancer.update(before, norms, decay)
    if not may_share_a_pass(config, shared.multipliers):
        return after, norms
    at_intervals = balancer.update(before, norms, decay, steps=shared.norm_steps)
    logged = {name: jnp.where(shared.measures_norms, norms[name], before[name].mean) for name in ADVERSARIAL}
    return after | {name: at_intervals[name] for name in ADVERSARIAL}, norms | logged


def _squared_norms(dtype: Any, grads: Variables) -> Array:
    """The squared norm of the codec's gradients, and that of the discriminator's."""
    generator = dict(grads)
    discriminator = generator.pop("discriminator", {})
    return jnp.array([_squared_norm(generator), _squared_norm(discriminator)], dtype)


def _squared_norm(tree: Any) -> Array:
    """The small arrays are summed together, since a sum over each would be a kernel for each."""
    leaves = jax.tree.leaves(tree)
    small = ravel_pytree([leaf for leaf in leaves if leaf.size < SMALL_ARRAY])[0]
    return optax.tree.norm([small, *(leaf for leaf in leaves if leaf.size >= SMALL_ARRAY)], squared=True)


def _update_generator(
    config: Config, state: TrainState, grads: Variables, scalars: _Scalars
) -> tuple[TrainState, Array]:
    """Apply the codec's optimiser. Also returns the squared norm of the change."""
    optimizer = optimizers.for_generator(config, scalars.generator_norm)
    trained = optimizers.trained(config, state.generator)
    direction, moments = optimizer.update(optimizers.trained(config, grads), state.generator_optimizer, trained)
    change = optax.tree.scale(scalars.rate, direction)
    weights = with_blocks(state.generator, optax.apply_updates(trained, change))
    squared_change = jnp.asarray(_squared_norm(change), scalars.generator_norm.dtype)
    return state._replace(generator=weights, generator_optimizer=moments), squared_change


def _update_discriminator(config: Config, state: TrainState, grads: Variables, scalars: _Scalars) -> TrainState:
    optimizer = optimizers.for_discriminator(config, scalars.discriminator_norm)
    share = optimizers.schedule(config, scalars.number, config.discriminator.start_step or 1)

    def learn() -> tuple[Any, Any]:
        direction, moments = optimizer.update(grads, state.discriminator_optimizer, state.discriminator)
        change = optax.tree.scale(share * config.optimizer.discriminator_learning_rate, direction)
        return optax.apply_updates(state.discriminator, change), moments

    before = state.discriminator, state.discriminator_optimizer
    weights, moments = platforms.cond(scalars.update_discriminator, learn, lambda: before)
    return state._replace(discriminator=weights, discriminator_optimizer=moments)


def average_weights(config: Config, state: TrainState, steps: Array | int = 1) -> TrainState:
    """Move the averaged weights, as if the weights had been what they are now for so many steps."""
    generator = _moving_average(config, state.average.generator, state.generator, state.average.weight, steps)[0]
    return state._replace(average=state.average._replace(generator=generator))


def average_codebook(config: Config, state: TrainState, restarted: Any, steps: Array | int = 1) -> TrainState:
    """Move the averaged codebook likewise. This also counts the steps, so it comes after `average_weights`."""
    latest = state.quantizer.get("codebook", {})
    codebook, weight = _moving_average(config, state.average.codebook, latest, state.average.weight, steps)
    if restarted is not None:
        # Halfway between a dead code and its replacement there is no data.
        codebook = jax.tree.map(jnp.where, restarted, latest, codebook)
    return state._replace(average=state.average._replace(codebook=codebook, weight=weight))


def _moving_average(config: Config, average: Any, latest: Any, weight: Array, steps: Array | int) -> tuple[Any, Array]:
    """The new average, and the sum of the decayed weights of all steps in it."""
    decay = config.optimizer.average_decay
    added = (1 - decay**steps) / (1 - decay)
    weight = (decay**steps * weight + added).astype(weight.dtype)
    return jax.tree.map(lambda old, new: old + (new - old) / (weight / added), average, latest), weight
