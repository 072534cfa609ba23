"""Tracing a chain, block by block, to learn what passes between its blocks and what each one costs."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import jax

from parallel.pipeline import flops
from parallel.pipeline.blocks import Backward, Block, Context, run
from parallel.pipeline.costs import Cost
from parallel.pipeline.packing import bytes_of
from parallel.pytrees import PyTree


class TracedBlock(NamedTuple):
    """What tracing tells about one block, for one microbatch. The pytrees hold shapes and dtypes, not values."""

    input: PyTree
    backward: Backward
    cost: Cost


def _forward(block: Block, params: PyTree, x: PyTree, context: Context) -> PyTree:
    value, _ = run([block], params, x, context)
    return value


def _both_ways(
    block: Block, is_first: bool, params: PyTree, x: PyTree, context: Context, cotangent: PyTree
) -> tuple[PyTree, Backward]:
    value, pullback = run([block], params, x, context)
    backward = pullback(cotangent)
    if is_first:  # Nothing reads the batch's cotangent, so its work must not be counted.
        backward = backward._replace(cotangent=None)
    return value, backward


def trace_blocks(blocks: Sequence[Block], params: Mapping[str, PyTree], context: Context) -> list[TracedBlock]:
    """Trace each block forward and backward, and return the results in the chain's order.

    `params` and `context` need only hold shapes and dtypes. Nothing is compiled or computed.
    """
    own_params = [{block.name: params[block.name]} if block.name in params else {} for block in blocks]
    inputs, forward_flops = [context.batch], []
    for block, weights in zip(blocks, own_params, strict=True):
        trace = jax.make_jaxpr(partial(_forward, block), return_shape=True)
        jaxpr, output = trace(weights, inputs[-1], context)
        inputs.append(output)
        forward_flops.append(flops.count(jaxpr))

    traced, cotangent = [], None
    for index in reversed(range(len(blocks))):
        trace = jax.make_jaxpr(partial(_both_ways, blocks[index], index == 0), return_shape=True)
        jaxpr, (value, backward) = trace(own_params[index], inputs[index], context, cotangent)
        cotangent = backward.cotangent
        without_value = flops.count(jaxpr, skipped_outputs=len(jax.tree.leaves(value)))
        cost = Cost(
            forward=forward_flops[index],
            backward=without_value,
            boundary=bytes_of((inputs[index], cotangent)),
            recomputed=flops.count(jaxpr) - without_value,
            weight_bytes=bytes_of(own_params[index]),
        )
        traced.append(TracedBlock(inputs[index], backward, cost))
    return traced[::-1]
