"""One training step: draw, run the chain over the mesh, then update everything at once."""

from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array

from codec.config import Config
from codec.training import balancer, chain
from codec.training.chain import Batch, Phase, Shared
from codec.training.state import TrainState, float_dtype, shapes
from codec.training.update import Measured, Metrics, update
from parallel import Pipeline
from parallel.mesh import by_device, by_example, put, replicated, sliced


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
        state, metrics = update(self.config, state, self.measure(state, audio, shared), shared, step)
        return state, metrics | {"signal": signals.max()}
