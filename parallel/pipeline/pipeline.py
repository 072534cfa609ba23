"""The gradients of a chain of blocks, over data shards, pipeline stages and microbatches.

With one stage, which is plain data parallelism, each device splits its shard of the batch into microbatches, runs the
chain forward and backward on each with `blocks.run`, and adds up the results. The devices then average their sums.
With several stages, `Stages` does the adding up.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from parallel.checks import positive_integer
from parallel.collectives.groups import axis_group
from parallel.collectives.operations import all_reduce
from parallel.errors import ParallelError
from parallel.mesh import DATA, STAGE, current_mesh, on_each_device
from parallel.pipeline import partition
from parallel.pipeline.averaging import map_joining_small, upcast
from parallel.pipeline.blocks import Block, Context, as_last, check_chain, run
from parallel.pipeline.costs import work_of
from parallel.pipeline.packing import Packing
from parallel.pipeline.plan import Plan
from parallel.pipeline.schedule import Schedule
from parallel.pipeline.stages import Stages
from parallel.pipeline.tracing import TracedBlock, trace_blocks
from parallel.pytrees import PyTree, shape_difference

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
        check_chain(blocks, params)
        if not {DATA, STAGE} <= set(mesh.axis_names):
            raise ParallelError(f"The mesh needs the axes {DATA} and {STAGE}, not {mesh.axis_names}. Use make_mesh.")
        self._blocks, self._mesh = [*blocks[:-1], as_last(blocks[-1])], mesh
        self._microbatches = positive_integer("microbatches", microbatches)
        stages = mesh.shape[STAGE]
        chunk_count = chunks_in_all(len(blocks), stages, schedule, chunks)
        self._params, self._batch, shared = jax.eval_shape(lambda *trees: trees, dict(params), batch, shared)
        self._context = Context(_microbatch_shapes(self._batch, mesh.shape[DATA], self._microbatches), shared)

        self._schedule = Schedule(stages, chunk_count, self._microbatches, gpipe=schedule == "gpipe" and stages > 1)
        self._ranges = self._cut(cuts)
        self._stages: Stages | None = None
        self.weights: Packing | None = None
        """How each stage's parameters, by block name, lie in its part of placed parameters. None with one stage."""
        if stages > 1:
            self._stages = Stages(self._blocks, self._ranges, self._schedule, self._params, self._traced)
            self.weights = self._stages.weights

    def __call__(self, placed: PyTree, batch: PyTree, shared: PyTree = None) -> Result:
        """Return the loss, gradients and reports for one global batch, given parameters from `place` or `create`."""
        self._check_placed(placed)
        given, planned = jax.tree.map(jnp.shape, batch), jax.tree.map(jnp.shape, self._batch)
        if given != planned:
            raise ParallelError(f"The pipeline was planned for a batch of shape {planned}, not {given}.")
        replicated: Any = P()
        weights = replicated if self._stages is None else P(STAGE)
        inputs, outputs = (weights, P(DATA), replicated), Result(loss=replicated, grads=weights, reports=replicated)
        return on_each_device(self._mesh, self._on_device, inputs, outputs)(placed, batch, shared)

    def _on_device(self, placed: PyTree, shard: PyTree, shared: PyTree) -> Result:
        """Return the result for the global batch, given this device's parameters and its shard of the batch."""
        microbatches = jax.tree.map(lambda x: x.reshape(self._microbatches, -1, *x.shape[1:]), shard)
        if self._stages is None:
            sums, like = self._sum_over(placed, microbatches, shared)
            grads, loss, reports = self._average(sums, like)
        else:
            sums, like = self._stages.sum_over(placed, microbatches, shared)
            grads, losses_and_reports = self._average(sums, like)
            loss, reports = self._stages.gather_loss_and_reports(losses_and_reports)
        return Result(loss, grads, reports)

    def _sum_over(self, params: PyTree, microbatches: PyTree, shared: PyTree) -> tuple[PyTree, PyTree]:
        """Return the sums of the microbatches' gradients, losses and reports, and a pytree with one term's dtypes."""

        def run_microbatch(microbatch: PyTree) -> tuple[PyTree, jax.Array, PyTree]:
            _, pullback = run(self._blocks, params, microbatch, Context(microbatch, shared))
            result = pullback(None)
            grads = jax.tree.map(_zeros_for_integers, result.grads, params)
            return grads, result.loss, jax.tree.map(jnp.asarray, result.report)

        first = jax.tree.map(lambda x: x[0], microbatches)
        if self._microbatches == 1:
            only_term = run_microbatch(first)
            return only_term, only_term
        jitted = jax.jit(run_microbatch)  # Under jit, finding the shapes and running the scan share one trace.
        like = jitted.eval_shape(first)

        def add(sums: PyTree, microbatch: PyTree) -> tuple[PyTree, None]:
            return jax.tree.map(jnp.add, sums, upcast(jitted(microbatch))), None

        sums, _ = jax.lax.scan(add, upcast(jax.tree.map(jnp.zeros_like, like)), microbatches)
        return sums, like

    def _average(self, sums: PyTree, like: PyTree) -> PyTree:
        """Turn this device's sums over its microbatches into results for the global batch.

        Floats are averaged and integers are summed. Each result is rounded once, to the dtype of its leaf in `like`.
        """

        def over_shards(total: jax.Array) -> jax.Array:
            if jnp.issubdtype(total.dtype, jnp.inexact):
                return all_reduce(total / self._microbatches, "mean", axis_group(DATA))
            return all_reduce(total, "sum", axis_group(DATA))

        return jax.tree.map(lambda result, term: result.astype(term.dtype), map_joining_small(over_shards, sums), like)

    def create(self, make: Callable[..., Mapping[str, PyTree]], *arguments: Any) -> PyTree:
        """Return `place(make(*arguments))`, with each stage computing only its own parameters."""

        def make_checked(*arguments: Any) -> dict[str, PyTree]:
            params = dict(make(*arguments))
            self._check_params(params)
            return params

        if self._stages is None:
            replicated = NamedSharding(current_mesh(self._mesh), P())
            return jax.lax.with_sharding_constraint(make_checked(*arguments), replicated)
        return on_each_device(self._mesh, partial(self._stages.create, make_checked), P(), P(STAGE))(*arguments)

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
        return on_each_device(self._mesh, self._stages.gather_weights, P(STAGE), P())(placed)

    @property
    def plan(self) -> Plan:
        """The blocks, work and weights of each stage, and the schedule. Printing it gives a table."""
        costs = [item.cost for item in self._traced]
        names = [[self._blocks[index].name for index in part] for part in self._ranges]
        weight_bytes = [sum(costs[index].weight_bytes for index in part) for part in self._ranges]
        return Plan(names, weight_bytes, work_of(costs, self._ranges), self._schedule)

    def _cut(self, cuts: Sequence[str] | None) -> list[range]:
        """Return each chunk's range of blocks."""
        stages, chunks = self._schedule.stages, self._schedule.chunks
        if cuts is None and stages > 1:
            return partition.automatic([item.cost for item in self._traced], stages, chunks)
        return partition.at_cuts([item.name for item in self._blocks], () if cuts is None else cuts, stages, chunks)

    @cached_property
    def _traced(self) -> list[TracedBlock]:
        """Each block's shapes and cost. With one stage, only `plan` needs them."""
        return trace_blocks(self._blocks, self._params, self._context)

    def _check_params(self, params: PyTree) -> None:
        if difference := shape_difference(params, self._params):
            raise ParallelError(f"These are not the parameters that the pipeline was planned for: {difference}.")

    def _check_placed(self, placed: PyTree) -> None:
        if self._stages is None:
            self._check_params(placed)
        else:
            self._stages.check_placed(placed)


def _zeros_for_integers(grad: Any, param: jax.Array) -> jax.Array:
    """JAX gives an integer parameter's gradient the dtype float0, which cannot be added."""
    return jnp.zeros_like(param) if grad.dtype == jax.dtypes.float0 else grad


def chunks_in_all(blocks: int, stages: int, schedule: str, chunks: int | None) -> int:
    """Return the number of chunks into which a chain of this many blocks is cut, given `Pipeline`'s arguments."""
    if schedule not in SCHEDULES:
        raise ParallelError(f"There is no schedule {schedule}. Choose from {', '.join(SCHEDULES)}.")
    default = 2 if schedule == "interleaved" else 1
    chunks = default if chunks is None else positive_integer("chunks", chunks)
    if chunks > 1 and schedule != "interleaved":
        raise ParallelError(f"{chunks} chunks on each stage need the schedule interleaved, not {schedule}.")
    if stages == 1:
        return 1
    if stages > blocks:
        raise ParallelError(f"A chain of {blocks} blocks cannot fill {stages} stages. Use at most {blocks}.")
    if chunks > (most := math.ceil(blocks / stages)):
        raise ParallelError(
            f"A chain of {blocks} blocks on {stages} stages cannot give a stage {chunks} chunks. Use at most {most}."
        )
    return min(blocks, stages * chunks)  # In a short chain, the later stages get one chunk less.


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
