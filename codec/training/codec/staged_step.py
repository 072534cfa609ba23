"""The codec's step with pipeline stages: each block's weights, moments and averages live on its stage alone.

On the host and in a checkpoint the state is still one `TrainState`.
"""

from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array

from codec.config import Config
from codec.losses.balancer import Balancer
from codec.nn.interface import Variables
from codec.training import optimizers
from codec.training.codec import chain
from codec.training.codec.phases import Phase
from codec.training.codec.state import Average, TrainState
from codec.training.codec.step import Step, weights_by_block
from codec.training.layout.mesh_step import Placed
from parallel import all_reduce, axis_group
from parallel.mesh import DATA, STAGE, on_each_device, replicated, stages_to_host, to_host
from parallel.pipeline.packing import Buffers, Packing, bytes_of


class Parts(NamedTuple):
    """The three parts of a state that are divided over the stages. Each is packed into buffers of its own."""

    weights: Any
    moments: Any
    resting: Any
    """The averaged weights, and a discriminator that has not started with its moments."""


class StagedState(NamedTuple):
    """The buffers of the `Parts`, with a row for each stage, and the fields of `TrainState` that every stage holds."""

    weights: Buffers
    moments: Buffers
    resting: Buffers
    quantizer: Variables
    balancer: Balancer
    average: Average
    """Without its `generator`."""
    skipped: Array

    @property
    def parts(self) -> Parts:
        return Parts(self.weights, self.moments, self.resting)


class StagedStep(Step):
    @property
    def trained_fields(self) -> tuple[list[str], list[str]]:
        return ["weights"], ["moments"]

    def weights(self, state: Placed) -> Buffers:
        return state.weights

    def sum_over_blocks(self, function: Callable, grads: Buffers) -> Any:
        def on_stage(stage: int, grads: Buffers, _: None) -> Any:
            return (), function(self._gradients_of(stage, grads))

        return self._on_each_stage(on_stage, grads, None)[1]

    def update_blocks(self, function: Callable, state: Placed, grads: Buffers, scalars: Any) -> tuple[Placed, Any]:
        def on_stage(stage: int, divided: Any, common: Any) -> Any:
            (rows, grads), (shared, scalars) = divided, common
            new, sums = function(self._state_of(stage, rows, shared), self._gradients_of(stage, grads), scalars)
            pairs = zip(self._packings, self._parts(new), strict=True)
            return Parts(*(packing.pack(stage, part) for packing, part in pairs)), sums

        shared = _staged(state, Parts({}, {}, {}))
        buffers, sums = self._on_each_stage(on_stage, (state.parts, grads), (shared, scalars))
        return _staged(state, buffers), sums

    def _on_each_stage(self, function: Callable[..., tuple[Any, Any]], buffers: Any, common: Any) -> Any:
        """Run `function(stage, rows, common)`. Its first result stays on the stage, and its second is summed."""

        def on_device(rows: Any, common: Any) -> tuple[Any, Any]:
            branches = [partial(function, stage) for stage in range(len(self._stages))]
            kept, sums = jax.lax.switch(jax.lax.axis_index(STAGE), branches, rows, common)
            return kept, all_reduce(sums, "sum", axis_group(STAGE))

        return on_each_device(self.mesh, on_device, (P(STAGE), P()), (P(STAGE), P()))(buffers, common)

    def packed(self, state: Placed) -> StagedState:
        if isinstance(state, StagedState):
            return state
        state = super().packed(state)
        buffers = jax.tree.map(lambda shape: np.zeros(shape.shape, shape.dtype), self.placed_shapes.parts)
        for stage, shapes in enumerate(self._stages):
            views = self._unpacked(stage, self._rows(stage, buffers))
            jax.tree.map(np.copyto, views, self._parts(_pick(shapes, _by_path(state))))
        return _staged(state, buffers)

    def gather(self, state: StagedState) -> TrainState:
        buffers = jax.tree.map(partial(stages_to_host, self.mesh), state.parts)
        shared, leaves = to_host(_staged(state, Parts({}, {}, {}))), {}
        for stage in range(len(self._stages)):
            leaves |= _by_path(self._state_of(stage, self._rows(stage, buffers), shared))
        return self._with_frozen_parts(_pick(self.state_shapes, leaves))

    @cached_property
    def placed_shapes(self) -> StagedState:
        rows = Parts(*map(_unallocated, self._packings))
        buffers = jax.tree.map(lambda row: jax.ShapeDtypeStruct((len(self._stages) * row.size,), row.dtype), rows)
        return _staged(self.state_shapes, buffers)

    @cached_property
    def shardings(self) -> StagedState:
        by_stage = NamedSharding(self.mesh, P(STAGE))
        moments = NamedSharding(self.mesh, P((STAGE, DATA))) if self._moment_slices > 1 else by_stage
        everywhere = jax.tree.map(lambda _: replicated(self.mesh), self.placed_shapes)
        return jax.tree.broadcast(_staged(everywhere, Parts(by_stage, moments, by_stage)), self.placed_shapes)

    @property
    def _moment_slices(self) -> int:
        return self.mesh.shape[DATA] if self.config.mesh.shard_optimizer else 1

    @cached_property
    def _stages(self) -> list[TrainState]:
        """For each stage, the shapes of a state whose networks have only that stage's blocks."""
        packing: Any = self.pipeline.weights
        blocks = [set(packing.unpack(stage, _unallocated(packing))) for stage in range(self.mesh.shape[STAGE])]
        weights = weights_by_block(self.state_shapes, Phase.ADVERSARIAL)
        # A discriminator that has not started is in no stage's chain. It goes to the stage with the fewest weights.
        for name in sorted(weights.keys() - set().union(*blocks)):
            min(blocks, key=lambda names: bytes_of([weights[held] for held in names])).add(name)
        return [_with_only(self.config, self.state_shapes, {name: weights[name] for name in names}) for names in blocks]

    @cached_property
    def _packings(self) -> Parts:
        _, moments, resting = zip(*map(self._parts, self._stages), strict=True)
        return Parts(self.pipeline.weights, _divisible_packing(list(moments), self._moment_slices), Packing(resting))

    def _parts(self, state: TrainState) -> Parts:
        """`moments` and `resting` are keyed by the names of the state's fields."""
        moments, resting = dict(state.moments), {"average": state.average.generator}
        if self.phase is Phase.RECONSTRUCTION:
            resting["discriminator"] = state.discriminator
            resting["discriminator_optimizer"] = moments.pop("discriminator_optimizer")
        return Parts(weights_by_block(state, self.phase), moments, resting)

    def _state_of(self, stage: int, rows: Parts, shared: StagedState) -> TrainState:
        """The inverse of `_parts`, from one stage's rows of the buffers."""
        weights, moments, resting = self._unpacked(stage, rows)
        generator = chain.by_network(weights)
        fields = {"discriminator": generator.pop("discriminator", {}), "generator": generator, **moments, **resting}
        fields["average"] = shared.average._replace(generator=resting["average"])
        return TrainState(**fields, quantizer=shared.quantizer, balancer=shared.balancer, skipped=shared.skipped)

    def _gradients_of(self, stage: int, grads: Buffers) -> Variables:
        return chain.by_network(self._packings.weights.unpack(stage, grads))

    def _unpacked(self, stage: int, rows: Parts) -> Parts:
        return Parts(*(packing.unpack(stage, row) for packing, row in zip(self._packings, rows, strict=True)))

    def _rows(self, stage: int, buffers: Parts) -> Parts:
        return jax.tree.map(lambda buffer: buffer.reshape(len(self._stages), -1)[stage], buffers)


def _staged(state: TrainState | StagedState, parts: Parts) -> StagedState:
    """These parts, with the fields of `state` that every stage holds."""
    return StagedState(*parts, state.quantizer, state.balancer, state.average._replace(generator={}), state.skipped)


def _with_only(config: Config, shapes: TrainState, blocks: Mapping[str, Any]) -> TrainState:
    """The shapes of a state whose networks have only these blocks."""
    generator = chain.by_network(blocks)
    discriminator = generator.pop("discriminator", {})
    trained = optimizers.trained(config, generator)
    part = shapes._replace(
        generator=generator,
        discriminator=discriminator,
        generator_optimizer=jax.eval_shape(optimizers.for_generator(config).init, trained),
        discriminator_optimizer=jax.eval_shape(optimizers.for_discriminator(config).init, discriminator),
        average=shapes.average._replace(generator=generator),
    )
    return _pick(part, _by_path(shapes))


def _by_path(tree: Any) -> dict[Any, Any]:
    return dict(jax.tree.leaves_with_path(tree))


def _pick(structure: Any, leaves: Mapping[Any, Any]) -> Any:
    """A tree like `structure`, with each leaf taken from `leaves` by its path."""
    return jax.tree.map_with_path(lambda path, _: leaves[path], structure)


def _unallocated(packing: Packing) -> Any:
    """One stage's buffers, taking no memory."""
    return jax.tree.map(lambda x: np.broadcast_to(np.zeros((), x.dtype), x.shape), jax.eval_shape(packing.zeros))


def _divisible_packing(stages: list[Any], slices: int) -> Packing:
    """A packing whose rows divide into equal slices. A further, unused stage sets their length."""
    rows = _unallocated(Packing(stages)).values()
    return Packing([*stages, [jax.ShapeDtypeStruct((row.size + -row.size % slices,), row.dtype) for row in rows]])
