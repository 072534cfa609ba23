"""What one device does when a chain is cut into several stages. All of it runs inside `shard_map`.

Every device runs the same program: a scan over the ticks of a schedule, which switches on the chunk that is due.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from parallel.collectives.groups import axis_group
from parallel.collectives.operations import all_gather, send_recv
from parallel.errors import ParallelError
from parallel.mesh import STAGE
from parallel.pipeline.averaging import upcast
from parallel.pipeline.blocks import Block, Context, run
from parallel.pipeline.packing import Buffers, Packing
from parallel.pipeline.schedule import IDLE, Passes, Schedule, Table
from parallel.pipeline.tracing import TracedBlock
from parallel.pytrees import PyTree, shape_difference


class Sums(NamedTuple):
    """What a stage adds up over its microbatches."""

    grads: Buffers
    losses_and_reports: Buffers


class _Carry(NamedTuple):
    """What a stage keeps from one tick to the next."""

    inputs: Buffers
    """Slots for the inputs of the microbatches that have not yet come back."""
    cotangent: Buffers
    """The cotangent that has just arrived."""
    sums: Sums


class Stages:
    """A chain cut into chunks. `ranges` has each chunk's blocks, and `params` need only hold shapes and dtypes."""

    def __init__(
        self,
        blocks: Sequence[Block],
        ranges: Sequence[range],
        schedule: Schedule,
        params: Mapping[str, PyTree],
        traced: Sequence[TracedBlock],
    ) -> None:
        self._chunks, self._schedule = [blocks[part.start : part.stop] for part in ranges], schedule
        self.weights = Packing([self._params_of(stage, params) for stage in range(schedule.stages)])

        # The first chunk reads the batch, and sends nothing back.
        first_blocks = [traced[part.start] for part in ranges[1:]]
        self._inputs = Packing([None, *(first.input for first in first_blocks)])
        self._cotangents = Packing([None, *(first.backward.cotangent for first in first_blocks)])

        loss = jax.ShapeDtypeStruct((), jnp.result_type(*(block.backward.loss.dtype for block in traced)))
        by_stage: list[dict[int, PyTree]] = [{} for _ in range(schedule.stages)]
        for chunk, part in enumerate(ranges):
            reports = {name: report for index in part for name, report in traced[index].backward.report.items()}
            by_stage[schedule.owners[chunk]][chunk] = (loss, reports)
        self._losses_and_reports = Packing(by_stage)

    def create(self, make: Callable[..., Mapping[str, PyTree]], *arguments: Any) -> Buffers:
        """Return this stage's part of the parameters `make(*arguments)`. XLA leaves out the work for the others."""

        def make_for(stage: int, *arguments: Any) -> Buffers:
            return self.weights.pack(stage, self._params_of(stage, make(*arguments)))

        branches = [partial(make_for, stage) for stage in range(self._schedule.stages)]
        return lax.switch(lax.axis_index(STAGE), branches, *arguments)

    def check_placed(self, placed: PyTree) -> None:
        """Refuse anything but all stages' buffers of weights, end to end. This alone is called outside `shard_map`."""
        buffers, stages = jax.eval_shape(self.weights.zeros), self._schedule.stages
        expected = {name: jax.ShapeDtypeStruct((stages * x.size,), x.dtype) for name, x in buffers.items()}
        if shape_difference(placed, expected):
            raise ParallelError(
                "These parameters are not placed on this pipeline's stages. Give it pipeline.place(params)."
            )

    def gather_weights(self, weights: Buffers) -> dict[str, PyTree]:
        """Return all stages' parameters or gradients by block name, given this stage's."""
        return self._gather(self.weights, weights)

    def gather_loss_and_reports(self, losses_and_reports: Buffers) -> tuple[jax.Array, dict[str, PyTree]]:
        """Return the whole chain's loss, and its reports by block name, given this stage's."""
        losses, reports = [], {}
        for loss, own_reports in self._gather(self._losses_and_reports, losses_and_reports).values():
            losses.append(loss)
            reports.update(own_reports)
        return jnp.stack(losses).sum(), reports

    def sum_over(self, weights: Buffers, microbatches: PyTree, shared: PyTree) -> tuple[Sums, Sums]:
        """Follow the schedule. Return this stage's sums in at least float32, and zeros of their terms' own dtypes.

        A stage keeps only the inputs of the microbatches in flight. Its backward pass recomputes everything else.
        """
        schedule, stage, chunks = self._schedule, lax.axis_index(STAGE), len(self._chunks)
        earlier, later = zip(*schedule.links, strict=True)

        def perform(due: Passes, idle: Callable, work: Callable, choices: int, *operands: Any) -> Any:
            """Call `work` for the chunk that is due, which is one of the first `choices`, or `idle` if none is."""

            def branch(chunk: int, *operands: Any) -> Any:
                context = Context(jax.tree.map(lambda x: x[due.microbatch], microbatches), shared)
                return work(chunk, self.weights.unpack(schedule.owners[chunk], weights), context, *operands)

            branches: list[Callable] = [idle, *(partial(branch, chunk) for chunk in range(choices))]
            return lax.switch(due.chunk - IDLE, branches, *operands)

        def tick(carry: _Carry, all_stages: Table) -> tuple[_Carry, None]:
            own = jax.tree.map(lambda row: row[stage], all_stages)
            # The last chunk's value goes nowhere, so it only has a backward pass.
            x = _read(carry.inputs, own.forward.slot)
            output = perform(own.forward, _skip_forward, self._forward, chunks - 1, x)
            operands = _read(carry.inputs, own.backward.slot), carry.cotangent, carry.sums
            cotangent, sums = perform(own.backward, _skip_backward, self._backward, chunks, *operands)
            next_input = send_recv(output, earlier, later, axis_group(STAGE))
            next_cotangent = send_recv(cotangent, later, earlier, axis_group(STAGE))
            return _Carry(_write(carry.inputs, own.arriving_slot, next_input), next_cotangent, sums), None

        zeros = Sums(self.weights.zeros(), self._losses_and_reports.zeros())
        start = _Carry(self._inputs.zeros(schedule.depth), self._cotangents.zeros(), upcast(zeros))
        end, _ = lax.scan(tick, start, schedule.table)
        return end.sums, zeros

    def _forward(self, chunk: int, params: PyTree, context: Context, x: Buffers) -> Buffers:
        output, _ = run(self._chunks[chunk], params, self._unpack_input(chunk, context, x), context)
        return self._inputs.pack(chunk + 1, output)

    def _backward(
        self, chunk: int, params: PyTree, context: Context, x: Buffers, received: Buffers, sums: Sums
    ) -> tuple[Buffers, Sums]:
        stage, is_last = self._schedule.owners[chunk], chunk == len(self._chunks) - 1
        cotangent = None if is_last else self._cotangents.unpack(chunk + 1, received)
        _, pullback = run(self._chunks[chunk], params, self._unpack_input(chunk, context, x), context)
        result = pullback(cotangent)
        sums = Sums(
            self.weights.add(stage, sums.grads, result.grads),
            self._losses_and_reports.add(stage, sums.losses_and_reports, {chunk: (result.loss, result.report)}),
        )
        return self._cotangents.pack(chunk, result.cotangent if chunk > 0 else None), sums

    def _unpack_input(self, chunk: int, context: Context, x: Buffers) -> PyTree:
        return context.batch if chunk == 0 else self._inputs.unpack(chunk, x)

    def _params_of(self, stage: int, params: Mapping[str, PyTree]) -> dict[str, PyTree]:
        """Return the parameters of the blocks in all of one stage's chunks, by block name."""
        blocks = [block for chunk in self._schedule.chunks_of(stage) for block in self._chunks[chunk]]
        return {block.name: params[block.name] for block in blocks if block.name in params}

    def _gather(self, packing: Packing, buffers: Buffers) -> dict[Any, PyTree]:
        """Each stage's buffers hold a dictionary. Return all of these, merged into one."""
        gathered, merged = all_gather(buffers, axis_group(STAGE)), {}
        for stage in range(self._schedule.stages):
            merged.update(packing.unpack(stage, {dtype: rows[stage] for dtype, rows in gathered.items()}))
        return merged


def _read(slots: Buffers, slot: ArrayLike) -> Buffers:
    """Return what a slot holds. For IDLE that is the last slot's value, which nothing uses."""
    return jax.tree.map(lambda rows: rows[slot], slots)


def _write(slots: Buffers, slot: jax.Array, values: Buffers) -> Buffers:
    """Return the slots with `values` in one of them, or unchanged if `slot` is IDLE."""

    def write(rows: jax.Array, value: jax.Array) -> jax.Array:
        return lax.dynamic_update_index_in_dim(rows, jnp.where(slot == IDLE, rows[slot], value), slot, 0)

    return jax.tree.map(write, slots, values)


def _skip_forward(x: Buffers) -> Buffers:
    return x


def _skip_backward(x: Buffers, received: Buffers, sums: Sums) -> tuple[Buffers, Sums]:
    return received, sums
