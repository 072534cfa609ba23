"""A computation as a chain of pure functions, each with its backward rule."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from parallel.errors import ParallelError
from parallel.pytrees import PyTree


class Context(NamedTuple):
    """What every block may read, whichever stage it is on. Nothing in it gets a gradient."""

    batch: PyTree
    """The microbatch that the block is working on."""
    shared: PyTree
    """Values that are the same for all microbatches, such as frozen state and random draws."""


class Output(NamedTuple):
    """What a block's function returns if it has more to give than its value."""

    value: PyTree
    """The input of the next block."""
    loss: Any = 0.0
    """A scalar: the mean over the microbatch's examples. It is added to the objective."""
    report: PyTree = None
    """Statistics or updated state. Floats are averaged over all microbatches, and integers summed."""


class Backward(NamedTuple):
    """What a block's backward rule returns."""

    grads: PyTree
    """The gradients of the block's parameters."""
    cotangent: PyTree
    """The gradient of the block's input, which is given to the pullback of the block before.

    It may have any structure that this pullback expects, and not only that of the input.
    """
    loss: Any = 0.0
    """The block's term of the objective, as in `Output`."""
    report: PyTree = None
    """Statistics or updated state, as in `Output`."""


Pullback = Callable[[PyTree], Backward]
"""A block's backward pass. It takes the cotangent of the block's value."""


@dataclass(frozen=True)
class Block:
    """A named link of a chain, with its own backward rule. To get that rule from autodiff, use `block`.

    `rule(params, x, context)` returns the block's value and its pullback, like `jax.vjp`.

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


def check_chain(blocks: Sequence[Block], params: Mapping[str, PyTree]) -> None:
    """Refuse anything but blocks with distinct names, and parameters by those names."""
    if not blocks or not all(isinstance(item, Block) for item in blocks):
        raise ParallelError("A pipeline needs a list of one or more blocks, each made by block(name, f) or Block.")
    names = [item.name for item in blocks]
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


def as_last(last: Block) -> Block:
    """Return the block with a check for the end of a chain: a loss that it returns as its value would train nothing."""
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
    if jnp.issubdtype(value.dtype, jnp.inexact):
        return jnp.zeros_like(value)
    return np.zeros(value.shape, jax.dtypes.float0)


def run(blocks: Sequence[Block], params: Mapping[str, PyTree], x: PyTree, context: Context) -> tuple[PyTree, Pullback]:
    """Run consecutive blocks on `x`. Return the last one's value, and one pullback through all of them.

    `params` is keyed by block name, and so are the pullback's gradients and reports. Its loss is the blocks' sum.
    """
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
