"""The gradients of a chain of blocks, over data shards, pipeline stages and microbatches."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from parallel.checks import positive_integer, shape_difference
from parallel.collectives.groups import axis_group
from parallel.collectives.operations import all_gather
from parallel.errors import ParallelError
from parallel.mesh import DATA, STAGE, current_mesh, on_each_device
from parallel.pipeline import partition
from parallel.pipeline.blocks import Block, Context, PyTree, as_last
from parallel.pipeline.costs import work_of
from parallel.pipeline.fitting import fitted
from parallel.pipeline.packing import Buffers, Packing
from parallel.pipeline.plan import Plan
from parallel.pipeline.schedule import Schedule, gpipe, one_forward_one_backward
from parallel.pipeline.stages import Stages, run_single_stage
from parallel.pipeline.tracing import TracedBlock, trace_blocks

SCHEDULES = ("1f1b", "gpipe", "interleaved")


class Result(NamedTuple):
    """What one call of a `Pipeline` returns."""

    loss: jax.Array
    """The sum of the blocks' losses, as a mean over the global batch."""
    grads: PyTree
    """The gradients of the loss, placed on the stages in the same way as the parameters."""
    reports: dict[str, PyTree]
    """The blocks' reports by block name, with a copy on every device."""


class Pipeline:
    """A plan for computing a chain's loss and gradients on a mesh. Its methods are meant to run under `jax.jit`.

    Args:
        blocks: The chain, in the order of the forward pass.
        mesh: A mesh with the axes `data` and `stage`, as from `make_mesh`.
        params: The parameters by block name. Only their shapes and dtypes are used here.
        batch: A global batch, whose arrays all have the examples on their first axis. Only shapes and dtypes are used.
        shared: An example of what each call will give the blocks as `context.shared`.
        microbatches: The number of parts into which each data shard splits its examples.
        cuts: The name of the first block of each chunk but the first. By default the chain is cut by estimated cost.
        schedule: "1f1b", "gpipe" or "interleaved". With one stage they are all the same.
        chunks: The number of separate runs of blocks on each stage. The interleaved schedule has 2 unless told
            otherwise, and the others have 1.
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
        chunks: int | None = None,
    ) -> None:
        blocks = list(blocks)
        _check_chain(blocks, params)
        if not {DATA, STAGE} <= set(mesh.axis_names):
            raise ParallelError(f"The mesh needs the axes {DATA} and {STAGE}, not {mesh.axis_names}. Use make_mesh.")
        names, stages = [block.name for block in blocks], mesh.shape[STAGE]
        microbatches = positive_integer("microbatches", microbatches)
        chunks = chunks_in_all(len(blocks), stages, schedule, chunks)
        self._blocks, self._mesh, self._microbatches = [*blocks[:-1], as_last(blocks[-1])], mesh, microbatches
        self._params, self._batch, shared = jax.eval_shape(lambda *trees: trees, dict(params), batch, shared)
        self._context = Context(_microbatch_shapes(self._batch, mesh.shape[DATA], microbatches), shared)
        if cuts is None and stages > 1:
            self._ranges = partition.automatic([item.cost for item in self._traced], stages, chunks)
        else:
            self._ranges = partition.at_cuts(names, () if cuts is None else cuts, stages, chunks)
        self._schedule = self._make_schedule(schedule, stages)
        self._schedule.check()
        self._stages = None
        if stages > 1:
            self._stages = Stages(self._blocks, self._ranges, self._schedule, self._params, self._traced)
        self.weights: Packing | None = self._stages.weights if self._stages else None
        """How each stage's parameters, by block name, lie in its part of placed parameters. None with one stage."""

    def _make_schedule(self, name: str, stages: int) -> Schedule:
        if len(self._ranges) > stages:
            return fitted(stages, self._microbatches, work_of([item.cost for item in self._traced], self._ranges))
        if name == "gpipe" and stages > 1:
            return gpipe(stages, self._microbatches)
        return one_forward_one_backward(stages, self._microbatches)

    @cached_property
    def _traced(self) -> list[TracedBlock]:
        return trace_blocks(self._blocks, self._params, self._context)

    @property
    def plan(self) -> Plan:
        """The blocks, work and weights of each stage, and the schedule. Printing it gives a table."""
        costs = [item.cost for item in self._traced]
        names = [[self._blocks[index].name for index in part] for part in self._ranges]
        weight_bytes = [sum(costs[index].weight_bytes for index in part) for part in self._ranges]
        return Plan(names, weight_bytes, work_of(costs, self._ranges), self._schedule)

    def create(self, make: Callable[..., Mapping[str, PyTree]], *arguments: Any) -> PyTree:
        """Return `place(make(*arguments))`, with each stage computing only its own parameters."""

        def make_checked(*arguments: Any) -> dict[str, PyTree]:
            params = dict(make(*arguments))
            self._check_params(params)
            return params

        if (stages := self._stages) is None:
            return jax.lax.with_sharding_constraint(
                make_checked(*arguments), NamedSharding(current_mesh(self._mesh), P())
            )

        def make_for_stage(stage: int, *arguments: Any) -> Buffers:
            return stages.weights.pack(stage, stages.params_of(stage, make_checked(*arguments)))

        def on_device(*arguments: Any) -> Buffers:
            branches = [partial(make_for_stage, stage) for stage in range(self._schedule.stages)]
            return jax.lax.switch(jax.lax.axis_index(STAGE), branches, *arguments)

        return self._shard_map(on_device, P(), P(STAGE))(*arguments)

    def place(self, params: Mapping[str, PyTree]) -> PyTree:
        """Move parameters, given by block name, to their stages' devices.

        The result is an opaque pytree, which any elementwise optimiser can update.
        """
        return self.create(lambda params: params, dict(params))

    def gather(self, placed: PyTree) -> dict[str, PyTree]:
        """Return placed parameters or gradients by block name, on every device. This is the inverse of `place`."""
        if self._stages is None:
            return placed
        self._check_placed(placed)
        gather_weights = partial(self._from_all_stages, self._stages.weights)
        params = {}
        for stage_params in self._shard_map(gather_weights, P(STAGE), P())(placed):
            params.update(stage_params)
        return params

    def __call__(self, placed: PyTree, batch: PyTree, shared: PyTree = None) -> Result:
        """Return the loss, gradients and reports for one global batch, given parameters from `place` or `create`."""
        self._check_placed(placed)
        given, planned = jax.tree.map(jnp.shape, batch), jax.tree.map(jnp.shape, self._batch)
        if given != planned:
            raise ParallelError(f"The pipeline was planned for a batch of shape {planned}, not {given}.")
        everywhere: Any = P()
        weights: Any = everywhere if self._stages is None else P(STAGE)
        run = self._shard_map(self._on_device, (weights, P(DATA), everywhere), Result(everywhere, weights, everywhere))
        return run(placed, batch, shared)

    def _on_device(self, placed: PyTree, shard: PyTree, shared: PyTree) -> Result:
        microbatches = jax.tree.map(lambda x: x.reshape(self._microbatches, -1, *x.shape[1:]), shard)
        if self._stages is None:
            grads, (loss, reports) = run_single_stage(self._blocks, placed, microbatches, shared)
            return Result(loss, grads, reports)
        grads, packed = self._stages.run(placed, microbatches, shared)
        losses, reports = [], {}
        for by_chunk in self._from_all_stages(self._stages.loss_and_reports, packed):
            for chunk_loss, chunk_reports in by_chunk.values():
                losses.append(chunk_loss)
                reports.update(chunk_reports)
        return Result(jnp.stack(losses).sum(), grads, reports)

    def _shard_map(self, function: Callable, inputs: Any, outputs: Any) -> Callable:
        return on_each_device(self._mesh, function, inputs, outputs)

    def _check_params(self, params: PyTree) -> None:
        if difference := shape_difference(params, self._params):
            raise ParallelError(f"These are not the parameters that the pipeline was planned for: {difference}.")

    def _check_placed(self, placed: PyTree) -> None:
        if self._stages is None:
            self._check_params(placed)
            return
        buffers, stages = jax.eval_shape(self._stages.weights.zeros), self._schedule.stages
        expected = {name: jax.ShapeDtypeStruct((stages * x.size,), x.dtype) for name, x in buffers.items()}
        if shape_difference(placed, expected):
            raise ParallelError(
                "These parameters are not placed on this pipeline's stages. Give it pipeline.place(params)."
            )

    def _from_all_stages(self, packing: Packing, buffers: Buffers) -> list[PyTree]:
        """Inside `shard_map`, gather every stage's buffers and return the pytree that each one holds."""
        gathered = all_gather(buffers, axis_group(STAGE))
        trees = []
        for stage in range(self._schedule.stages):
            trees.append(packing.unpack(stage, {dtype: rows[stage] for dtype, rows in gathered.items()}))
        return trees


def chunks_in_all(blocks: int, stages: int, schedule: str, chunks: int | None) -> int:
    """Return the number of chunks into which a chain of this many blocks is cut, given `Pipeline`'s arguments."""
    if schedule not in SCHEDULES:
        raise ParallelError(f"There is no schedule {schedule}. Choose from {', '.join(SCHEDULES)}.")
    default = 2 if schedule == "interleaved" else 1
    chunks = default if chunks is None else positive_integer("chunks", chunks)
    if chunks > 1 and schedule != "interleaved":
        raise ParallelError(f"{chunks} chunks on each stage need the schedule interleaved, not {schedule}.")
    return 1 if stages == 1 else partition.chunk_count(blocks, stages, chunks)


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


def _microbatch_shapes(batch: PyTree, shards: int, microbatches: int) -> PyTree:
    """Return the shapes and dtypes of one microbatch on one data shard, or refuse a batch that has none."""
    sizes = {leaf.shape[:1] for leaf in jax.tree.leaves(batch)}
    if len(sizes) != 1 or sizes == {()}:
        raise ParallelError(f"Every array of a batch needs the same first axis, not {jax.tree.map(jnp.shape, batch)}.")
    (size,) = sizes.pop()
    pieces = shards * microbatches
    if size == 0:
        raise ParallelError(f"The batch is empty. It needs a multiple of {pieces} examples.")
    if size % pieces:
        over = f"{shards} data shards x {microbatches}" if shards > 1 else microbatches
        raise ParallelError(f"A batch of {size} does not divide over {over} microbatches.")
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((size // pieces, *leaf.shape[1:]), leaf.dtype), batch)
