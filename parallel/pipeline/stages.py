"""What one device does with its microbatches, inside `shard_map`.

With one stage it scans over the microbatches. With several it scans over the ticks of a schedule. In both cases
`microbatches` is the device's part of the batch, with arrays of shape [microbatches, examples, ...].
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from parallel.collectives.groups import axis_group
from parallel.collectives.operations import send_recv
from parallel.mesh import STAGE
from parallel.pipeline.averaging import average, upcast
from parallel.pipeline.blocks import Block, Context, PyTree
from parallel.pipeline.packing import Buffers, Packing
from parallel.pipeline.schedule import IDLE, Operations, Schedule, Table
from parallel.pipeline.tracing import TracedBlock, backward_pass, forward_pass


class Totals(NamedTuple):
    """Everything that is summed over microbatches, and in the end averaged."""

    grads: PyTree
    loss_and_reports: PyTree


def run_single_stage(
    blocks: Sequence[Block], params: Mapping[str, PyTree], microbatches: PyTree, shared: PyTree
) -> Totals:
    """Run the whole chain on this device, and return the means over the global batch. Nothing is recomputed."""

    def zeros_for_integers(grad: Any, param: jax.Array) -> jax.Array:
        return jnp.zeros_like(param) if grad.dtype == jax.dtypes.float0 else grad

    def run_microbatch(microbatch: PyTree) -> Totals:
        result = backward_pass(blocks, params, microbatch, Context(microbatch, shared), None, starts_chain=True)
        grads = jax.tree.map(zeros_for_integers, result.grads, params)
        return Totals(grads, (result.loss, jax.tree.map(jnp.asarray, result.report)))

    first, count = jax.tree.map(lambda x: x[0], microbatches), _count(microbatches)
    if count == 1:
        result = run_microbatch(first)
        return average(result, result, count)
    jitted = jax.jit(run_microbatch)  # Under jit, finding the shapes and running the scan share one trace.
    shapes = jitted.eval_shape(first)

    def add(totals: Totals, microbatch: PyTree) -> tuple[Totals, None]:
        return jax.tree.map(jnp.add, totals, upcast(jitted(microbatch))), None

    totals, _ = lax.scan(add, upcast(jax.tree.map(jnp.zeros_like, shapes)), microbatches)
    return average(totals, shapes, count)


def _count(microbatches: PyTree) -> int:
    return len(jax.tree.leaves(microbatches)[0])


class _Carry(NamedTuple):
    """What a stage keeps from one tick to the next."""

    inputs: Buffers
    """Slots for the inputs of the microbatches that have not yet come back."""
    cotangents: Buffers
    """Slots for the cotangents that wait for their backward pass."""
    totals: Totals


class Stages:
    """A chain cut into chunks. Every device runs the same program, and switches on the chunk that it is due to run."""

    def __init__(
        self,
        blocks: Sequence[Block],
        ranges: Sequence[range],
        schedule: Schedule,
        params: Mapping[str, PyTree],
        traced: Sequence[TracedBlock],
    ) -> None:
        self._chunks, self._schedule = [blocks[part.start : part.stop] for part in ranges], schedule
        self.weights = Packing([self.params_of(stage, params) for stage in range(schedule.stages)])

        # The first chunk reads the batch, and sends nothing back.
        first_blocks = [traced[part.start] for part in ranges[1:]]
        self._inputs = Packing([None, *(first.input for first in first_blocks)])
        self._cotangents = Packing([None, *(first.backward.cotangent for first in first_blocks)])

        loss = jax.ShapeDtypeStruct((), jnp.result_type(*(block.backward.loss.dtype for block in traced)))
        loss_and_reports: list[dict[int, PyTree]] = [{} for _ in range(schedule.stages)]
        for chunk, part in enumerate(ranges):
            reports = {}
            for index in part:
                reports.update(traced[index].backward.report)
            loss_and_reports[schedule.owners[chunk]][chunk] = (loss, reports)
        self.loss_and_reports = Packing(loss_and_reports)
        """Each stage's losses and reports, by chunk."""

    def params_of(self, stage: int, params: Mapping[str, PyTree]) -> dict[str, PyTree]:
        """Return the parameters of the blocks in all of one stage's chunks, by block name."""
        chunks = [chunk for chunk, owner in zip(self._chunks, self._schedule.owners, strict=True) if owner == stage]
        return {block.name: params[block.name] for chunk in chunks for block in chunk if block.name in params}

    def run(self, weights: Buffers, microbatches: PyTree, shared: PyTree) -> Totals:
        """Follow the schedule, and return this stage's means over the global batch, in packed buffers.

        A stage keeps only the inputs of the microbatches in flight. Its backward pass recomputes everything else.
        """
        schedule, stage, chunks = self._schedule, lax.axis_index(STAGE), len(self._chunks)
        earlier, later = zip(*schedule.links, strict=True)

        def perform(operation: Operations, idle: Callable, work: Callable, working: int, *operands: Any) -> Any:
            """Call `work` for the operation's chunk, which is one of the first `working`, or `idle` if it has none."""

            def branch(chunk: int, *operands: Any) -> Any:
                context = Context(jax.tree.map(lambda x: x[operation.microbatch], microbatches), shared)
                return work(chunk, self.weights.unpack(schedule.owners[chunk], weights), context, *operands)

            branches: list[Callable] = [idle, *(partial(branch, chunk) for chunk in range(working))]
            return lax.switch(operation.chunk - IDLE, branches, *operands)

        def tick(carry: _Carry, all_stages: Table) -> tuple[_Carry, None]:
            def lane(totals: Totals, row: Table) -> tuple[Totals, Any]:
                # The last chunk's value goes nowhere, so it only has a backward pass.
                x = _read(carry.inputs, row.forward.slot)
                output = perform(row.forward, _skip_forward, self._forward, chunks - 1, x)
                x, received = _read(carry.inputs, row.backward.slot), _read(carry.cotangents, row.cotangent_slot)
                cotangent, totals = perform(row.backward, _skip_backward, self._backward, chunks, x, received, totals)
                return totals, (output, cotangent)

            rows = jax.tree.map(lambda column: column[:, stage], all_stages)
            totals, (outputs, cotangents) = lax.scan(lane, carry.totals, rows, unroll=schedule.lanes == 1)
            next_inputs = send_recv(outputs, earlier, later, axis_group(STAGE))
            next_cotangents = send_recv(cotangents, later, earlier, axis_group(STAGE))
            inputs = _write(carry.inputs, rows.arriving_input, next_inputs)
            return _Carry(inputs, _write(carry.cotangents, rows.arriving_cotangent, next_cotangents), totals), None

        zeros = Totals(self.weights.zeros(), self.loss_and_reports.zeros())
        slots = self._inputs.zeros(schedule.depth), self._cotangents.zeros(schedule.cotangent_depth)
        end, _ = lax.scan(tick, _Carry(*slots, upcast(zeros)), schedule.table)
        return average(end.totals, zeros, _count(microbatches))

    def _unpack_input(self, chunk: int, context: Context, x: Buffers) -> PyTree:
        return context.batch if chunk == 0 else self._inputs.unpack(chunk, x)

    def _forward(self, chunk: int, params: PyTree, context: Context, x: Buffers) -> Buffers:
        output = forward_pass(self._chunks[chunk], params, self._unpack_input(chunk, context, x), context)
        return self._inputs.pack(chunk + 1, output)

    def _backward(
        self, chunk: int, params: PyTree, context: Context, x: Buffers, received: Buffers, totals: Totals
    ) -> tuple[Buffers, Totals]:
        stage, is_last = self._schedule.owners[chunk], chunk == len(self._chunks) - 1
        cotangent = None if is_last else self._cotangents.unpack(chunk + 1, received)
        chunk_input = self._unpack_input(chunk, context, x)
        result = backward_pass(self._chunks[chunk], params, chunk_input, context, cotangent, starts_chain=chunk == 0)
        totals = Totals(
            self.weights.add(stage, totals.grads, result.grads),
            self.loss_and_reports.add(stage, totals.loss_and_reports, {chunk: (result.loss, result.report)}),
        )
        return self._cotangents.pack(chunk, result.cotangent), totals


def _read(slots: Buffers, slot: ArrayLike) -> Buffers:
    """Return what a slot holds. For IDLE that is the last slot's value, which nothing uses."""
    return jax.tree.map(lambda rows: rows[slot], slots)


def _write(slots: Buffers, chosen: jax.Array, values: Buffers) -> Buffers:
    """Return the slots with each lane's value in the one chosen for it, unless that is IDLE."""

    def write(rows: jax.Array, lanes: jax.Array) -> jax.Array:
        for slot, value in zip(chosen, lanes, strict=True):
            rows = lax.dynamic_update_index_in_dim(rows, jnp.where(slot == IDLE, rows[slot], value), slot, 0)
        return rows

    return jax.tree.map(write, slots, values)


def _skip_forward(x: Buffers) -> Buffers:
    return x


def _skip_backward(x: Buffers, received: Buffers, totals: Totals) -> tuple[Buffers, Totals]:
    return received, totals
