"""The codec's training step: draw, run the chain over the mesh, then update everything at once."""

from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array

from codec.config import Config
from codec.losses import balancer
from codec.training import chain
from codec.training.chain import Batch, Phase, Shared
from codec.training.mesh_step import MeshStep, Metrics
from codec.training.state import TrainState, float_dtype, shapes
from codec.training.update import Measured, update
from parallel import Pipeline


class Step(MeshStep):
    """The step of one phase on one mesh."""

    def __init__(self, config: Config, mesh: Mesh, phase: Phase) -> None:
        super().__init__(config, mesh, shapes(config))
        self.config, self.phase = config, phase
        self.shares = balancer.weights(config.loss, phase is Phase.ADVERSARIAL)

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

    def advance(self, state: TrainState, audio: Array, step: Array, *_: Any) -> tuple[TrainState, Metrics]:
        shared = self.draw(state, step)
        return update(self.config, state, self.measure(state, audio, shared), shared, step)
