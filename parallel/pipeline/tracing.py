"""Tracing a chain, block by block, to learn what passes between its blocks and what each one costs."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import jax

from parallel.pipeline import flops
from parallel.pipeline.blocks import Backward, Block, Context, PyTree, run
from parallel.pipeline.packing import bytes_of
from parallel.pipeline.partition import Cost


class Surveyed(NamedTuple):
    """Shapes and dtypes, not values."""

    input: PyTree
    backward: Backward
    cost: Cost


def value(blocks: Sequence[Block], params: Mapping[str, PyTree], x: PyTree, context: Context) -> PyTree:
    return run(blocks, params, x, context)[0]


def gradients(
    blocks: Sequence[Block], first: bool, params: Mapping[str, PyTree], x: PyTree, context: Context, cotangent: PyTree
) -> Backward:
    """Nothing comes before the `first` blocks, so their input's cotangent is dropped and never computed."""
    result = run(blocks, params, x, context)[1](cotangent)
    return result._replace(cotangent=None) if first else result


def survey(blocks: Sequence[Block], params: Mapping[str, PyTree], context: Context) -> list[Surveyed]:
    own = [{block.name: params[block.name]} if block.name in params else {} for block in blocks]
    inputs, forward = [context.batch], []
    for block, weights in zip(blocks, own, strict=True):
        traced, output = jax.make_jaxpr(partial(value, [block]), return_shape=True)(weights, inputs[-1], context)
        inputs.append(output)
        forward.append(flops.count(traced))
    found, cotangent = [], None
    for index in reversed(range(len(blocks))):
        trace = jax.make_jaxpr(partial(gradients, [blocks[index]], index == 0), return_shape=True)
        traced, backward = trace(own[index], inputs[index], context, cotangent)
        cotangent = backward.cotangent
        cost = Cost(forward[index], flops.count(traced), bytes_of((inputs[index], cotangent)))
        found.append(Surveyed(inputs[index], backward, cost))
    return found[::-1]
