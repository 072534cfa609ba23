"""A computation as a chain of pure functions, each with its backward rule."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

PyTree = Any


class Context(NamedTuple):
    """What every block may read, whichever stage it is on. Nothing in it gets a gradient."""

    batch: PyTree
    """The present microbatch."""
    shared: PyTree
    """The same for all microbatches: state that is frozen during the step, random draws, and so on."""


class Output(NamedTuple):
    """What a block's function returns if it has more to give than its value."""

    value: PyTree
    loss: Any = 0.0
    """A mean over the microbatch's examples. It is added to the objective."""
    report: PyTree = None
    """Statistics or updated state. Floats are averaged over all microbatches, and integers summed."""


class Backward(NamedTuple):
    """What a block's backward rule returns."""

    grads: PyTree
    """For the block's parameters."""
    cotangent: PyTree
    """For the block before. It need not have the structure of that block's value, if that block's rule expects so."""
    loss: Any = 0.0
    report: PyTree = None


Pullback = Callable[[PyTree], Backward]


@dataclass(frozen=True)
class Block:
    """`rule(params, x, context)` returns the block's value and its pullback, like `jax.vjp`.

    The first block's `x` is the microbatch. The last block's pullback is given None. Work that only the losses
    and reports need belongs in the pullback: a pipeline then does it once, and not again when it recomputes.
    """

    name: str
    rule: Callable[[PyTree, PyTree, Context], tuple[PyTree, Pullback]]


def block(name: str, function: Callable[[PyTree, PyTree, Context], PyTree]) -> Block:
    """A block from `function(params, x, context)`, which returns a value or an `Output`, by autodiff."""

    def rule(params: PyTree, x: PyTree, context: Context) -> tuple[PyTree, Pullback]:
        def differentiable(params: PyTree, x: PyTree) -> tuple[Any, Any]:
            result = function(params, x, context)
            value, loss, report = result if isinstance(result, Output) else Output(result)
            return (value, jnp.asarray(loss)), report

        (value, loss), vjp, report = jax.vjp(differentiable, params, x, has_aux=True)

        def pullback(cotangent: PyTree) -> Backward:
            cotangent = jax.tree.map(_zero_cotangent, value) if cotangent is None else cotangent
            grads, earlier = vjp((cotangent, jnp.ones_like(loss)))
            return Backward(grads, earlier, loss, report)

        return value, pullback

    return Block(name, rule)


def _zero_cotangent(value: jax.Array) -> Any:
    return (
        jnp.zeros_like(value) if jnp.issubdtype(value.dtype, jnp.inexact) else np.zeros(value.shape, jax.dtypes.float0)
    )


def run(blocks: Sequence[Block], params: Mapping[str, PyTree], x: PyTree, context: Context) -> tuple[PyTree, Pullback]:
    """Consecutive blocks as one. Parameters, gradients and reports are keyed by block name."""
    pullbacks = {}
    for item in blocks:
        with jax.named_scope(item.name):
            x, pullbacks[item.name] = item.rule(params.get(item.name), x, context)

    def pullback(cotangent: PyTree) -> Backward:
        grads, reports, loss = {}, {}, jnp.zeros((), jnp.float32)
        for name in reversed(pullbacks):
            with jax.named_scope(name):
                result = pullbacks[name](cotangent)
            cotangent, loss = result.cotangent, loss + result.loss
            if name in params:
                grads[name] = result.grads
            if result.report is not None:
                reports[name] = result.report
        return Backward(grads, cotangent, loss, reports)

    return x, pullback
