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

from parallel.collectives.bits import move_exactly
from parallel.collectives.groups import GroupLike, Members
from parallel.errors import ParallelError
from parallel.pytrees import PyTree

Reduction = Literal["sum", "mean", "max", "min", "product"]


def broadcast(tree: PyTree, src: int, group: GroupLike = None) -> PyTree:
    """Return, on every member of the group, the `tree` of the device with rank `src`."""
    members = Members(group, "broadcast")
    src = members.require("src", src)
    return _move_leaves(members, tree, lambda x: _broadcast(members, src, x))


def all_reduce(tree: PyTree, op: Reduction = "sum", group: GroupLike = None) -> PyTree:
    """Return, on every member of the group, the elementwise reduction of all members' trees.

    Shapes and dtypes do not change. NaN propagates through every `op`.
    """
    members = Members(group, "all_reduce")
    _check_op(members, op)
    return _map_leaves(members, tree, lambda x: _on_members_only(members, _reduce(members, op, x), x), op)


def reduce(tree: PyTree, dst: int, op: Reduction = "sum", group: GroupLike = None) -> PyTree:
    """Return, on the device with rank `dst`, the elementwise reduction of all members' trees."""
    members = Members(group, "reduce")
    _check_op(members, op)
    dst = members.require("dst", dst)

    def reduce_leaf(x: jax.Array) -> jax.Array:
        return _select_exactly(lambda: members.is_one_of([dst]), _reduce(members, op, x), x)

    return _map_leaves(members, tree, reduce_leaf, op)


def all_gather(tree: PyTree, group: GroupLike = None) -> PyTree:
    """Return, on every member of the group, all members' arrays stacked: [...] becomes [members, ...]."""
    members = Members(group, "all_gather")
    return _move_leaves(members, tree, lambda x: _gather(members, x))


def scatter(tree: PyTree, src: int, group: GroupLike = None) -> PyTree:
    """Return, on member `i`, row `i` of each array on the device with rank `src`: [members, ...] becomes [...]."""
    members = Members(group, "scatter")
    src = members.require("src", src)
    return _move_leaves(members, tree, lambda x: _broadcast(members, src, x)[members.position()], split=True)


def reduce_scatter(tree: PyTree, op: Reduction = "sum", group: GroupLike = None) -> PyTree:
    """Return, on member `i`, the reduction of row `i` of all members' arrays: [members, ...] becomes [...]."""
    members = Members(group, "reduce_scatter")
    _check_op(members, op)

    def own_piece(x: jax.Array) -> jax.Array:
        reduced = _on_members_only(members, _reduce(members, op, x), x)
        return move_exactly(lambda rows: rows[members.position()], reduced)

    return _map_leaves(members, tree, own_piece, op, split=True)


def all_to_all(tree: PyTree, group: GroupLike = None) -> PyTree:
    """Return, on member `i`, row `i` of every member's array, stacked. The shape [members, ...] does not change."""
    members = Members(group, "all_to_all")

    def exchange(x: jax.Array) -> jax.Array:
        if members.includes_all:
            return lax.all_to_all(x, members.axes, 0, 0)
        return members.select(_gather(members, x)[:, members.position()], x)

    return _move_leaves(members, tree, exchange, split=True)


def send_recv(tree: PyTree, src: int | Sequence[int], dst: int | Sequence[int], group: GroupLike = None) -> PyTree:
    """Return, on the device with rank `dst`, the `tree` of the device with rank `src`.

    With lists of ranks, `src[i]` sends to `dst[i]`. Sending and receiving are one call, so neither can go unmatched.
    """
    members = Members(group, "send_recv")
    senders = [members.require("src", rank) for rank in _as_list(src)]
    receivers = [members.require("dst", rank) for rank in _as_list(dst)]
    if not len(senders) == len(set(senders)) == len(set(receivers)) == len(receivers):
        raise ParallelError(f"send_recv needs as many distinct senders as receivers, not {senders} and {receivers}.")
    pairs = list(zip(senders, receivers, strict=True))

    def permute(x: jax.Array) -> jax.Array:
        return jnp.where(members.is_one_of(receivers), lax.ppermute(x, members.axes, pairs), x)

    return _move_leaves(members, tree, permute)


def _as_list(ranks: Any) -> list[Any]:
    return list(ranks) if np.iterable(ranks) else [ranks]


def _check_op(members: Members, op: Any) -> None:
    if not isinstance(op, str) or op not in get_args(Reduction):
        raise ParallelError(f"{members.operation} has no op {op!r}. Choose from {', '.join(get_args(Reduction))}.")


def _map_leaves(
    members: Members, tree: PyTree, function: Callable, op: str | None = None, split: bool = False
) -> PyTree:
    """Apply `function` to each leaf, after checking that it suits `op` and, if `split`, has a row for each member."""
    call = f"{members.operation} ({op})" if op else members.operation

    def checked(path: tuple, leaf: Any) -> jax.Array:
        name = f"{call} of {jax.tree_util.keystr(path) or 'the input'}"
        try:
            x = jnp.asarray(leaf)
        except (TypeError, ValueError):
            raise ParallelError(
                f"{name}: a {getattr(leaf, 'dtype', type(leaf).__name__)} is not a JAX array."
            ) from None
        if op and (reason := _why_undefined(op, x.dtype)):
            raise ParallelError(f"{name}, which is {x.dtype}: {reason}.")
        if split and x.shape[:1] != (len(members),):
            raise ParallelError(
                f"{name}, {x.dtype}{list(x.shape)}: the first axis needs one piece for each of {len(members)} members."
            )
        return function(x)

    return jax.tree.map_with_path(checked, tree)


def _move_leaves(members: Members, tree: PyTree, move: Callable, split: bool = False) -> PyTree:
    return _map_leaves(members, tree, lambda x: move_exactly(move, x), split=split)


def _why_undefined(op: str, dtype: Any) -> str | None:
    """Return why the reduction is not defined for this dtype, or None if it is."""
    if jnp.issubdtype(dtype, jax.dtypes.prng_key):
        return "PRNG keys can be moved but not combined"
    if dtype == jnp.bool_ and op in ("sum", "mean", "product"):
        return "use max for any, min for all, or convert it to a number"
    if jnp.issubdtype(dtype, jnp.integer) and op == "mean":
        return "the mean of integers is not an integer; use sum, or convert it to a float"
    if jnp.issubdtype(dtype, jnp.complexfloating) and op in ("max", "min"):
        return "complex numbers have no order"
    return None


def _select_exactly(condition: Callable[[], jax.Array], value: jax.Array, otherwise: jax.Array) -> jax.Array:
    return move_exactly(lambda both: jnp.where(condition(), both[0], both[1]), jnp.stack([value, otherwise]))


def _on_members_only(members: Members, value: jax.Array, x: jax.Array) -> jax.Array:
    return value if members.includes_all else _select_exactly(lambda: members.is_one_of(members.ranks), value, x)


def _broadcast(members: Members, src: int, x: jax.Array) -> jax.Array:
    from_src = lax.psum(jnp.where(members.is_one_of([src]), x, 0), members.axes)
    return members.select(from_src, x)


def _gather(members: Members, x: jax.Array) -> jax.Array:
    if members.includes_all:
        return lax.all_gather(x, members.axes)
    # Each member fills its own row and leaves the others zero, so the sum has every row.
    own_row = members.one_hot().reshape(-1, *[1] * x.ndim)
    return members.select(lax.psum(jnp.where(own_row, x, 0), members.axes), x)


def _reduce(members: Members, op: str, x: jax.Array) -> jax.Array:
    """Return the reduction, which is valid on members only. Half precision is reduced in float32 and rounded once."""
    floating = jnp.issubdtype(x.dtype, jnp.floating)
    upcast = x.astype(jnp.float32 if floating else jnp.int32) if x.dtype.itemsize < 4 else x
    if op == "product":
        result = _gather(members, upcast).prod(0)
    elif op == "mean" and members.includes_all:
        result = lax.pmean(upcast, members.axes)
    elif op in ("sum", "mean"):
        result = lax.psum(members.select(upcast, jnp.zeros_like(upcast)), members.axes)
        result = result / len(members) if op == "mean" else result
    else:
        # Outsiders stand in with a member's value, which cannot change an extreme.
        first_member = lax.psum(jnp.where(members.is_one_of(members.ranks[:1]), upcast, 0), members.axes)
        own = members.select(upcast, first_member)
        result = (lax.pmax if op == "max" else lax.pmin)(own, members.axes)
        if floating:  # pmax and pmin drop NaN.
            result = jnp.where(lax.psum(jnp.isnan(own).astype(jnp.int32), members.axes) > 0, jnp.nan, result)
    return result.astype(x.dtype)
