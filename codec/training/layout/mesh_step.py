"""Compiling a training step for a mesh, and moving its state to and from the devices, whatever it trains."""

from abc import ABC, abstractmethod
from contextlib import nullcontext
from functools import cached_property
from typing import Any, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array

from codec.config.run import RunConfig
from codec.errors import CodecError
from codec.nn.kernels import platforms
from codec.training.layout import microbatches
from parallel import Pipeline
from parallel.mesh import by_device, by_example, put, replicated, sliced

Metrics = dict[str, Array]
Clips = Any
"""A batch: [batch, samples, channels] audio, or a tuple of arrays that each have a row for each example."""
Placed = Any
"""A state as it lies on the devices. Its form depends on the layout, so only the step that placed it may read it."""
_SIGNS_OF_NO_MEMORY = ("RESOURCE_EXHAUSTED", "No valid config found")
"""The second comes from a GPU's autotuner, which needs memory to time its candidates."""


class State(Protocol):
    """What the loop needs of a task's state, which is a pytree that is the same in every layout."""

    @property
    def skipped(self) -> Array:
        """The number of steps that were dropped because something in them was not finite."""

    @property
    def moments(self) -> Any:
        """The optimisers' states."""

    def with_moments(self, moments: Any) -> Self: ...


def without_moments(state: State) -> State:
    """All that validating and exporting read. The moments are about half of a state's memory."""
    return state.with_moments(jax.tree.map(lambda _: None, state.moments))


class DoesNotFit(CodecError):
    """The compiler found that the step needs more memory than a device has."""


class MeshStep(ABC):
    """A subclass writes one step as `advance`. Calling the instance runs that, compiled. Steps are numbered from 1."""

    is_local = False
    """Whether the data shards have the same state only after the steps that `syncs_after` names."""
    frozen: Any = None
    """Weights that the step reads and never changes. Every device gets a copy, and `advance` takes it."""

    def __init__(self, config: RunConfig, mesh: Mesh, shapes: State) -> None:
        self.config, self.mesh, self.state_shapes = config, mesh, shapes
        self.microbatches = microbatches.preferred(config, mesh)
        shape = config.train.batch_size, config.drawn_samples, config.model.channels
        self.clips_shape: Clips = jax.ShapeDtypeStruct(shape, jnp.float32)

    @property
    @abstractmethod
    def pipeline(self) -> Pipeline: ...

    @abstractmethod
    def advance(self, state: Placed, clips: Clips, number: Array, frozen: Any) -> tuple[Placed, Metrics]:
        """A pure function that takes step `number` on a global batch, and returns the next state and the metrics."""

    def __call__(self, state: Placed, clips: Clips, number: int, signal: int = 0) -> tuple[Placed, Metrics]:
        """The metric `signal` is the highest that any process gave, so that all can stop at the same step."""
        on_devices = put(np.int32(number), replicated(self.mesh))
        signals = put(np.full(self.mesh.size, signal, np.int32), by_device(self.mesh))
        return self._compiled(state, clips, on_devices, signals, self._placed_frozen)

    def prime(self, state: Placed, clips: Clips, number: int) -> Placed:
        """The placed state after whatever this program has to do once, before its first step."""
        return state

    def syncs_after(self, number: int) -> bool:
        return True

    def place(self, state: State) -> Placed:
        return put(self.packed(state), self.shardings)

    def packed(self, state: State) -> Placed:
        """A state in the form that the devices hold, which it may have already."""
        return state

    def gather(self, state: Placed) -> State:
        """The inverse of `place`. All processes must call this."""
        return jax.device_put(state, replicated(self.mesh)) if self.config.mesh.shard_optimizer else state

    @property
    def placed_shapes(self) -> Placed:
        return self.state_shapes

    @cached_property
    def shardings(self) -> Placed:
        shardings = jax.tree.map(lambda _: replicated(self.mesh), self.state_shapes)
        if not self.config.mesh.shard_optimizer:
            return shardings
        return shardings.with_moments(jax.tree.map(lambda x: sliced(self.mesh, x.shape), self.state_shapes.moments))

    def compile(self) -> Any:
        """The step's program. The first call compiles it, and whatever else later steps need."""
        return self._compiled

    @cached_property
    def _compiled(self) -> Any:
        try:
            return self.traced.lower().compile()
        except jax.errors.JaxRuntimeError as error:
            if not any(sign in str(error) for sign in _SIGNS_OF_NO_MEMORY):
                raise
            raise DoesNotFit(f"The step does not fit. Raise mesh.microbatches. {str(error).splitlines()[0]}") from None

    @cached_property
    def traced(self) -> Any:
        clips, everywhere, signals, metrics = self._other_shardings()
        arguments = self.shardings, clips, everywhere, signals, everywhere
        step = jax.jit(self._step, in_shardings=arguments, out_shardings=(self.shardings, metrics), donate_argnums=0)
        integers = (jax.ShapeDtypeStruct(shape, jnp.int32) for shape in ((), (self.mesh.size,)))
        # Tracing the other platforms' implementations too would only take time.
        with platforms.forcing(platforms.forced() or self.mesh.devices.flat[0].platform):
            return step.trace(self.placed_shapes, self.clips_shape, *integers, self.frozen)

    def _other_shardings(self) -> tuple[NamedSharding, ...]:
        """The shardings of the clips, of what every device has a copy of, of the signals, and of the metrics."""
        return by_example(self.mesh), replicated(self.mesh), by_device(self.mesh), replicated(self.mesh)

    @cached_property
    def _placed_frozen(self) -> Any:
        return put(self.frozen, replicated(self.mesh))

    def _step(self, state: Placed, clips: Clips, number: Array, signals: Array, frozen: Any) -> tuple[Placed, Metrics]:
        with jax.default_matmul_precision("highest") if self.config.train.true_float32 else nullcontext():
            state, metrics = self.advance(state, clips, number, frozen)
        return state, metrics | {"signal": self._highest_signal(signals)}

    def _highest_signal(self, signals: Array) -> Array:
        return signals.max()
