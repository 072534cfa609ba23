"""The codec's training step: draw what all devices share, run the chain of blocks over the mesh, and update.

Here every device holds the whole state, as in data-parallel training. `staged_step.py` divides the state over pipeline
stages, and `local_steps.py` lets data shards step on their own. Both take the step that is written here.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array

from codec.config import Config
from codec.losses import balancer
from codec.losses.objective import ADVERSARIAL, OwnLosses, objective_of
from codec.quantizers import usage
from codec.training.codec import chain, distillation, stored
from codec.training.codec.chain import Batch, Shared
from codec.training.codec.phases import Phase
from codec.training.codec.state import TrainState, float_dtype, shapes, with_frozen_parts, without_frozen_parts
from codec.training.codec.update import Measured, update
from codec.training.layout.mesh_step import Clips, MeshStep, Metrics
from codec.wav2vec2.network import Wav2Vec2
from parallel import Pipeline
from parallel.replicas import REPLICA

_EARLY_STEPS = 100
"""The gradients' norms change fast in so many first steps of a phase, so each of those measures them."""


class Step(MeshStep):
    """The step of one phase on one mesh. `MeshStep` compiles `advance`, and the loop calls the result."""

    config: Config
    state_shapes: TrainState
    _whole: TrainState | None = None

    def __init__(self, config: Config, mesh: Mesh, phase: Phase, losses: OwnLosses | None = None) -> None:
        whole = shapes(config, tuple(losses or ()))
        super().__init__(config, mesh, without_frozen_parts(config, whole) if config.stores_clips else whole)
        if config.stores_clips:
            self.clips_shape = stored.batch_shapes(config)
        self.phase, self._objective = phase, objective_of(config, losses)
        self.loss_weights = self._objective.in_use(phase is Phase.ADVERSARIAL)
        self.frozen = distillation.teacher(config)

    def advance(self, state: TrainState, clips: Clips, number: Array, frozen: Any) -> tuple[TrainState, Metrics]:
        state, metrics, _ = self.learn(state, self.batch_of(clips), number, frozen)
        return state, metrics

    def batch_of(self, clips: Clips) -> Batch:
        return chain.batch_of(self.config, jax.tree.map(lambda x: x.astype(float_dtype(self.config)), clips))

    def packed(self, state: Any) -> Any:
        """With stored clips the frozen parts stay on the host, so that no step spends time on them."""
        if not self.config.stores_clips:
            return state
        self._whole = self._whole or state
        return without_frozen_parts(self.config, state)

    def gather(self, state: Any) -> TrainState:
        return self._with_frozen_parts(super().gather(state))

    def _with_frozen_parts(self, state: Any) -> TrainState:
        return with_frozen_parts(state, self._whole) if self._whole else state

    def learn(
        self, state: TrainState, batch: Batch, number: Array, teacher: Wav2Vec2 | None, local: bool = False
    ) -> tuple[TrainState, Metrics, Any]:
        """Returns the next state, the metrics and the quantizer's statistics. `local` is as in `update`."""
        shared = self.draw(state, number, teacher)
        _, grads, reports = self.pipeline(self.weights(state), batch, shared)
        statistics = reports.get("quantizer", {}).get("statistics")
        measured = Measured(grads, chain.total_losses(reports), reports["balancer"]["norms"], statistics)
        state, metrics = update(self.config, self, state, measured, shared, number, local)
        if "quantizer" in reports:
            batch_usage = usage.batch_metrics(reports["quantizer"]["counts"] * len(batch.target))
            metrics = {f"codebook/{name}": value for name, value in batch_usage.items()} | metrics
        return state, metrics, statistics

    def draw(self, state: TrainState, number: Array | int, teacher: Wav2Vec2 | None = None) -> Shared:
        """What all microbatches of this step share. The random parts depend only on the seed and the step."""
        config, weights = self.config, self.loss_weights
        keys = jax.random.split(jax.random.fold_in(jax.random.key(config.train.seed), number), 4)
        if config.loss.balancer:
            multipliers = balancer.multipliers(state.balancer, weights, config.loss.reference_batch)
        else:
            multipliers = {name: jnp.asarray(weight, float_dtype(config)) for name, weight in weights.items()}
        return Shared(
            quantizer=state.quantizer,
            active=self._draw_codebook_counts(keys[0]),
            quantizer_keys=jax.random.key_data(keys[1:3]),
            update_discriminator=jax.random.uniform(keys[3], (), jnp.float32) < config.discriminator.update_probability,
            multipliers=multipliers,
            teacher=teacher,
            norm_steps=self._norm_steps(state, number),
            head_is_new=jnp.asarray(number <= config.distillation.warmup_steps),
        )

    def _draw_codebook_counts(self, key: Array) -> Array:
        """The number of codebooks for each example of the global batch."""
        settings, batch = self.config.quantizer, self.config.train.batch_size
        counts = jnp.array(self.config.dropout_counts, jnp.int32)
        choice = jax.random.randint(key, (batch,) if settings.dropout_by_example else (), 0, len(counts), jnp.int32)
        return jnp.where(jnp.arange(batch) < int(batch * settings.dropout_share), counts[choice], counts[-1])

    def _norm_steps(self, state: TrainState, number: Array | int) -> Array:
        """`Shared.norm_steps`. Every step measures early in a phase, and for as long as the balancer lacks a norm."""
        if not chain.may_share_a_pass(self.config, self.loss_weights):
            return jnp.ones((), jnp.int32)
        every = self.config.loss.separate_norms_every
        known = jnp.array([state.balancer[name].known for name in ADVERSARIAL]).all()
        early = number < Phase.starts(self.config).get(self.phase, 1) + _EARLY_STEPS
        return jnp.where(early | ~known, 1, jnp.where(number % every == 0, every, 0)).astype(jnp.int32)

    @cached_property
    def pipeline(self) -> Pipeline:
        """Takes the weights, a batch and the shared values, and returns the mean loss, gradients and reports."""
        config = self.config
        return Pipeline(
            chain.build(config, self.phase, self._objective),
            self.mesh,
            *self.argument_shapes,
            microbatches=self.microbatches,
            cuts=chain.cuts_for(config, self.phase),
            schedule=config.mesh.schedule,
            chunks=config.mesh.chunks,
        )

    @cached_property
    def argument_shapes(self) -> tuple[dict[str, Any], Batch, Shared]:
        """The shapes from which the pipeline is planned. With local steps, its batch is one replica's."""
        size = self.config.train.batch_size // self.mesh.shape.get(REPLICA, 1)

        def arguments(state: TrainState, clips: Clips, teacher: Wav2Vec2 | None) -> tuple[Any, ...]:
            batch = self.batch_of(jax.tree.map(lambda x: x[:size], clips))
            return weights_by_block(state, self.phase), batch, self.draw(state, 1, teacher)

        return jax.eval_shape(arguments, self.state_shapes, self.clips_shape, self.frozen)

    def prime(self, state: TrainState, clips: Clips, number: int) -> TrainState:
        return self(state, clips, number)[0] if self.needs_priming(state) else state

    def needs_priming(self, state: TrainState) -> bool:
        """Whether the next call will only measure a norm that the balancer lacks, and change nothing else."""
        known = (jax.device_get(state.balancer[name]).known for name in self.loss_weights)
        return self.config.loss.balancer and not all(known)

    # How the step reaches the blocks' weights. With stages, these run on the stage that holds each block.

    def weights(self, state: TrainState) -> Any:
        return weights_by_block(state, self.phase)

    def sum_over_blocks(self, function: Callable, grads: Any) -> Any:
        return function(chain.by_network(grads))

    def update_blocks(self, function: Callable, state: TrainState, grads: Any, scalars: Any) -> tuple[TrainState, Any]:
        return function(state, chain.by_network(grads), scalars)

    @property
    def trained_fields(self) -> tuple[list[str], list[str]]:
        """The placed state's fields that hold the weights which this phase trains, and those with their moments."""
        if self.phase is Phase.RECONSTRUCTION:
            return ["generator"], ["generator_optimizer"]
        return ["generator", "discriminator"], ["generator_optimizer", "discriminator_optimizer"]


def weights_by_block(state: TrainState, phase: Phase) -> dict[str, Any]:
    """The parameters of the chain in this phase, by the names of its blocks."""
    discriminator = {} if phase is Phase.RECONSTRUCTION else state.discriminator
    return chain.by_block({**state.generator, "discriminator": discriminator})
