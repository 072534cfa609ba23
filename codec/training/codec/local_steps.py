"""Local steps (`mesh.sync_every`): each data shard trains a replica of its own, and now and then they sync.

A replica takes the ordinary step, on a mesh in which it is the only data shard. The sync averages the replicas. It is
a second program, and the only one in which data shards exchange anything.
"""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array

from codec.config import Config
from codec.training.codec import chain
from codec.training.codec.chain import Batch, Shared
from codec.training.codec.phases import Phase
from codec.training.codec.state import TrainState
from codec.training.codec.step import Step
from codec.training.codec.update import average_codebook, average_weights
from codec.training.layout.mesh_step import Clips, MeshStep, Metrics, Placed, State
from parallel import Context, Pipeline
from parallel.mesh import DATA, STAGE, on_each_device, put
from parallel.replicas import REPLICA, average_replicas


class Replicas(NamedTuple):
    """Every array has a first axis with one entry for each data shard."""

    state: Placed
    statistics: Any
    """What the quantizer measured in the last step, from which a sync replaces dead codes."""


class LocalSteps(MeshStep):
    """Runs `replica`, a step on `mesh_of_replicas(mesh)`. Between syncs, metrics are this process's first shard's."""

    config: Config
    is_local = True
    _compiled_sync: Any = None

    def __init__(self, mesh: Mesh, replica: Step) -> None:
        super().__init__(replica.config, mesh, replica.state_shapes)
        self._replica, self._count, self.frozen = replica, mesh.shape[DATA], replica.frozen
        self.clips_shape = replica.clips_shape

    @property
    def pipeline(self) -> Pipeline:
        return self._replica.pipeline

    def syncs_after(self, number: int) -> bool:
        """A checkpoint, a validation and the end of a phase need one state for all shards, so they add a sync."""
        config, settings = self.config, self.config.train
        periods = config.mesh.sync_every, settings.checkpoint_every, settings.validate_every, settings.keep_every
        ends_a_phase = number == settings.steps or number + 1 in Phase.starts(config).values()
        return ends_a_phase or any(period and number % period == 0 for period in periods)

    def __call__(self, state: Replicas, clips: Clips, number: int, signal: int = 0) -> tuple[Replicas, Metrics]:
        state, metrics = super().__call__(state, clips, number, signal)
        if self.syncs_after(number):
            steps = next(back for back in range(1, number + 1) if self.syncs_after(number - back))
            state, metrics = self.compile_sync()(state, metrics, put(np.int32(steps), self._sharding(P())))
        return state, {name: value.addressable_data(0) for name, value in metrics.items()}

    def advance(self, state: Replicas, clips: Clips, number: Array, frozen: Any) -> tuple[Replicas, Metrics]:
        def on_replica(replica: Replicas, batch: Batch, number: Array, teacher: Any) -> tuple[Replicas, Metrics]:
            new, metrics, statistics = self._replica.learn(replica.state, batch, number, teacher, local=True)
            return Replicas(new, statistics), metrics

        batch = jax.tree.map(lambda x: x.reshape(self._count, -1, *x.shape[1:]), self._replica.batch_of(clips))
        return self._on_each_replica(on_replica, (state, batch), (number, frozen))

    def compile(self) -> Any:
        program = super().compile()
        self.compile_sync()
        return program

    def prime(self, state: Replicas, clips: Clips, number: int) -> Replicas:
        # Shards connect at their first exchange, which fails if one is 30 s late. By the first sync one may be.
        connect = on_each_device(self._replica.mesh, partial(average_replicas, rounded=False), P(), P())
        jax.block_until_ready(jax.jit(connect)(put(np.zeros((), np.float32), self._sharding(P()))))
        first_balancer = jax.tree.map(lambda x: x.addressable_data(0), state.state.balancer)
        if self._replica.needs_priming(state.state._replace(balancer=first_balancer)):
            return super().__call__(state, clips, number)[0]
        return state

    def place(self, state: State | Replicas) -> Replicas:
        if isinstance(state, Replicas):
            return state
        zeros = jax.tree.map(lambda x: np.zeros((), x.dtype), self.placed_shapes.statistics)
        one = Replicas(self._replica.packed(state), zeros)
        copies = jax.tree.map(lambda x, placed: np.broadcast_to(x, placed.shape), one, self.placed_shapes)
        return put(copies, self.shardings)

    def gather(self, state: Replicas) -> State:
        """Call this only after a sync, when the replicas are the same and each device can give its own."""
        return self._replica.gather(self._without_replica_axis(state.state))

    @cached_property
    def _without_replica_axis(self) -> Callable[[Placed], Placed]:
        specs = jax.tree.map(lambda sharding: sharding.spec, self._replica.shardings)
        return jax.jit(on_each_device(self._replica.mesh, _first, (self._specs.state,), specs))

    @cached_property
    def placed_shapes(self) -> Replicas:
        shapes = Replicas(self._replica.placed_shapes, _statistics_shapes(self.config, *self._replica.argument_shapes))
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct((self._count, *x.shape), x.dtype), shapes)

    @cached_property
    def shardings(self) -> Replicas:
        return jax.tree.map(self._sharding, self._specs)

    @cached_property
    def _specs(self) -> Replicas:
        state = jax.tree.map(lambda sharding: P(REPLICA, *sharding.spec), self._replica.shardings)
        return Replicas(state, jax.tree.map(lambda _: P(REPLICA), self.placed_shapes.statistics))

    def _sharding(self, spec: P) -> NamedSharding:
        return NamedSharding(self._replica.mesh, spec)

    def _other_shardings(self) -> tuple[NamedSharding, ...]:
        return tuple(map(self._sharding, (P(REPLICA), P(), P((REPLICA, DATA, STAGE)), P(REPLICA))))

    def _highest_signal(self, signals: Array) -> Array:
        return signals.reshape(self._count, -1).max(1)

    def _on_each_replica(self, function: Callable[..., Any], divided: tuple, common: tuple) -> Any:
        """Call `function(*divided, *common)` on each data shard, with that shard's entry of each array in `divided`."""

        def on_shard(divided: tuple, common: tuple) -> Any:
            return jax.tree.map(lambda x: x[None], function(*_first(divided), *common))

        specs: dict[str, Any] = {"in_specs": (P(REPLICA), P()), "out_specs": P(REPLICA), "check_vma": False}
        return jax.shard_map(on_shard, mesh=self._replica.mesh, axis_names={REPLICA}, **specs)(divided, common)

    def compile_sync(self) -> Any:
        """The sync's program, which takes the state, the last step's metrics and the steps since the last sync."""
        if self._compiled_sync is None:
            results = self.shardings, self._sharding(P(REPLICA))
            arguments = *results, self._sharding(P())
            sync = jax.jit(self._sync, in_shardings=arguments, out_shardings=results, donate_argnums=0)
            self._compiled_sync = sync.lower(*self.traced.out_info, jax.ShapeDtypeStruct((), jnp.int32)).compile()
        return self._compiled_sync

    def _sync(self, state: Replicas, metrics: Metrics, steps: Array) -> tuple[Replicas, Metrics]:
        specs = self._specs, P(REPLICA)
        state, metrics = on_each_device(self._replica.mesh, self._average, specs, specs)(state, metrics)
        return self._on_each_replica(self._finish_update, (state, metrics), (steps,))

    def _average(self, replica: Replicas, metrics: Metrics) -> tuple[Replicas, Metrics]:
        """Moments and one step's statistics are noisy estimates, so they travel in 16 bits."""
        weights, moments = self._replica.trained_fields
        exact = {name: getattr(replica.state, name) for name in (*weights, "quantizer", "balancer", "skipped")}
        noisy = {name: getattr(replica.state, name) for name in moments}
        exact, metrics = average_replicas((exact, metrics), rounded=False)
        noisy, statistics = average_replicas((noisy, replica.statistics), rounded=True)
        return Replicas(replica.state._replace(**exact, **noisy), statistics), metrics

    def _finish_update(self, replica: Replicas, metrics: Metrics, steps: Array) -> tuple[Replicas, Metrics]:
        """Do what the last `steps` local updates left out: replace dead codes, and move the averaged weights."""
        config, step, state, restarted = self.config, self._replica, replica.state, None
        if step.loss_weights and config.train.freeze == "nothing":
            # The moving averages have had these statistics already, and a decay of 1 keeps them still.
            settings = config.quantizer.model_copy(update={"decay": 1.0})
            updated = config.model.build_quantizer().update(state.quantizer, replica.statistics, settings)
            finite = jnp.isfinite(optax.tree.norm(replica.statistics))
            state = state._replace(quantizer=jax.tree.map(partial(jnp.where, finite), updated.state, state.quantizer))
            restarted, events = jax.tree.map(lambda x: x * finite, (updated.restarted, dict(updated.metrics)))
            metrics = metrics | {f"codebook/{name}": value for name, value in events.items()}

        def average(blocks: TrainState, _: Any, steps: Array) -> tuple[TrainState, Any]:
            return average_weights(config, blocks, steps), ()

        unread_grads = step.weights(state)
        state, _ = step.update_blocks(average, state, unread_grads, steps)
        return replica._replace(state=average_codebook(config, state, restarted, steps)), metrics


def _statistics_shapes(config: Config, weights: dict[str, Any], batch: Batch, shared: Shared) -> Any:
    """The shapes of the statistics that the quantizer's block reports, given those of the pipeline's arguments."""
    if config.stores_clips:
        return None
    shape = len(batch.target), config.model.frames(config.clip_samples), config.model.latent_dim
    latents = jax.ShapeDtypeStruct(shape, config.train.precision)
    output = jax.eval_shape(partial(chain.quantize, config), weights.get("quantizer"), latents, Context(batch, shared))
    return output.report["statistics"]


def _first(tree: Any) -> Any:
    return jax.tree.map(lambda x: x[0], tree)
