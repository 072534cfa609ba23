"""The gradients of a chain of blocks, over data shards, pipeline stages and microbatches."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from parallel.checks import positive_integer, shape_difference
from parallel.collectives.groups import axis_group
from parallel.collectives.operations import all_gather
from parallel.errors import ParallelError
from parallel.mesh import DATA, STAGE, replicated
from parallel.pipeline import partition
from parallel.pipeline.blocks import Block, Context, PyTree, as_last
from parallel.pipeline.packing import Buffers, Packing, bytes_of
from parallel.pipeline.plan import Plan, StagePlan
from parallel.pipeline.schedule import SCHEDULES
from parallel.pipeline.stages import Stages, accumulate
from parallel.pipeline.tracing import Surveyed, survey


class Result(NamedTuple):
    loss: jax.Array
    """The sum of the blocks' losses, as a mean over the global batch."""
    grads: PyTree
    """Placed as the parameters are."""
    reports: dict[str, PyTree]
    """By block name, on every device."""


class Pipeline:
    """`params` (by block name), `batch` (global) and `shared` give only shapes and dtypes here.

    `cuts` names the first block of each stage but the first; by default the chain is cut by estimated cost.
    The methods are meant to be called under `jax.jit`.
    """

    def __init__(
        self,
        blocks: Sequence[Block],
        mesh: Mesh,
        params: Mapping[str, PyTree],
        batch: PyTree,
        shared: PyTree = None,
        *,
        microbatches: int = 1,
        cuts: Sequence[str] | None = None,
        schedule: str = "1f1b",
    ) -> None:
        blocks = list(blocks)
        _check_chain(blocks, params)
        if not {DATA, STAGE} <= set(mesh.axis_names):
            raise ParallelError(f"The mesh needs the axes {DATA} and {STAGE}, not {mesh.axis_names}. Use make_mesh.")
        names, stages = [block.name for block in blocks], mesh.shape[STAGE]
        microbatches = positive_integer("microbatches", microbatches)
        if schedule not in SCHEDULES:
            raise ParallelError(f"There is no schedule {schedule}. Choose from {', '.join(SCHEDULES)}.")
        self._blocks, self._mesh, self._microbatches = [*blocks[:-1], as_last(blocks[-1])], mesh, microbatches
        self._params, self._batch, shared = jax.eval_shape(lambda *trees: trees, dict(params), batch, shared)
        self._context = Context(_microbatch_of(self._batch, mesh.shape[DATA], microbatches), shared)
        self._schedule = SCHEDULES[schedule if stages > 1 else "1f1b"](stages, microbatches)
        self._schedule.check()
        if cuts is None and stages > 1:
            self._ranges = partition.balanced([item.cost for item in self._survey], stages)
        else:
            self._ranges = partition.at_cuts(names, () if cuts is None else cuts, stages)
        self._stages = Stages(self._blocks, self._ranges, self._params, self._survey) if stages > 1 else None

    @cached_property
    def _survey(self) -> list[Surveyed]:
        return survey(self._blocks, self._params, self._context)

    @property
    def plan(self) -> Plan:
        """What each stage does. Print it."""
        stages = []
        for part in self._ranges:
            names, costs = [self._blocks[i].name for i in part], [self._survey[i].cost for i in part]
            forward = 0 if part.stop == len(self._blocks) else sum(cost.forward for cost in costs)
            weights = bytes_of([self._params.get(name) for name in names])
            stages.append(StagePlan(names, forward, sum(cost.backward for cost in costs), weights))
        return Plan(stages, self._schedule)

    def create(self, make: Callable[..., Mapping[str, PyTree]], *arguments: Any) -> PyTree:
        """`place(make(*arguments))`, with each stage computing only its own parameters."""

        def make_checked(*arguments: Any) -> dict[str, PyTree]:
            params = dict(make(*arguments))
            self._check_params(params)
            return params

        if (stages := self._stages) is None:
            return jax.lax.with_sharding_constraint(make_checked(*arguments), replicated(self._mesh))

        def own(stage: int, *arguments: Any) -> Buffers:
            return stages.weights.pack(stage, stages.own(stage, make_checked(*arguments)))

        def on_device(*arguments: Any) -> Buffers:
            branches = [partial(own, stage) for stage in range(len(self._ranges))]
            return jax.lax.switch(jax.lax.axis_index(STAGE), branches, *arguments)

        return self._mapped(on_device, P(), P(STAGE))(*arguments)

    def place(self, params: Mapping[str, PyTree]) -> PyTree:
        """Parameters on their stages' devices, as an opaque pytree that any elementwise optimiser can update."""
        return self.create(lambda params: params, dict(params))

    def gather(self, placed: PyTree) -> dict[str, PyTree]:
        """The inverse of `place`, for gradients too."""
        if self._stages is None:
            return placed
        self._check_placed(placed)
        parts = self._mapped(partial(self._from_all_stages, self._stages.weights), P(STAGE), P())(placed)
        return {name: tree for part in parts for name, tree in part.items()}

    def __call__(self, placed: PyTree, batch: PyTree, shared: PyTree = None) -> Result:
        stages, microbatches = self._stages, self._microbatches
        self._check_placed(placed)
        given, planned = (jax.tree.map(jnp.shape, tree) for tree in (batch, self._batch))
        if given != planned:
            raise ParallelError(f"The pipeline was planned for a batch of shape {planned}, not {given}.")

        def on_device(placed: PyTree, batch: PyTree, shared: PyTree) -> Result:
            pieces = jax.tree.map(lambda x: x.reshape(microbatches, -1, *x.shape[1:]), batch)
            if stages is None:
                grads, (loss, reports) = accumulate(self._blocks, placed, pieces, shared)
                return Result(loss, grads, reports)
            grads, outcomes = stages.run(self._schedule, placed, pieces, shared)
            losses, reports = zip(*self._from_all_stages(stages.outcomes, outcomes), strict=True)
            return Result(
                jnp.stack(losses).sum(), grads, {name: report for part in reports for name, report in part.items()}
            )

        weights: Any = P() if stages is None else P(STAGE)
        everywhere: Any = P()
        return self._mapped(on_device, (weights, P(DATA), P()), Result(everywhere, weights, everywhere))(
            placed, batch, shared
        )

    def _mapped(self, function: Callable, inputs: Any, outputs: Any) -> Callable:
        # With check_vma, autodiff hides a psum inside the branches of a switch, which deadlocks; and every block
        # would have to declare which axes its scans vary over.
        return jax.shard_map(function, mesh=self._mesh, in_specs=inputs, out_specs=outputs, check_vma=False)

    def _check_params(self, params: PyTree) -> None:
        if difference := shape_difference(params, self._params):
            raise ParallelError(f"These are not the parameters that the pipeline was planned for: {difference}.")

    def _check_placed(self, placed: PyTree) -> None:
        if self._stages is None:
            self._check_params(placed)
            return
        buffers = jax.eval_shape(self._stages.weights.zeros)
        expected = {name: jax.ShapeDtypeStruct((len(self._ranges) * x.size,), x.dtype) for name, x in buffers.items()}
        if shape_difference(placed, expected):
            raise ParallelError(
                "These parameters are not placed on this pipeline's stages. Give it pipeline.place(params)."
            )

    def _from_all_stages(self, packing: Packing, buffers: Buffers) -> list[PyTree]:
        gathered = all_gather(buffers, axis_group(STAGE))
        return [
            packing.unpack(stage, {name: rows[stage] for name, rows in gathered.items()})
            for stage in range(len(self._ranges))
        ]


def _check_chain(blocks: Sequence[Block], params: Mapping[str, PyTree]) -> None:
    if not blocks or not all(isinstance(block, Block) for block in blocks):
        raise ParallelError("A pipeline needs a list of one or more blocks, each made by block(name, f) or Block.")
    names = [block.name for block in blocks]
    for name, count in Counter(names).items():
        if count > 1:
            raise ParallelError(f"Each block needs a name of its own, but {name} appears more than once.")
    if not isinstance(params, Mapping):
        raise ParallelError(f"The parameters must be a dictionary by block name, not a {type(params).__name__}.")
    for name in params:
        if name not in names:
            raise ParallelError(
                f"There are parameters for {name}, which is not a block. The blocks are {', '.join(names)}."
            )


def _microbatch_of(batch: PyTree, shards: int, microbatches: int) -> PyTree:
    sizes = {leaf.shape[:1] for leaf in jax.tree.leaves(batch)}
    if len(sizes) != 1 or sizes == {()}:
        raise ParallelError(f"Every array of a batch needs the same first axis, not {jax.tree.map(jnp.shape, batch)}.")
    (size,), pieces = sizes.pop(), shards * microbatches
    if size == 0:
        raise ParallelError(f"The batch is empty. It needs a multiple of {pieces} examples.")
    if size % pieces:
        raise ParallelError(
            f"A batch of {size} does not divide over {shards} data shards x {microbatches} microbatches."
        )
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((size // pieces, *leaf.shape[1:]), leaf.dtype), batch)
