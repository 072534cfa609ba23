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

from parallel.collectives.groups import axis_group
from parallel.collectives.operations import send_recv
from parallel.mesh import STAGE
from parallel.pipeline.averaging import average, widen
from parallel.pipeline.blocks import Block, Context, PyTree
from parallel.pipeline.packing import Buffers, Packing
from parallel.pipeline.schedule import IDLE, Schedule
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
        return jax.tree.map(jnp.add, totals, widen(jitted(microbatch))), None

    totals, _ = lax.scan(add, widen(jax.tree.map(jnp.zeros_like, shapes)), microbatches)
    return average(totals, shapes, count)


def _count(microbatches: PyTree) -> int:
    return len(jax.tree.leaves(microbatches)[0])


class _Carry(NamedTuple):
    """What a stage keeps from one tick to the next."""

    input: Buffers
    """What the stage before has just sent."""
    cotangent: Buffers
    """What the stage after has just sent."""
    saved_inputs: Buffers
    """A ring buffer with the inputs of the microbatches that have not yet come back."""
    totals: Totals


class Stages:
    """A chain cut into stages. Every device runs the same program, and switches on its own stage."""

    def __init__(
        self,
        blocks: Sequence[Block],
        ranges: Sequence[range],
        params: Mapping[str, PyTree],
        traced: Sequence[TracedBlock],
    ) -> None:
        self.blocks = [blocks[part.start : part.stop] for part in ranges]
        self.weights = Packing([self.params_of(stage, params) for stage in range(len(ranges))])

        # The first stage reads the batch, and sends nothing back.
        first_blocks = [traced[part.start] for part in ranges[1:]]
        self._inputs = Packing([None, *(first.input for first in first_blocks)])
        self._cotangents = Packing([None, *(first.backward.cotangent for first in first_blocks)])

        loss = jax.ShapeDtypeStruct((), jnp.result_type(*(block.backward.loss.dtype for block in traced)))
        loss_and_reports = []
        for part in ranges:
            reports = {}
            for index in part:
                reports.update(traced[index].backward.report)
            loss_and_reports.append((loss, reports))
        self.loss_and_reports = Packing(loss_and_reports)

    def params_of(self, stage: int, params: Mapping[str, PyTree]) -> dict[str, PyTree]:
        """Return the parameters of the blocks on one stage, by block name."""
        return {block.name: params[block.name] for block in self.blocks[stage] if block.name in params}

    def run(self, schedule: Schedule, weights: Buffers, microbatches: PyTree, shared: PyTree) -> Totals:
        """Follow the schedule, and return this stage's means over the global batch, in packed buffers.

        A stage keeps only the inputs of the microbatches in flight. Its backward pass recomputes everything else.
        """
        stage, stages, depth = lax.axis_index(STAGE), len(self.blocks), schedule.depth

        def on_this_stage(microbatch: jax.Array, idle: Callable, work: Callable, working: int, *operands: Any) -> Any:
            """Call `work` if this is one of the first `working` stages and has a microbatch. Otherwise call `idle`."""

            def branch(index: int, *operands: Any) -> Any:
                context = Context(jax.tree.map(lambda x: x[microbatch], microbatches), shared)
                return work(index, self.weights.unpack(index, weights), context, *operands)

            branches: list[Callable] = [idle, *(partial(branch, index) for index in range(working))]
            busy = (microbatch != IDLE) & (stage < working)
            return lax.switch(jnp.where(busy, stage + 1, 0), branches, *operands)

        def tick(carry: _Carry, row: Any) -> tuple[_Carry, None]:
            forward, backward = row[0][stage], row[1][stage]  # The microbatch for each direction, or IDLE.
            slot = forward % depth

            def save(ring: jax.Array, x: jax.Array) -> jax.Array:
                return ring.at[slot].set(jnp.where(forward == IDLE, ring[slot], x))

            saved_inputs = jax.tree.map(save, carry.saved_inputs, carry.input)
            # The last stage's value goes nowhere, so it only has a backward pass.
            output = on_this_stage(forward, _skip_forward, self._forward, stages - 1, carry.input)
            x = jax.tree.map(lambda ring: ring[backward % depth], saved_inputs)
            cotangent, totals = on_this_stage(
                backward, _skip_backward, self._backward, stages, x, carry.cotangent, carry.totals
            )
            earlier, later = range(stages - 1), range(1, stages)
            next_input = send_recv(output, earlier, later, axis_group(STAGE))
            next_cotangent = send_recv(cotangent, later, earlier, axis_group(STAGE))
            return _Carry(next_input, next_cotangent, saved_inputs, totals), None

        zeros = Totals(self.weights.zeros(), self.loss_and_reports.zeros())
        start = _Carry(self._inputs.zeros(), self._cotangents.zeros(), self._inputs.zeros(depth), widen(zeros))
        end, _ = lax.scan(tick, start, (schedule.forward, schedule.backward))
        return average(end.totals, zeros, _count(microbatches))

    def _unpack_input(self, stage: int, context: Context, x: Buffers) -> PyTree:
        return context.batch if stage == 0 else self._inputs.unpack(stage, x)

    def _forward(self, stage: int, params: PyTree, context: Context, x: Buffers) -> Buffers:
        output = forward_pass(self.blocks[stage], params, self._unpack_input(stage, context, x), context)
        return self._inputs.pack(stage + 1, output)

    def _backward(
        self, stage: int, params: PyTree, context: Context, x: Buffers, received: Buffers, totals: Totals
    ) -> tuple[Buffers, Totals]:
        is_last = stage == len(self.blocks) - 1
        cotangent = None if is_last else self._cotangents.unpack(stage + 1, received)
        stage_input = self._unpack_input(stage, context, x)
        result = backward_pass(self.blocks[stage], params, stage_input, context, cotangent, starts_chain=stage == 0)
        totals = Totals(
            self.weights.add(stage, totals.grads, result.grads),
            self.loss_and_reports.add(stage, totals.loss_and_reports, (result.loss, result.report)),
        )
        return self._cotangents.pack(stage, result.cotangent), totals


def _skip_forward(x: Buffers) -> Buffers:
    return x


def _skip_backward(x: Buffers, received: Buffers, totals: Totals) -> tuple[Buffers, Totals]:
    return received, totals
