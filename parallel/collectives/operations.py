"""Collectives on pytrees, for use inside `shard_map`.

Every device makes the call, member or not, and without a `group` all are members. A device that receives nothing keeps
its input; where the result has another shape, it gets its own input repeated, or its own first piece.
"""

from collections.abc import Callable, Sequence
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from parallel.collectives.bits import exactly
from parallel.collectives.groups import GroupLike, Members
from parallel.errors import ParallelError
from parallel.pipeline.blocks import PyTree

Reduction = Literal["sum", "mean", "max", "min", "product"]


def broadcast(tree: PyTree, src: int, group: GroupLike = None) -> PyTree:
    """Members get the value of `src`."""
    members = Members(group, "broadcast")
    src = members.require("src", src)
    return _move(members, tree, lambda x: _broadcast(members, src, x))


def all_reduce(tree: PyTree, op: Reduction = "sum", group: GroupLike = None) -> PyTree:
    """Members get the reduction of all members' values, in the input's dtype. NaN propagates through every `op`."""
    members = Members(group, "all_reduce")
    _check_op(members, op)
    return _each(members, tree, lambda x: _keep_outside(members, _reduce(members, op, x), x), op)


def reduce(tree: PyTree, dst: int, op: Reduction = "sum", group: GroupLike = None) -> PyTree:
    """Like `all_reduce`, but only `dst` gets the result."""
    members = Members(group, "reduce")
    _check_op(members, op)
    dst = members.require("dst", dst)
    return _each(members, tree, lambda x: _pick(lambda: members.among([dst]), _reduce(members, op, x), x), op)


def all_gather(tree: PyTree, group: GroupLike = None) -> PyTree:
    """Members get all members' values, stacked on a new first axis."""
    members = Members(group, "all_gather")
    return _move(members, tree, lambda x: _gather(members, x))


def scatter(tree: PyTree, src: int, group: GroupLike = None) -> PyTree:
    """Member `i` gets `x[i]` of `src`."""
    members = Members(group, "scatter")
    src = members.require("src", src)
    return _move(members, tree, lambda x: _broadcast(members, src, x)[members.slot().argmax()], split=True)


def reduce_scatter(tree: PyTree, op: Reduction = "sum", group: GroupLike = None) -> PyTree:
    """Member `i` gets the reduction of all members' `x[i]`."""
    members = Members(group, "reduce_scatter")
    _check_op(members, op)

    def own_piece(x: jax.Array) -> jax.Array:
        return exactly(lambda x: x[members.slot().argmax()], _keep_outside(members, _reduce(members, op, x), x))

    return _each(members, tree, own_piece, op, split=True)


def all_to_all(tree: PyTree, group: GroupLike = None) -> PyTree:
    """Member `i` gets `x[i]` of every member, stacked."""
    members = Members(group, "all_to_all")

    def exchange(x: jax.Array) -> jax.Array:
        if members.everyone:
            return lax.all_to_all(x, members.axes, 0, 0)
        return members.inside(_gather(members, x)[:, members.slot().argmax()], x)

    return _move(members, tree, exchange, split=True)


def send_recv(tree: PyTree, src: int | Sequence[int], dst: int | Sequence[int], group: GroupLike = None) -> PyTree:
    """`dst` gets the value of `src`; with lists, pair by pair. Being one call, it cannot be left unmatched."""
    members = Members(group, "send_recv")
    senders = [members.require("src", rank) for rank in _as_list(src)]
    receivers = [members.require("dst", rank) for rank in _as_list(dst)]
    if not len(senders) == len(set(senders)) == len(set(receivers)) == len(receivers):
        raise ParallelError(f"send_recv needs as many distinct senders as receivers, not {senders} and {receivers}.")
    pairs = list(zip(senders, receivers, strict=True))
    return _move(members, tree, lambda x: jnp.where(members.among(receivers), lax.ppermute(x, members.axes, pairs), x))


def _as_list(ranks: Any) -> list[Any]:
    return list(ranks) if np.iterable(ranks) else [ranks]


def _check_op(members: Members, op: Any) -> None:
    if not isinstance(op, str) or op not in get_args(Reduction):
        raise ParallelError(f"{members.operation} has no op {op!r}. Choose from {', '.join(get_args(Reduction))}.")


def _each(members: Members, tree: PyTree, function: Callable, op: str | None = None, split: bool = False) -> PyTree:
    def checked(path: tuple, leaf: Any) -> jax.Array:
        name = f"{members.operation}{f' ({op})' if op else ''} of {jax.tree_util.keystr(path) or 'the input'}"
        try:
            x = jnp.asarray(leaf)
        except (TypeError, ValueError):
            raise ParallelError(
                f"{name}: a {getattr(leaf, 'dtype', type(leaf).__name__)} is not a JAX array."
            ) from None
        if op and (reason := _meaningless(op, x.dtype)):
            raise ParallelError(f"{name}, which is {x.dtype}: {reason}.")
        if split and x.shape[:1] != (len(members),):
            raise ParallelError(
                f"{name}, {x.dtype}{list(x.shape)}: the first axis needs one piece for each of {len(members)} members."
            )
        return function(x)

    return jax.tree.map_with_path(checked, tree)


def _move(members: Members, tree: PyTree, move: Callable, split: bool = False) -> PyTree:
    return _each(members, tree, lambda x: exactly(move, x), split=split)


def _meaningless(op: str, dtype: Any) -> str | None:
    if jnp.issubdtype(dtype, jax.dtypes.prng_key):
        return "PRNG keys can be moved but not combined"
    if dtype == jnp.bool_ and op in ("sum", "mean", "product"):
        return "use max for any, min for all, or convert it to a number"
    if jnp.issubdtype(dtype, jnp.integer) and op == "mean":
        return "the mean of integers is not an integer; use sum, or convert it to a float"
    if jnp.issubdtype(dtype, jnp.complexfloating) and op in ("max", "min"):
        return "complex numbers have no order"
    return None


def _pick(condition: Callable[[], jax.Array], value: jax.Array, otherwise: jax.Array) -> jax.Array:
    return exactly(lambda both: jnp.where(condition(), both[0], both[1]), jnp.stack([value, otherwise]))


def _keep_outside(members: Members, value: jax.Array, x: jax.Array) -> jax.Array:
    return value if members.everyone else _pick(lambda: members.among(members.ranks), value, x)


def _broadcast(members: Members, src: int, x: jax.Array) -> jax.Array:
    return members.inside(lax.psum(jnp.where(members.among([src]), x, 0), members.axes), x)


def _gather(members: Members, x: jax.Array) -> jax.Array:
    if members.everyone:
        return lax.all_gather(x, members.axes)
    return members.inside(lax.psum(jnp.where(members.slot().reshape(-1, *[1] * x.ndim), x, 0), members.axes), x)


def _reduce(members: Members, op: str, x: jax.Array) -> jax.Array:
    """The result on members. Half-precision values are reduced in float32 and rounded once."""
    floating = jnp.issubdtype(x.dtype, jnp.floating)
    wide = x.astype(jnp.float32 if floating else jnp.int32) if x.dtype.itemsize < 4 else x
    if op == "product":
        result = _gather(members, wide).prod(0)
    elif op == "mean" and members.everyone:
        result = lax.pmean(wide, members.axes)
    elif op in ("sum", "mean"):
        result = lax.psum(members.inside(wide, jnp.zeros_like(wide)), members.axes)
        result = result / len(members) if op == "mean" else result
    else:
        # Outsiders stand in with a member's value, which cannot change an extreme.
        own = members.inside(wide, lax.psum(jnp.where(members.among(members.ranks[:1]), wide, 0), members.axes))
        result = (lax.pmax if op == "max" else lax.pmin)(own, members.axes)
        if floating:  # pmax and pmin drop NaN.
            result = jnp.where(lax.psum(jnp.isnan(own).astype(jnp.int32), members.axes) > 0, jnp.nan, result)
    return result.astype(x.dtype)
