"""One training step: draw, run the chain over the mesh, then update everything at once."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh
from jaxtyping import Array

from codec.config import Config
from codec.model.encodec import quantizer_of
from codec.model.quantizer import Variables
from codec.training import balancer, chain, optimizers
from codec.training.chain import Batch, Phase, Shared
from codec.training.state import Average, TrainState, float_dtype, shapes
from parallel import Pipeline
from parallel.mesh import by_device, by_example, put, replicated, sliced

Metrics = dict[str, Array]


class Measured(NamedTuple):
    """What the chain gives for a global batch, whatever the layout."""

    generator: Variables
    discriminator: Variables | None
    losses: dict[str, Array]
    norms: dict[str, Array]
    ema: Variables
    candidates: Array


class Step:
    """The step of one phase on one mesh. Steps are numbered from 1."""

    def __init__(self, config: Config, mesh: Mesh, phase: Phase) -> None:
        self.config, self.mesh, self.phase = config, mesh, phase
        self.shares = balancer.weights(config.loss, phase is Phase.ADVERSARIAL)
        self.audio_shape = jax.ShapeDtypeStruct(
            (config.train.batch_size, config.clip_samples, config.model.channels), jnp.float32
        )

    @cached_property
    def shardings(self) -> TrainState:
        state = shapes(self.config)
        shardings = jax.tree.map(lambda _: replicated(self.mesh), state)
        if self.config.mesh.shard_optimizer:
            moments = {name: getattr(state, name) for name in ("generator_optimizer", "discriminator_optimizer")}
            shardings = shardings._replace(**jax.tree.map(lambda leaf: sliced(self.mesh, leaf.shape), moments))
        return shardings

    @cached_property
    def pipeline(self) -> Pipeline:
        config, state = self.config, shapes(self.config)
        examples = jax.eval_shape(
            lambda state, audio: (*self._inputs(state, audio), self.draw(state, 1)), state, self.audio_shape
        )
        settings: dict[str, Any] = {"microbatches": config.mesh.microbatches, "schedule": config.mesh.schedule}
        return Pipeline(
            chain.build(config, self.phase), self.mesh, *examples, cuts=chain.cuts_for(config, self.phase), **settings
        )

    @cached_property
    def lowered(self) -> Any:
        mesh, everywhere = self.mesh, replicated(self.mesh)
        given = self.shardings, by_example(mesh), everywhere, by_device(mesh)
        step = jax.jit(self._step, in_shardings=given, out_shardings=(self.shardings, everywhere), donate_argnums=0)
        integers = (jax.ShapeDtypeStruct(shape, jnp.int32) for shape in ((), (mesh.size,)))
        return step.lower(shapes(self.config), self.audio_shape, *integers)

    @cached_property
    def compiled(self) -> Any:
        return self.lowered.compile()

    def __call__(self, state: TrainState, audio: Array, step: int, signal: int = 0) -> tuple[TrainState, Metrics]:
        """The `signal` metric is the highest that any process gave, so that all can stop at the same step."""
        number = put(np.int32(step), replicated(self.mesh))
        return self.compiled(state, audio, number, put(np.full(self.mesh.size, signal, np.int32), by_device(self.mesh)))

    def place(self, state: TrainState) -> TrainState:
        return put(state, self.shardings)

    def gather(self, state: TrainState) -> TrainState:
        """A whole copy on every device. All processes must call this."""
        return jax.device_put(state, replicated(self.mesh)) if self.config.mesh.shard_optimizer else state

    def needs_priming(self, state: TrainState) -> bool:
        """Whether the next call will only measure a norm that the balancer lacks, and change nothing else."""
        return not all(jax.device_get(state.balancer[name]).known for name in self.shares)

    def draw(self, state: TrainState, step: Array | int) -> Shared:
        config, model = self.config, self.config.model
        keys = jax.random.split(jax.random.fold_in(jax.random.key(config.train.seed), step), 4)
        counts = [model.codebooks_at(bandwidth) for bandwidth in model.bandwidths]
        counts = counts if config.quantizer.bandwidth_dropout else counts[-1:]
        codes = (model.codebooks, model.codebook_size)
        return Shared(
            state.quantizer,
            jnp.array(counts, jnp.int32)[jax.random.randint(keys[0], (), 0, len(counts), jnp.int32)],
            jax.random.randint(keys[1], codes, 0, config.train.batch_size, jnp.int32),
            jax.random.randint(keys[2], codes, 0, model.frames(config.clip_samples), jnp.int32),
            jax.random.uniform(keys[3], (), jnp.float32) < config.discriminator.update_probability,
            balancer.scales(state.balancer, self.shares, config.loss.reference_batch),
        )

    def _inputs(self, state: TrainState, audio: Array) -> tuple[dict[str, Any], Batch]:
        networks = dict(state.generator)
        if self.phase is not Phase.RECONSTRUCTION:
            networks["discriminator"] = state.discriminator
        batch = Batch(audio.astype(float_dtype(self.config)), jnp.arange(len(audio), dtype=jnp.int32))
        return chain.by_block(networks), batch

    def measure(self, state: TrainState, audio: Array, shared: Shared) -> Measured:
        params, batch = self._inputs(state, audio)
        _, placed, reports = self.pipeline(self.pipeline.place(params), batch, shared)
        grads, losses = chain.by_network(self.pipeline.gather(placed)), chain.total_losses(reports)
        discriminator, quantizer = grads.pop("discriminator", None), reports["quantizer"]
        return Measured(
            grads, discriminator, losses, reports["balancer"]["norms"], quantizer["ema"], quantizer["candidates"]
        )

    def _step(self, state: TrainState, audio: Array, step: Array, signals: Array) -> tuple[TrainState, Metrics]:
        shared = self.draw(state, step)
        state, metrics = self.update(state, self.measure(state, audio, shared), shared, step)
        return state, metrics | {"signal": signals.max()}

    def update(self, state: TrainState, measured: Measured, shared: Shared, step: Array) -> tuple[TrainState, Metrics]:
        config = self.config
        gradient_norm = optax.tree.norm(measured.generator)
        finite = jnp.isfinite(gradient_norm + optax.tree.norm(measured._replace(generator={})))
        # An update from an empty norm would wreck Adam's moments for hundreds of steps, so that step only measures.
        primed = jnp.stack([state.balancer[name].known for name in self.shares]).all()
        rate = config.optimizer.learning_rate * optimizers.schedule(config, step)
        norms = balancer.update(state.balancer, measured.norms, config.loss.balancer_decay)

        def discard() -> tuple[TrainState, Array, Array]:
            first = {name: _choose(finite & ~old.known, norms[name], old) for name, old in state.balancer.items()}
            return (
                state._replace(balancer=first, skipped=state.skipped + ~finite),
                jnp.zeros_like(gradient_norm),
                jnp.int32(0),
            )

        def apply() -> tuple[TrainState, Array, Array]:
            generator, moments, change = _descend(
                optimizers.for_generator(config), state.generator, state.generator_optimizer, measured.generator, rate
            )
            if config.train.freeze == "encoder":
                # Zero gradients are not enough for a run that had moments before it was frozen.
                generator["encoder"] = state.generator["encoder"]
            quantizer, dead = self._update_codebooks(state.quantizer, measured, shared.active)
            centroids = quantizer["codebook"]["centroids"]
            average = _average(state.average, generator, centroids, dead, config.optimizer.average_decay)
            new = state._replace(
                generator=generator, generator_optimizer=moments, quantizer=quantizer, balancer=norms, average=average
            )
            if measured.discriminator is not None:
                new = self._update_discriminator(new, measured.discriminator, shared.update_discriminator, step)
            return new, change, dead.sum(dtype=jnp.int32)

        new, change, replaced = jax.lax.cond(primed & finite, apply, discard)
        return new, {
            **{f"loss/{name}": value for name, value in measured.losses.items()},
            **{f"balancer/{name}_norm": value for name, value in measured.norms.items()},
            **_codebook_metrics(
                new.quantizer["ema"]["usage"][: config.model.codebooks_at(config.model.bandwidths[-1])]
            ),
            "codebook/replaced": replaced,
            "codebook/active": shared.active,
            "train/learning_rate": rate,
            "train/gradient_norm": gradient_norm,
            "train/update_norm": change,
            "train/discriminator_updated": shared.update_discriminator & (measured.discriminator is not None),
            "train/skipped": new.skipped,
        }

    def _update_codebooks(self, old: Variables, measured: Measured, active: Array) -> tuple[Variables, Array]:
        if self.config.train.freeze != "nothing":
            return old, jnp.zeros(old["ema"]["usage"].shape, bool)
        # Averaging equal copies can change their last bit, and a dropped stage must not move at all.
        on = jnp.arange(self.config.model.codebooks) < active
        ema = jax.tree.map(lambda new, old: jax.vmap(jnp.where)(on, new, old), measured.ema, old["ema"])
        quantizer = quantizer_of(self.config.model)
        return quantizer.refresh(old | {"ema": ema}, measured.candidates, self.config.quantizer.replace_below, active)

    def _update_discriminator(self, state: TrainState, grads: Variables, wanted: Array, step: Array) -> TrainState:
        config = self.config
        rate = config.optimizer.discriminator_learning_rate * optimizers.schedule(
            config, step, config.discriminator.start_step or 1
        )
        old = state.discriminator, state.discriminator_optimizer
        weights, moments = jax.lax.cond(
            wanted, lambda: _descend(optimizers.for_discriminator(config), *old, grads, rate)[:2], lambda: old
        )
        return state._replace(discriminator=weights, discriminator_optimizer=moments)


def _choose(condition: Array, new: Any, old: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), new, old)


def _descend(
    optimizer: optax.GradientTransformation, params: Any, moments: Any, grads: Any, rate: Array
) -> tuple[Any, Any, Array]:
    """New parameters and moments, and the norm of the change."""
    direction, moments = optimizer.update(grads, moments, params)
    change = optax.tree.scale(rate, direction)
    return optax.apply_updates(params, change), moments, optax.tree.norm(change)


def _average(old: Average, generator: Variables, centroids: Array, replaced: Array, decay: float) -> Average:
    weight = decay * old.weight + 1
    generator, blended = jax.tree.map(
        lambda a, b: a + (b - a) / weight, (old.generator, old.centroids), (generator, centroids)
    )
    # Halfway between a dead code and its replacement there is no data.
    return Average(generator, jnp.where(replaced[..., None], centroids, blended), weight)


def _codebook_metrics(usage: Array) -> Mapping[str, Array]:
    shares = usage / usage.sum(-1, keepdims=True)
    perplexity = jnp.exp(jax.scipy.special.entr(shares).sum(-1))
    return {
        "codebook/usage": jnp.mean(shares * usage.shape[1] >= 0.25),
        "codebook/perplexity": perplexity.mean(),
        "codebook/lowest_perplexity": perplexity.min(),
    }
