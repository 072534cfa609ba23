"""The codec's training step: draw, run the chain over the mesh, then update everything at once."""

from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array

from codec.config import Config
from codec.losses import balancer
from codec.losses.objective import OwnLosses, objective_of
from codec.training import chain, distillation
from codec.training.chain import Batch, Shared
from codec.training.mesh_step import MeshStep, Metrics
from codec.training.phases import Phase
from codec.training.state import TrainState, float_dtype, shapes
from codec.training.update import Measured, update
from codec.wav2vec2.network import Wav2Vec2
from parallel import Pipeline


class Step(MeshStep):
    """The step of one phase on one mesh."""

    def __init__(self, config: Config, mesh: Mesh, phase: Phase, losses: OwnLosses | None = None) -> None:
        self.config, self.phase, self._objective = config, phase, objective_of(config, losses)
        super().__init__(config, mesh, shapes(config, tuple(losses or ())))
        self._weights = self._objective.in_use(phase is Phase.ADVERSARIAL)
        self._constants = (distillation.teacher(config),)

    @cached_property
    def pipeline(self) -> Pipeline:
        config, state = self.config, self._shapes

        def arguments(state: TrainState, audio: Array, teacher: Wav2Vec2 | None) -> tuple[Any, ...]:
            return *self._inputs(state, audio), self.draw(state, 1)._replace(teacher=teacher)

        examples = jax.eval_shape(arguments, state, self.audio_shape, *self._constants)
        settings: dict[str, Any] = config.mesh.model_dump(include={"microbatches", "schedule", "chunks"})
        blocks = chain.build(config, self.phase, self._objective)
        return Pipeline(blocks, self.mesh, *examples, cuts=chain.cuts_for(config, self.phase), **settings)

    def needs_priming(self, state: TrainState) -> bool:
        """Whether the next call will only measure a norm that the balancer lacks, and change nothing else."""
        known = (jax.device_get(state.balancer[name]).known for name in self._weights)
        return self.config.loss.balancer and not all(known)

    def draw(self, state: TrainState, step: Array | int) -> Shared:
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
        )

    def _draw_codebook_counts(self, key: Array) -> Array:
        """The number of codebooks for each example of the global batch."""
        model, settings, batch = self.config.model, self.config.quantizer, self.config.train.batch_size
        offered = [model.codebooks_at(bandwidth) for bandwidth in model.bandwidths]
        if not settings.bandwidth_dropout:
            return jnp.full(batch, offered[-1], jnp.int32)
        counts = jnp.array(offered if settings.dropout_to == "bandwidths" else range(1, offered[-1] + 1), jnp.int32)
        choice = jax.random.randint(key, (batch,) if settings.dropout_by_example else (), 0, len(counts), jnp.int32)
        return jnp.where(jnp.arange(batch) < int(batch * settings.dropout_share), counts[choice], counts[-1])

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
        discriminator = grads.pop("discriminator", None)
        return Measured(grads, discriminator, losses, reports["balancer"]["norms"], reports["quantizer"]["statistics"])

    def advance(self, state: TrainState, audio: Array, step: Array, *constants: Any) -> tuple[TrainState, Metrics]:
        shared = self.draw(state, step)._replace(teacher=constants[0])
        return update(self.config, state, self.measure(state, audio, shared), shared, step)
