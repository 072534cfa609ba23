"""Where a codec's training state lives: whole on every device, or with each block's part on that block's stage.

The step and its update are written once, against these two classes. On the host and in a checkpoint the state is
always one `TrainState`.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from jaxtyping import Array

from codec.config import Config
from codec.losses.balancer import Balancer
from codec.nn.interface import Variables
from codec.training import optimizers
from codec.training.codec import chain
from codec.training.codec.state import Average, TrainState
from parallel import all_reduce, axis_group
from parallel.mesh import DATA, STAGE, on_each_device
from parallel.pipeline.packing import Buffers, Packing, bytes_of

Measure = Callable[[Variables], Any]
"""From the gradients of some blocks, by network, to sums that add up over the blocks."""
Change = Callable[[TrainState, Variables, Any], tuple[TrainState, Any]]
"""From some blocks' state, their gradients by network, and what all are `given`, to their next state and such sums.

It must use no other traced array: JAX cannot close over one in a `shard_map` within another.
"""


def weights_by_block(state: TrainState, adversarial: bool) -> dict[str, Any]:
    """The parameters of the chain, which has no discriminator before the adversarial phase."""
    return chain.by_block({**state.generator, "discriminator": state.discriminator if adversarial else {}})


class Whole:
    """The placement with one stage, in which the placed state is the `TrainState` itself."""

    def __init__(self, shapes: TrainState, adversarial: bool) -> None:
        self.shapes, self._adversarial = shapes, adversarial

    def weights(self, state: TrainState) -> dict[str, Any]:
        """The parameters as the pipeline takes them."""
        return weights_by_block(state, self._adversarial)

    def add_up(self, measure: Measure, grads: dict[str, Any]) -> Any:
        return measure(chain.by_network(grads))

    def change(self, change: Change, state: TrainState, grads: dict[str, Any], given: Any) -> tuple[TrainState, Any]:
        return change(state, chain.by_network(grads), given)

    @property
    def learning(self) -> tuple[list[str], list[str]]:
        """The fields that hold the weights which this phase trains, and those that hold their moments."""
        networks = ["generator", "discriminator"] if self._adversarial else ["generator"]
        return networks, [f"{network}_optimizer" for network in networks]


class StagedState(NamedTuple):
    """Of the first three fields each stage holds only its own part. The others are as in `TrainState`."""

    weights: Buffers
    moments: Buffers
    resting: Buffers
    """The averaged weights, and a discriminator that has not started with its moments."""
    quantizer: Variables
    balancer: Balancer
    average: Average
    """Without its `generator`."""
    skipped: Array


class ByStage:
    """The placement with several stages. `weights` is the pipeline's packing of the parameters."""

    learning = ["weights"], ["moments"]

    def __init__(self, config: Config, shapes: TrainState, adversarial: bool, mesh: Mesh, weights: Packing) -> None:
        self._whole, self._adversarial, self._mesh = shapes, adversarial, mesh
        blocks = [set(weights.unpack(stage, _unallocated(weights))) for stage in range(mesh.shape[STAGE])]
        self._stages = [_of_blocks(config, shapes, names) for names in _with_waiting_blocks(shapes, blocks)]
        _, moments, resting = zip(*map(self._parts, self._stages), strict=True)
        self._slices = mesh.shape[DATA] if config.mesh.shard_optimizer else 1
        self._packings = weights, _divisible_packing(list(moments), self._slices), Packing(resting)

    @property
    def shapes(self) -> StagedState:
        def on_all_stages(row: np.ndarray) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((len(self._stages) * row.size,), row.dtype)

        return _staged(self._whole, jax.tree.map(on_all_stages, [_unallocated(packing) for packing in self._packings]))

    @property
    def specs(self) -> StagedState:
        """How each field is divided over the mesh."""
        moments = P((STAGE, DATA)) if self._slices > 1 else P(STAGE)
        fields: list[Any] = [P(STAGE), moments, P(STAGE), *[P()] * 4]
        return StagedState(*fields)

    def pack(self, state: TrainState) -> StagedState:
        """Lay out a state that is on the host."""
        buffers = jax.tree.map(lambda shape: np.zeros(shape.shape, shape.dtype), self.shapes[:3])
        for stage, shapes in enumerate(self._stages):
            views = self._unpacked(stage, self._rows(stage, buffers))
            jax.tree.map(np.copyto, views, self._parts(_pick(shapes, _by_path(state))))
        return _staged(state, buffers)

    def unpack(self, state: StagedState) -> TrainState:
        """The inverse of `pack`."""
        leaves = {}
        for stage in range(len(self._stages)):
            leaves |= _by_path(self._state_of(stage, self._rows(stage, state[:3]), state))
        return _pick(self._whole, leaves)

    def weights(self, state: StagedState) -> Buffers:
        return state.weights

    def add_up(self, measure: Measure, grads: Buffers) -> Any:
        def on_stage(stage: int, grads: Buffers, _: None) -> Any:
            return (), measure(self._gradients_of(stage, grads))

        return self._on_each_stage(on_stage, grads, None)[1]

    def change(self, change: Change, state: StagedState, grads: Buffers, given: Any) -> tuple[StagedState, Any]:
        """`change` may read the fields that all stages share, and writes only those of its blocks."""

        def on_stage(stage: int, own: Any, common: Any) -> Any:
            (rows, grads), (shared, given) = own, common
            new, sums = change(self._state_of(stage, rows, shared), self._gradients_of(stage, grads), given)
            parts = zip(self._packings, self._parts(new), strict=True)
            return [packing.pack(stage, part) for packing, part in parts], sums

        buffers, sums = self._on_each_stage(on_stage, (state[:3], grads), (_staged(state, [{}] * 3), given))
        return _staged(state, buffers), sums

    def _on_each_stage(self, function: Callable[..., tuple[Any, Any]], buffers: Any, common: Any) -> Any:
        """Run `function(stage, rows, common)`. Its first result stays on the stage, and its second is summed."""

        def on_device(rows: Any, common: Any) -> tuple[Any, Any]:
            branches = [partial(function, stage) for stage in range(len(self._stages))]
            own, sums = jax.lax.switch(jax.lax.axis_index(STAGE), branches, rows, common)
            return own, all_reduce(sums, "sum", axis_group(STAGE))

        return on_each_device(self._mesh, on_device, (P(STAGE), P()), (P(STAGE), P()))(buffers, common)

    def _parts(self, state: TrainState) -> tuple[Any, Any, Any]:
        """What goes into `weights`, `moments` and `resting`."""
        weights = weights_by_block(state, self._adversarial)
        if self._adversarial:
            return weights, [state.generator_optimizer, state.discriminator_optimizer], [state.average.generator]
        waiting = state.discriminator, state.discriminator_optimizer
        return weights, [state.generator_optimizer], [state.average.generator, *waiting]

    def _state_of(self, stage: int, rows: Any, shared: StagedState) -> TrainState:
        """The inverse of `_parts`, from one stage's rows of the buffers."""
        weights, moments, resting = self._unpacked(stage, rows)
        generator = chain.by_network(weights)
        discriminator = generator.pop("discriminator", {}) if self._adversarial else resting[1]
        return TrainState(
            generator=generator,
            quantizer=shared.quantizer,
            discriminator=discriminator,
            generator_optimizer=moments[0],
            discriminator_optimizer=moments[1] if self._adversarial else resting[2],
            balancer=shared.balancer,
            average=shared.average._replace(generator=resting[0]),
            skipped=shared.skipped,
        )

    def _gradients_of(self, stage: int, grads: Buffers) -> Variables:
        return chain.by_network(self._packings[0].unpack(stage, grads))

    def _unpacked(self, stage: int, rows: Any) -> tuple[Any, ...]:
        return tuple(packing.unpack(stage, row) for packing, row in zip(self._packings, rows, strict=True))

    def _rows(self, stage: int, buffers: Any) -> Any:
        return jax.tree.map(lambda buffer: buffer.reshape(len(self._stages), -1)[stage], buffers)


Placement = Whole | ByStage


def _staged(state: TrainState | StagedState, buffers: Any) -> StagedState:
    weights, moments, resting = buffers
    average = state.average._replace(generator={})
    return StagedState(weights, moments, resting, state.quantizer, state.balancer, average, state.skipped)


def _with_waiting_blocks(shapes: TrainState, stages: list[set[str]]) -> list[set[str]]:
    """Give each block that is not in this phase's chain to the stage with the fewest weights."""
    sizes = {name: bytes_of(weights) for name, weights in weights_by_block(shapes, adversarial=True).items()}
    for name in sorted(sizes.keys() - set().union(*stages)):
        min(stages, key=lambda names: sum(sizes[own] for own in names)).add(name)
    return stages


def _of_blocks(config: Config, shapes: TrainState, names: set[str]) -> TrainState:
    """The shapes of a state whose networks have only these blocks."""
    weights = weights_by_block(shapes, adversarial=True)
    generator = chain.by_network({name: weights[name] for name in names})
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
    return jax.tree.map_with_path(lambda path, _: leaves[path], structure)


def _unallocated(packing: Packing) -> Any:
    """One stage's buffers, taking no memory."""
    return jax.tree.map(lambda x: np.broadcast_to(np.zeros((), x.dtype), x.shape), jax.eval_shape(packing.zeros))


def _divisible_packing(stages: list[Any], slices: int) -> Packing:
    """A packing whose rows divide into equal slices. A further, unused stage sets their length."""
    rows = _unallocated(Packing(stages)).values()
    return Packing([*stages, [jax.ShapeDtypeStruct((row.size + -row.size % slices,), row.dtype) for row in rows]])
