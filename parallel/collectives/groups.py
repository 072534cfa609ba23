"""Groups of devices, for the collectives.

A device's global rank is its row-major position in the mesh of the enclosing `shard_map`, and not its `device.id`.
"""

import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from parallel.errors import ParallelError


@dataclass(frozen=True)
class Group:
    """Made by `new_group` or `axis_group`."""

    ranks: tuple[int, ...] | None = None
    axis: str | None = None


def new_group(ranks: Iterable[int]) -> Group:
    """Any devices, by global rank. Their order in the group is sorted. `src` and `dst` stay global ranks."""
    members = sorted(map(operator.index, ranks))
    if not members or members[0] < 0 or len(set(members)) < len(members):
        raise ParallelError(f"A group needs distinct ranks from 0 up, not {members}.")
    return Group(ranks=tuple(members))


def axis_group(axis: str) -> Group:
    """Each line of devices along a mesh axis, all at once. `src` and `dst` are positions along that axis."""
    return Group(axis=axis)


class Members:
    """A group as one traced collective sees it.

    JAX's `axis_index_groups` cannot have unequal groups, and has no `psum` under `check_vma`, so a subset is a mask
    over a collective that every device runs.
    """

    def __init__(self, group: Group | None, operation: str) -> None:
        group, mesh = group or Group(), jax.sharding.get_abstract_mesh()
        if not mesh.manual_axes:
            raise ParallelError(f"{operation} works only inside shard_map.")
        if group.axis is not None and group.axis not in mesh.manual_axes:
            raise ParallelError(
                f"{operation}: the mesh has no axis {group.axis!r}, only {', '.join(mesh.manual_axes)}."
            )
        self.operation = operation
        self.axes = (group.axis,) if group.axis else tuple(name for name in mesh.axis_names if name in mesh.manual_axes)
        size = math.prod(mesh.shape[name] for name in self.axes)
        self.ranks = group.ranks or tuple(range(size))
        if self.ranks[-1] >= size:
            raise ParallelError(f"{operation}: the group has rank {self.ranks[-1]}, but the mesh has {size} devices.")
        self.everyone = len(self.ranks) == size

    def __len__(self) -> int:
        return len(self.ranks)

    def require(self, role: str, rank: int) -> None:
        if isinstance(rank, jax.Array) or rank not in self.ranks:
            raise ParallelError(f"{self.operation}: {role}={rank} is not one of the group's ranks, {list(self.ranks)}.")

    def among(self, ranks: Iterable[int]) -> jax.Array:
        """Whether this device is one of `ranks`."""
        return (jnp.array(list(ranks)) == jax.lax.axis_index(self.axes)).any()

    def slot(self) -> jax.Array:
        """[members]: true at this device's place in the group, if it has one."""
        return jnp.array(self.ranks) == jax.lax.axis_index(self.axes)

    def inside(self, value: jax.Array, otherwise: jax.Array) -> jax.Array:
        return value if self.everyone else jnp.where(self.among(self.ranks), value, otherwise)
