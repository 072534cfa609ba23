"""What one device does with its microbatches: one scan, over them or over a schedule's ticks."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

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
from parallel.pipeline.tracing import Surveyed, gradients, value

Totals = tuple[PyTree, PyTree]
"""Sums over microbatches: of the gradients, and of the loss with the reports."""


def accumulate(blocks: Sequence[Block], params: Mapping[str, PyTree], pieces: PyTree, shared: PyTree) -> Totals:
    """The whole chain on one device. Nothing is packed or recomputed."""

    def one(piece: PyTree) -> Totals:
        result = gradients(blocks, True, params, piece, Context(piece, shared), None)
        grads = jax.tree.map(
            lambda g, p: jnp.zeros_like(p) if g.dtype == jax.dtypes.float0 else g, result.grads, params
        )
        return grads, (result.loss, jax.tree.map(jnp.asarray, result.report))

    first = jax.tree.map(lambda x: x[0], pieces)
    count = len(jax.tree.leaves(pieces)[0])
    if count == 1:
        result = one(first)
        return average(result, result, count)
    once = jax.jit(one)  # so that its shapes and its use share one trace
    shapes = once.eval_shape(first)

    def add(totals: Totals, piece: PyTree) -> tuple[Totals, None]:
        return jax.tree.map(jnp.add, totals, widen(once(piece))), None

    totals, _ = lax.scan(add, widen(jax.tree.map(jnp.zeros_like, shapes)), pieces)
    return average(totals, shapes, count)


class Stages:
    """A chain cut into stages. Every device runs the same program, and switches on its own stage."""

    def __init__(
        self, blocks: Sequence[Block], ranges: Sequence[range], params: Mapping[str, PyTree], found: Sequence[Surveyed]
    ) -> None:
        self.blocks = [blocks[part.start : part.stop] for part in ranges]
        self.weights = Packing([self.own(stage, params) for stage in range(len(ranges))])
        # The first stage reads the batch, and sends nothing back.
        firsts = [found[part.start] for part in ranges[1:]]
        self._inputs = Packing([None, *(first.input for first in firsts)])
        self._cotangents = Packing([None, *(first.backward.cotangent for first in firsts)])
        loss = jax.ShapeDtypeStruct((), jnp.result_type(*(item.backward.loss.dtype for item in found)))
        reports = [{name: report for i in part for name, report in found[i].backward.report.items()} for part in ranges]
        self.outcomes = Packing([(loss, report) for report in reports])

    def own(self, stage: int, params: Mapping[str, PyTree]) -> dict[str, PyTree]:
        return {block.name: params[block.name] for block in self.blocks[stage] if block.name in params}

    def run(self, schedule: Schedule, weights: Buffers, pieces: PyTree, shared: PyTree) -> Totals:
        """Inside `shard_map`. Only the inputs of microbatches in flight are kept; the rest is recomputed."""
        stage, count, depth = lax.axis_index(STAGE), len(self.blocks), schedule.depth

        def on_my_stage(microbatch: jax.Array, idle: Callable, work: Callable, stages: int, *operands: Any) -> Any:
            def branch(index: int, *operands: Any) -> Any:
                context = Context(jax.tree.map(lambda x: x[microbatch], pieces), shared)
                return work(index, self.weights.unpack(index, weights), context, *operands)

            busy = (microbatch != IDLE) & (stage < stages)
            return lax.switch(
                jnp.where(busy, stage + 1, 0), [idle, *(partial(branch, i) for i in range(stages))], *operands
            )

        def tick(carry: tuple[Buffers, Buffers, Buffers, Totals], row: Any) -> tuple[Any, None]:
            arriving, returning, held, totals = carry
            forward, backward = row[0][stage], row[1][stage]
            slot = forward % depth
            held = jax.tree.map(
                lambda ring, x: ring.at[slot].set(jnp.where(forward == IDLE, ring[slot], x)), held, arriving
            )
            # The last stage's value goes nowhere, so it only has a backward pass.
            onward = on_my_stage(forward, lambda x: x, self._forward, count - 1, arriving)
            x = jax.tree.map(lambda ring: ring[backward % depth], held)
            back, totals = on_my_stage(backward, lambda x, *rest: rest, self._backward, count, x, returning, totals)
            arriving = send_recv(onward, range(count - 1), range(1, count), axis_group(STAGE))
            returning = send_recv(back, range(1, count), range(count - 1), axis_group(STAGE))
            return (arriving, returning, held, totals), None

        zeros = self.weights.zeros(), self.outcomes.zeros()
        start = self._inputs.zeros(), self._cotangents.zeros(), self._inputs.zeros(depth), widen(zeros)
        totals = lax.scan(tick, start, (schedule.forward, schedule.backward))[0][-1]
        return average(totals, zeros, len(jax.tree.leaves(pieces)[0]))

    def _input(self, stage: int, context: Context, x: Buffers) -> PyTree:
        return self._inputs.unpack(stage, x) if stage else context.batch

    def _forward(self, stage: int, params: PyTree, context: Context, x: Buffers) -> Buffers:
        return self._inputs.pack(stage + 1, value(self.blocks[stage], params, self._input(stage, context, x), context))

    def _backward(
        self, stage: int, params: PyTree, context: Context, x: Buffers, later: Buffers, totals: Totals
    ) -> tuple[Buffers, Totals]:
        cotangent = self._cotangents.unpack(stage + 1, later) if stage + 1 < len(self.blocks) else None
        result = gradients(self.blocks[stage], stage == 0, params, self._input(stage, context, x), context, cotangent)
        totals = (
            self.weights.add(stage, totals[0], result.grads),
            self.outcomes.add(stage, totals[1], (result.loss, result.report)),
        )
        return self._cotangents.pack(stage, result.cotangent), totals
