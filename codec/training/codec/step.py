"""The codec's training step: draw, run the chain over the mesh, then update everything at once."""

from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array

from codec.config import Config
from codec.losses import balancer
from codec.losses.objective import ADVERSARIAL, OwnLosses, objective_of
from codec.quantizers import usage
from codec.training.codec import chain, distillation
from codec.training.codec.chain import Batch, Shared
from codec.training.codec.phases import Phase
from codec.training.codec.placement import ByStage, Placement, StagedState, Whole, weights_by_block
from codec.training.codec.state import TrainState, float_dtype, shapes
from codec.training.codec.update import Measured, update
from codec.training.layout.mesh_step import MeshStep, Metrics, State
from codec.wav2vec2.network import Wav2Vec2
from parallel import Pipeline
from parallel.mesh import stages_to_host, to_host
from parallel.replicas import REPLICA

_MEASURED_AT_FIRST = 100


class Step(MeshStep):
    """The step of one phase on one mesh. On a mesh of replicas, it is the step of one replica."""

    def __init__(self, config: Config, mesh: Mesh, phase: Phase, losses: OwnLosses | None = None) -> None:
        self.config, self.phase, self._objective = config, phase, objective_of(config, losses)
        super().__init__(config, mesh, shapes(config, tuple(losses or ())))
        self._weights = self._objective.in_use(phase is Phase.ADVERSARIAL)
        self._constants = (distillation.teacher(config),)
        self._has_discriminator = phase is not Phase.RECONSTRUCTION

    @cached_property
    def pipeline(self) -> Pipeline:
        config, examples = self.config, self._examples
        settings: dict[str, Any] = config.mesh.model_dump(include={"schedule", "chunks"})
        settings["microbatches"] = self.microbatches
        blocks = chain.build(config, self.phase, self._objective)
        return Pipeline(blocks, self.mesh, *examples, cuts=chain.cuts_for(config, self.phase), **settings)

    @cached_property
    def _examples(self) -> tuple[Any, ...]:
        """The shapes of the pipeline's parameters, batch and shared values."""
        clips = self.config.train.batch_size // self.mesh.shape.get(REPLICA, 1)

        def arguments(state: TrainState, audio: Array, teacher: Wav2Vec2 | None) -> tuple[Any, ...]:
            shared = self.draw(state, 1)._replace(teacher=teacher)
            return weights_by_block(state, self._has_discriminator), self.batch_of(audio[:clips]), shared

        return jax.eval_shape(arguments, self.state_shapes, self.audio_shape, *self._constants)

    @cached_property
    def placement(self) -> Placement:
        if self.pipeline.weights is None:
            return Whole(self.state_shapes, self._has_discriminator)
        return ByStage(self.config, self.state_shapes, self._has_discriminator, self.mesh, self.pipeline.weights)

    @property
    def placed_shapes(self) -> State:
        return self.placement.shapes

    @cached_property
    def shardings(self) -> State:
        if not isinstance(self.placement, ByStage):
            return super().shardings
        specs = jax.tree.broadcast(self.placement.specs, self.placed_shapes)
        return jax.tree.map(lambda spec: NamedSharding(self.mesh, spec), specs)

    @cached_property
    def statistics_shapes(self) -> Any:
        """Those of what the quantizer measures in a step."""
        return chain.statistics_shapes(self.config, *self._examples)

    @property
    def trains_quantizer(self) -> bool:
        return bool(self._weights) and self.config.train.freeze == "nothing"

    def packed(self, state: State) -> State:
        """A state in the form that the devices hold, which it may have already."""
        if isinstance(self.placement, ByStage) and isinstance(state, TrainState):
            return self.placement.pack(state)
        return state

    def place(self, state: State) -> State:
        return super().place(self.packed(state))

    def gather(self, state: State) -> TrainState:
        if not isinstance(self.placement, ByStage):
            return super().gather(state)
        buffers = jax.tree.map(partial(stages_to_host, self.mesh), state[:3])
        return self.placement.unpack(StagedState(*buffers, *to_host(state[3:])))

    def needs_priming(self, state: State) -> bool:
        """Whether the next call will only measure a norm that the balancer lacks, and change nothing else."""
        known = (jax.device_get(state.balancer[name]).known for name in self._weights)
        return self.config.loss.balancer and not all(known)

    def draw(self, state: State, step: Array | int) -> Shared:
        """What all microbatches of this step share. The random parts depend only on the seed and the step."""
        config = self.config
        keys = jax.random.split(jax.random.fold_in(jax.random.key(config.train.seed), step), 4)
        if config.loss.balancer:
            multipliers = balancer.multipliers(state.balancer, self._weights, config.loss.reference_batch)
        else:
            multipliers = {name: jnp.asarray(weight, float_dtype(config)) for name, weight in self._weights.items()}
        return Shared(
            state.quantizer,
            self._draw_codebook_counts(keys[0]),
            jax.random.key_data(keys[1:3]),
            jax.random.uniform(keys[3], (), jnp.float32) < config.discriminator.update_probability,
            multipliers,
            span=self._span(state, step),
            head_is_new=jnp.asarray(step <= config.distillation.warmup_steps),
        )

    def _span(self, state: State, step: Array | int) -> Array | None:
        """What `Shared.span` describes. The norms change fast at first, so every step measures them then."""
        every = self.config.loss.separate_norms_every
        if every == 1 or not set(ADVERSARIAL) <= self._weights.keys():
            return None
        known = jnp.array([state.balancer[name].known for name in ADVERSARIAL]).all()
        early = step < Phase.starts(self.config).get(self.phase, 1) + _MEASURED_AT_FIRST
        return jnp.where(early | ~known, 1, jnp.where(step % every == 0, every, 0)).astype(jnp.int32)

    def _draw_codebook_counts(self, key: Array) -> Array:
        """The number of codebooks for each example of the global batch."""
        model, settings, batch = self.config.model, self.config.quantizer, self.config.train.batch_size
        offered = [model.codebooks_at(bandwidth) for bandwidth in model.bandwidths]
        if not settings.bandwidth_dropout:
            return jnp.full(batch, offered[-1], jnp.int32)
        counts = jnp.array(offered if settings.dropout_to == "bandwidths" else range(1, offered[-1] + 1), jnp.int32)
        choice = jax.random.randint(key, (batch,) if settings.dropout_by_example else (), 0, len(counts), jnp.int32)
        return jnp.where(jnp.arange(batch) < int(batch * settings.dropout_share), counts[choice], counts[-1])

    def batch_of(self, audio: Array) -> Batch:
        return Batch(audio.astype(float_dtype(self.config)), jnp.arange(len(audio), dtype=jnp.int32))

    def advance(self, state: State, audio: Array, step: Array, *constants: Any) -> tuple[State, Metrics]:
        return self.learn(state, self.batch_of(audio), step, *constants, settle=True)[:2]

    def learn(
        self, state: State, batch: Batch, step: Array, *constants: Any, settle: bool
    ) -> tuple[State, Metrics, Any]:
        """The next state, the metrics and the quantizer's statistics. `settle` is as in `update`."""
        shared = self.draw(state, step)._replace(teacher=constants[0])
        _, grads, reports = self.pipeline(self.placement.weights(state), batch, shared)
        statistics = reports["quantizer"]["statistics"]
        measured = Measured(grads, chain.total_losses(reports), reports["balancer"]["norms"], statistics)
        state, metrics = update(self.config, self.placement, state, measured, shared, step, settle)
        of_the_batch = usage.batch_metrics(reports["quantizer"]["counts"] * len(batch.audio))
        return state, {f"codebook/{name}": value for name, value in of_the_batch.items()} | metrics, statistics
