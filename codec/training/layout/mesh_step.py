"""A training step compiled for a mesh, whatever it trains."""

from abc import ABC, abstractmethod
from contextlib import nullcontext
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array

from codec.config.run import RunConfig
from codec.errors import CodecError
from codec.nn.kernels import platforms
from codec.training.layout import memory, microbatches
from parallel import Pipeline
from parallel.mesh import by_device, by_example, put, replicated, sliced

Metrics = dict[str, Array]
State = Any
"""A named tuple of pytrees. The fields whose names end in `optimizer` hold moments."""
_SIGNS_OF_NO_MEMORY = ("RESOURCE_EXHAUSTED", "No valid config found")
"""The second comes from a GPU's autotuner, which needs memory to time its candidates."""


def without_moments(state: State) -> State:
    """All that validating and exporting read. The moments are about half of a state's memory."""
    return state._replace(**{name: () for name in state._fields if name.endswith("optimizer")})


class DoesNotFit(CodecError):
    """The compiler found that the step needs more memory than a device has."""


class MeshStep(ABC):
    """Steps are numbered from 1."""

    is_local = False
    """Whether the data shards hold one state only after the steps that `meets_after` names."""

    def __init__(self, config: RunConfig, mesh: Mesh, shapes: State) -> None:
        self.mesh, self.state_shapes, self._sharded = mesh, shapes, config.mesh.shard_optimizer
        self.microbatches = microbatches.preferred(config, mesh)
        self._true_float32 = config.train.true_float32
        self.audio_shape = jax.ShapeDtypeStruct(
            (config.train.batch_size, config.clip_samples, config.model.channels), jnp.float32
        )
        self._constants: tuple[Any, ...] = ()
        """Further arguments of `advance`: arrays that no step changes, of which every device gets a copy."""

    @property
    @abstractmethod
    def pipeline(self) -> Pipeline: ...

    @abstractmethod
    def advance(self, state: State, audio: Array, step: Array, *constants: Any) -> tuple[State, Metrics]:
        """The pure function that is compiled."""

    def needs_priming(self, state: State) -> bool:
        """Whether the next call will only measure something, so that the step has to be taken again."""
        return False

    def prime(self, state: State, audio: Array, step: int) -> State:
        """Prepare a placed state for the first step of this program."""
        return self(state, audio, step)[0] if self.needs_priming(state) else state

    def meets_after(self, step: int) -> bool:
        return True

    @property
    def placed_shapes(self) -> State:
        """The shapes of the state as it lies on the devices."""
        return self.state_shapes

    @cached_property
    def shardings(self) -> State:
        shardings = jax.tree.map(lambda _: replicated(self.mesh), self.state_shapes)
        if self._sharded:
            moments = {name: value for name, value in self.state_shapes._asdict().items() if name.endswith("optimizer")}
            shardings = shardings._replace(**jax.tree.map(lambda leaf: sliced(self.mesh, leaf.shape), moments))
        return shardings

    @cached_property
    def traced(self) -> Any:
        audio, everywhere, signals = self._argument_shardings()
        given, results = (
            (self.shardings, audio, everywhere, signals, everywhere),
            (self.shardings, self._metric_sharding),
        )
        step = jax.jit(self._step, in_shardings=given, out_shardings=results, donate_argnums=0)
        integers = (jax.ShapeDtypeStruct(shape, jnp.int32) for shape in ((), (self.mesh.size,)))
        # Tracing the other platforms' forms too would only take time.
        with platforms.forcing(platforms.forced() or self.mesh.devices.flat[0].platform):
            return step.trace(self.placed_shapes, self.audio_shape, *integers, self._constants)

    def _argument_shardings(self) -> tuple[NamedSharding, ...]:
        """Those of the audio, of what every device has, and of the signals."""
        return by_example(self.mesh), replicated(self.mesh), by_device(self.mesh)

    @property
    def _metric_sharding(self) -> NamedSharding:
        return replicated(self.mesh)

    @cached_property
    def compiled(self) -> Any:
        try:
            compiled = self.traced.lower().compile()
        except jax.errors.JaxRuntimeError as error:
            if not any(sign in str(error) for sign in _SIGNS_OF_NO_MEMORY):
                raise
            raise DoesNotFit(f"The step does not fit. Raise mesh.microbatches. {str(error).splitlines()[0]}") from None
        memory.return_freed()
        return compiled

    def __call__(self, state: State, audio: Array, step: int, signal: int = 0) -> tuple[State, Metrics]:
        """The `signal` metric is the highest that any process gave, so that all can stop at the same step."""
        number = put(np.int32(step), replicated(self.mesh))
        signals = put(np.full(self.mesh.size, signal, np.int32), by_device(self.mesh))
        return self.compiled(state, audio, number, signals, self._placed_constants)

    @cached_property
    def _placed_constants(self) -> tuple[Any, ...]:
        return put(self._constants, replicated(self.mesh))

    def place(self, state: State) -> State:
        return put(state, self.shardings)

    def gather(self, state: State) -> State:
        """The whole state, as `place` takes it. All processes must call this."""
        return jax.device_put(state, replicated(self.mesh)) if self._sharded else state

    def _step(self, state: State, audio: Array, step: Array, signals: Array, constants: Any) -> tuple[State, Metrics]:
        with jax.default_matmul_precision("highest") if self._true_float32 else nullcontext():
            state, metrics = self.advance(state, audio, step, *constants)
        return state, metrics | {"signal": self._highest_signal(signals)}

    def _highest_signal(self, signals: Array) -> Array:
        return signals.max()
