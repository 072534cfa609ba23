"""A computation as a chain of pure functions, each with its backward rule."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from parallel.errors import ParallelError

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
    """Return a block whose backward rule comes from autodiff.

    `function(params, x, context)` returns the input of the next block, or an `Output` if it has a loss or a report.
    """
    return Block(name, _AutodiffRule(name, function))


def as_last(last: Block) -> Block:
    """Return the block, changed so that it refuses to give its loss as its value, which would train nothing."""
    if isinstance(last.rule, _AutodiffRule):
        return Block(last.name, replace(last.rule, is_last=True))
    return last


@dataclass(frozen=True)
class _AutodiffRule:
    name: str
    function: Callable[[PyTree, PyTree, Context], PyTree]
    is_last: bool = False

    def __call__(self, params: PyTree, x: PyTree, context: Context) -> tuple[PyTree, Pullback]:
        def differentiable(params: PyTree, x: PyTree) -> tuple[Any, Any]:
            result = self.function(params, x, context)
            output = result if isinstance(result, Output) else Output(result)
            if self.is_last:
                _check_last_output(self.name, output)
            return (output.value, _differentiable_loss(self.name, output.loss)), output.report

        (value, loss), vjp, report = jax.vjp(differentiable, params, x, has_aux=True)

        def pullback(cotangent: PyTree) -> Backward:
            if cotangent is None:
                cotangent = jax.tree.map(_zero_cotangent, value)
            grads, input_cotangent = vjp((cotangent, jnp.ones_like(loss)))
            return Backward(grads, input_cotangent, loss, report)

        return value, pullback


def _check_last_output(name: str, output: Output) -> None:
    has_loss = not (isinstance(output.loss, int | float) and output.loss == 0)
    values = jax.tree.leaves(output.value)
    # A block that only reports may pass its input on, but a scalar was surely meant as a loss.
    only_reports = output.report is not None and all(np.ndim(value) > 0 for value in values)
    if values and not has_loss and not only_reports:
        raise ParallelError(
            f"The last block, {name}, returns a value but no loss, and nothing reads that value. "
            "Return Output(None, loss=...)."
        )


def _check_scalar(name: str, loss: Any) -> None:
    if not isinstance(loss, int | float) and getattr(loss, "shape", None) != ():
        found = f"an array of shape {loss.shape}" if hasattr(loss, "shape") else f"a {type(loss).__name__}"
        raise ParallelError(f"The loss of block {name} is {found}. Give one scalar: the mean over the microbatch.")


def _differentiable_loss(name: str, loss: Any) -> jax.Array:
    _check_scalar(name, loss)
    loss = jnp.asarray(float(loss) if isinstance(loss, int) else loss)
    if not jnp.issubdtype(loss.dtype, jnp.floating):
        raise ParallelError(f"The loss of block {name} is {loss.dtype}. It must be a real floating-point number.")
    return loss


def _zero_cotangent(value: jax.Array) -> Any:
    return (
        jnp.zeros_like(value) if jnp.issubdtype(value.dtype, jnp.inexact) else np.zeros(value.shape, jax.dtypes.float0)
    )


def run(blocks: Sequence[Block], params: Mapping[str, PyTree], x: PyTree, context: Context) -> tuple[PyTree, Pullback]:
    """Consecutive blocks as one. Parameters, gradients and reports are keyed by block name."""
    pullbacks = {}
    for item in blocks:
        with _inside_block(item.name, context):
            x, pullbacks[item.name] = item.rule(params.get(item.name), x, context)

    def pullback(cotangent: PyTree) -> Backward:
        grads, reports, loss = {}, {}, jnp.zeros((), jnp.float32)
        for name in reversed(pullbacks):
            with _inside_block(name, context):
                result = pullbacks[name](cotangent)
            _check_scalar(name, result.loss)
            cotangent, loss = result.cotangent, loss + result.loss
            if name in params:
                grads[name] = result.grads
            if result.report is not None:
                reports[name] = result.report
        return Backward(grads, cotangent, loss, reports)

    return x, pullback


@contextmanager
def _inside_block(name: str, context: Context) -> Iterator[None]:
    """Name the block's operations for profilers, and explain an error that a missing `shared` may have caused."""
    try:
        with jax.named_scope(name):
            yield
    except (TypeError, AttributeError, ValueError) as error:
        if isinstance(error, ParallelError) or context.shared is not None or "None" not in str(error):
            raise
        raise ParallelError(
            f"Block {name} failed on a None ({error}). If it reads context.shared, give `shared` both to "
            "Pipeline(...), which needs its shapes, and to each call."
        ) from error
