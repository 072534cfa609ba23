"""Local steps (`mesh.sync_every`): each data shard trains a replica of its own, and they meet to average.

A replica takes the ordinary `Step`, on a mesh in which it is the only data shard. The meeting is a second program,
and the only one in which data shards exchange anything.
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
from codec.losses.objective import OwnLosses
from codec.training.codec.chain import Batch
from codec.training.codec.phases import Phase
from codec.training.codec.state import TrainState
from codec.training.codec.step import Step
from codec.training.codec.update import average_codebook, average_weights
from codec.training.layout.mesh_step import MeshStep, Metrics, State
from parallel import Pipeline
from parallel.mesh import DATA, STAGE, on_each_device, put
from parallel.replicas import REPLICA, agree, mesh_of_replicas


class Replicas(NamedTuple):
    """Every array has a first axis with one entry for each data shard."""

    state: State
    statistics: Any
    """What the quantizer measured in the last step, from which a meeting replaces dead codes."""


def step_for(config: Config, mesh: Mesh, phase: Phase, losses: OwnLosses | None = None) -> MeshStep:
    """The step that the config asks for. One data shard has nobody to meet."""
    local = config.mesh.sync_every > 1 and mesh.shape[DATA] > 1
    return (LocalSteps if local else Step)(config, mesh, phase, losses)


class LocalSteps(MeshStep):
    """Between meetings, a step's metrics are those of this process's first data shard."""

    is_local = True

    def __init__(self, config: Config, mesh: Mesh, phase: Phase, losses: OwnLosses | None = None) -> None:
        self.config, self._count = config, mesh.shape[DATA]
        self._replica = replica = Step(config, mesh_of_replicas(mesh), phase, losses)
        super().__init__(config, mesh, replica.state_shapes)
        self._constants = replica._constants

    @property
    def pipeline(self) -> Pipeline:
        return self._replica.pipeline

    def meets_after(self, step: int) -> bool:
        """Whatever needs one state for all shards brings about a meeting of its own."""
        config, settings = self.config, self.config.train
        periods = config.mesh.sync_every, settings.checkpoint_every, settings.validate_every, settings.keep_every
        ends_a_phase = step == settings.steps or step + 1 in Phase.starts(config).values()
        return ends_a_phase or any(period and step % period == 0 for period in periods)

    def __call__(self, state: Replicas, audio: Array, step: int, signal: int = 0) -> tuple[Replicas, Metrics]:
        state, metrics = super().__call__(state, audio, step, signal)
        if self.meets_after(step):
            steps = next(back for back in range(1, step + 1) if self.meets_after(step - back))
            state, metrics = self.meeting(state, metrics, put(np.int32(steps), self._sharding(P())))
        return state, {name: value.addressable_data(0) for name, value in metrics.items()}

    def prime(self, state: Replicas, audio: Array, step: int) -> Replicas:
        # Shards connect at their first exchange, which fails if one is 30 s late. By the first meeting one may be.
        connect = on_each_device(self._replica.mesh, partial(agree, rounded=False), P(), P())
        jax.block_until_ready(jax.jit(connect)(put(np.zeros((), np.float32), self._sharding(P()))))
        return super().__call__(state, audio, step)[0] if self.needs_priming(state) else state

    def needs_priming(self, state: Replicas) -> bool:
        own = jax.tree.map(lambda x: x.addressable_data(0), state.state.balancer)
        return self._replica.needs_priming(state.state._replace(balancer=own))

    @cached_property
    def placed_shapes(self) -> Replicas:
        shapes = Replicas(self._replica.placed_shapes, self._replica.statistics_shapes)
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

    def place(self, state: TrainState | Replicas) -> Replicas:
        if isinstance(state, Replicas):
            return state
        zeros = jax.tree.map(lambda x: np.zeros((), x.dtype), self.placed_shapes.statistics)
        one = Replicas(self._replica.packed(state), zeros)
        return put(jax.tree.map(lambda x, all: np.broadcast_to(x, all.shape), one, self.placed_shapes), self.shardings)

    def gather(self, state: Replicas) -> TrainState:
        """Only after a meeting, when the replicas are the same and each device can give its own."""
        return self._replica.gather(self._own_replica(state.state))

    @cached_property
    def _own_replica(self) -> Callable[[State], State]:
        specs = jax.tree.map(lambda sharding: sharding.spec, self._replica.shardings)
        return jax.jit(on_each_device(self._replica.mesh, _first, (self._specs.state,), specs))

    def _argument_shardings(self) -> tuple[NamedSharding, ...]:
        return self._sharding(P(REPLICA)), self._sharding(P()), self._sharding(P((REPLICA, DATA, STAGE)))

    @property
    def _metric_sharding(self) -> NamedSharding:
        return self._sharding(P(REPLICA))

    def _highest_signal(self, signals: Array) -> Array:
        return signals.reshape(self._count, -1).max(1)

    def advance(self, state: Replicas, audio: Array, step: Array, *constants: Any) -> tuple[Replicas, Metrics]:
        def on_replica(own: Replicas, batch: Batch, step: Array, *constants: Any) -> tuple[Replicas, Metrics]:
            new, metrics, statistics = self._replica.learn(own.state, batch, step, *constants, settle=False)
            return Replicas(new, statistics), metrics

        batch = jax.tree.map(lambda x: x.reshape(self._count, -1, *x.shape[1:]), self._replica.batch_of(audio))
        return self._on_each_replica(on_replica, (state, batch), (step, *constants))

    def _on_each_replica(self, function: Callable[..., Any], own: tuple, common: tuple) -> Any:
        """Call `function(*own, *common)` with each shard's entry of `own`. Inside, its stages are still to map."""

        def on_shard(own: tuple, common: tuple) -> Any:
            return jax.tree.map(lambda x: x[None], function(*_first(own), *common))

        specs: dict[str, Any] = {"in_specs": (P(REPLICA), P()), "out_specs": P(REPLICA), "check_vma": False}
        return jax.shard_map(on_shard, mesh=self._replica.mesh, axis_names={REPLICA}, **specs)(own, common)

    @cached_property
    def meeting(self) -> Any:
        """The compiled meeting, which takes the state, the last step's metrics and the steps since the last one."""
        results = self.shardings, self._metric_sharding
        meet = jax.jit(
            self._meet, in_shardings=(*results, self._sharding(P())), out_shardings=results, donate_argnums=0
        )
        return meet.lower(*self.traced.out_info, jax.ShapeDtypeStruct((), jnp.int32)).compile()

    @cached_property
    def compiled(self) -> Any:
        self.meeting  # noqa: B018 (Compile it now, while the watchdog allows for compiling.)
        return super().compiled

    def _meet(self, state: Replicas, metrics: Metrics, steps: Array) -> tuple[Replicas, Metrics]:
        specs = self._specs, P(REPLICA)
        state, metrics = on_each_device(self._replica.mesh, self._exchange, specs, specs)(state, metrics)
        return self._on_each_replica(self._settle, (state, metrics), (steps,))

    def _exchange(self, own: Replicas, metrics: Metrics) -> tuple[Replicas, Metrics]:
        """Moments and one step's statistics are noisy estimates, so they travel in 16 bits."""
        weights, moments = self._replica.placement.learning
        exact = {name: getattr(own.state, name) for name in (*weights, "quantizer", "balancer", "skipped")}
        noisy = {name: getattr(own.state, name) for name in moments}
        exact, metrics = agree((exact, metrics), rounded=False)
        noisy, statistics = agree((noisy, own.statistics), rounded=True)
        return Replicas(own.state._replace(**exact, **noisy), statistics), metrics

    def _settle(self, own: Replicas, metrics: Metrics, steps: Array) -> tuple[Replicas, Metrics]:
        """What the steps left out: replace dead codes, and move the averaged weights."""
        config, placement, state, restarted = self.config, self._replica.placement, own.state, None
        if self._replica.trains_quantizer:
            # The moving averages have had these statistics already, and a decay of 1 keeps them still.
            settings = config.quantizer.model_copy(update={"decay": 1.0})
            updated = config.model.build_quantizer().update(state.quantizer, own.statistics, settings)
            finite = jnp.isfinite(optax.tree.norm(own.statistics))
            state = state._replace(quantizer=jax.tree.map(partial(jnp.where, finite), updated.state, state.quantizer))
            restarted, events = jax.tree.map(lambda x: x * finite, (updated.restarted, dict(updated.metrics)))
            metrics = metrics | {f"codebook/{name}": value for name, value in events.items()}

        def average(blocks: TrainState, _: Any, steps: Array) -> tuple[TrainState, Any]:
            return average_weights(config, blocks, steps), ()

        state, _ = placement.change(average, state, placement.weights(state), steps)
        return own._replace(state=average_codebook(config, state, restarted, steps)), metrics


def _first(tree: Any) -> Any:
    return jax.tree.map(lambda x: x[0], tree)
