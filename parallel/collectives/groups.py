"""Groups of devices, for the collectives.

A device's global rank is its row-major position in the mesh of the enclosing `shard_map`, and not its `device.id`.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from parallel.checks import as_integer
from parallel.errors import ParallelError


@dataclass(frozen=True)
class Group:
    """The devices that take part in a collective. Make one with `new_group` or `axis_group`."""

    ranks: tuple[int, ...] | None = None
    axis: str | None = None


GroupLike = Group | Iterable[int] | None
"""What a collective takes as its group: a `Group`, the global ranks of a new one, or None for all devices."""


def new_group(ranks: Iterable[int]) -> Group:
    """Return the group of the devices with these global ranks.

    Members are ordered by rank, whatever the order here. A collective's `src` and `dst` stay global ranks.
    """
    return Group(ranks=_sorted_ranks(ranks))


def _sorted_ranks(ranks: Iterable[int]) -> tuple[int, ...]:
    if isinstance(ranks, str) or not np.iterable(ranks):
        raise ParallelError(f"A group is a list of ranks, not {ranks!r}. For a mesh axis, use axis_group(name).")
    members = []
    for rank in ranks:
        number = as_integer(rank)
        if number is None:
            raise ParallelError(f"A group's ranks must be integers that are known when tracing, not {rank!r}.")
        members.append(number)
    members.sort()
    if not members or members[0] < 0 or len(set(members)) < len(members):
        raise ParallelError(f"A group needs one or more distinct ranks from 0 up, not {members}.")
    return tuple(members)


def axis_group(axis: str) -> Group:
    """Return a group in which each line of devices along a mesh axis runs the collective among itself.

    A collective's `src` and `dst` are then positions along that axis.
    """
    if not isinstance(axis, str):
        raise ParallelError(f"axis_group takes the name of one mesh axis, not {axis!r}.")
    return Group(axis=axis)


class Members:
    """A group resolved against the mesh of the enclosing `shard_map`, for one collective.

    JAX's `axis_index_groups` cannot have unequal groups, and has no `psum` under `check_vma`, so a subset is a mask
    over a collective that every device runs.
    """

    def __init__(self, group: GroupLike, operation: str) -> None:
        if not isinstance(group, Group):
            group = Group() if group is None else new_group(group)
        mesh = jax.sharding.get_abstract_mesh()
        if not mesh.manual_axes:
            raise ParallelError(f"{operation} works only inside shard_map.")
        if group.axis is not None and group.axis not in mesh.manual_axes:
            raise ParallelError(
                f"{operation}: the mesh has no axis {group.axis!r}, only {', '.join(mesh.manual_axes)}."
            )
        self.operation = operation
        all_axes = tuple(name for name in mesh.axis_names if name in mesh.manual_axes)
        self.axes = (group.axis,) if group.axis else all_axes
        size = math.prod(mesh.shape[name] for name in self.axes)
        self.ranks = tuple(range(size)) if group.ranks is None else _sorted_ranks(group.ranks)
        if self.ranks[-1] >= size:
            raise ParallelError(f"{operation}: the group has rank {self.ranks[-1]}, but the mesh has {size} devices.")
        self.includes_all = len(self.ranks) == size

    def __len__(self) -> int:
        return len(self.ranks)

    def require(self, role: str, rank: Any) -> int:
        """Return the argument called `role` as an `int`, if it is the rank of a member."""
        number = as_integer(rank)
        if number is None:
            raise ParallelError(
                f"{self.operation}: {role} must be an integer that is known when tracing, not {rank!r}."
            )
        if number not in self.ranks:
            raise ParallelError(f"{self.operation}: {role}={rank} is not one of the group's ranks, {list(self.ranks)}.")
        return number

    def is_one_of(self, ranks: Iterable[int]) -> jax.Array:
        """Return whether this device has one of these ranks."""
        return (jnp.array(list(ranks)) == jax.lax.axis_index(self.axes)).any()

    def one_hot(self) -> jax.Array:
        """Return a boolean for each member, true at this device's place in the group. Outsiders get all false."""
        return jnp.array(self.ranks) == jax.lax.axis_index(self.axes)

    def position(self) -> jax.Array:
        """Return this device's place in the group. Outsiders get 0."""
        return self.one_hot().argmax()

    def select(self, value: jax.Array, otherwise: jax.Array) -> jax.Array:
        """Return `value` on members, and `otherwise` on the other devices."""
        return value if self.includes_all else jnp.where(self.is_one_of(self.ranks), value, otherwise)
