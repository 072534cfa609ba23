"""Unlike pytrees in buffers of one shape, which is what a switch's branches and `ppermute` need."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from parallel.errors import ParallelError
from parallel.pipeline.blocks import PyTree

Buffers = dict[str, jax.Array]
"""One flat array a dtype, so that no value is ever converted."""


def _is_key(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _stored(leaf: Any) -> Any:
    """The shape and dtype that a leaf has in a buffer. An integer's cotangent (float0) takes no room."""
    if _is_key(leaf):
        return jax.eval_shape(jax.random.key_data, leaf)
    return None if leaf.dtype == jax.dtypes.float0 else leaf


def _sizes(tree: PyTree) -> Counter[str]:
    sizes: Counter[str] = Counter()
    for leaf in jax.tree.leaves(jax.tree.map(_stored, tree)):
        sizes[leaf.dtype.name] += leaf.size
    return sizes


def bytes_of(tree: PyTree) -> int:
    return sum(size * jnp.dtype(name).itemsize for name, size in _sizes(tree).items())


class Packing:
    """Buffers that can hold any one of `shapes`, a pytree of shapes and dtypes for each stage."""

    def __init__(self, shapes: Sequence[PyTree]) -> None:
        self._shapes = shapes
        self._sizes: Counter[str] = Counter()
        for tree in shapes:
            self._sizes |= _sizes(tree)

    def zeros(self, *leading: int) -> Buffers:
        return {name: jnp.zeros((*leading, size), name) for name, size in self._sizes.items()}

    def pack(self, stage: int, tree: PyTree) -> Buffers:
        return {
            name: jnp.pad(flat, (0, self._sizes[name] - len(flat))) for name, flat in self._flatten(stage, tree).items()
        }

    def add(self, stage: int, buffers: Buffers, tree: PyTree) -> Buffers:
        """Return `buffers + pack(stage, tree)` in the dtypes of `buffers`, without touching the padding."""
        sums = {}
        for name, flat in self._flatten(stage, tree).items():
            total = buffers[name][: len(flat)] + flat.astype(buffers[name].dtype)
            sums[name] = jax.lax.dynamic_update_slice(buffers[name], total, (0,))
        return sums

    def unpack(self, stage: int, buffers: Buffers) -> PyTree:
        offsets: Counter[str] = Counter()

        def take(leaf: Any) -> Any:
            if (stored := _stored(leaf)) is None:
                return np.zeros(leaf.shape, leaf.dtype)
            name = stored.dtype.name
            offsets[name] += stored.size
            flat = buffers[name][offsets[name] - stored.size : offsets[name]] if stored.size else jnp.zeros(0, name)
            values = flat.reshape(stored.shape)
            return jax.random.wrap_key_data(values, dtype=leaf.dtype) if _is_key(leaf) else values

        return jax.tree.map(take, self._shapes[stage])

    def _flatten(self, stage: int, tree: PyTree) -> Buffers:
        shapes, leaves = jax.tree.leaves(self._shapes[stage]), jax.tree.leaves(tree)
        if [shape.size for shape in shapes] != [np.size(leaf) for leaf in leaves]:
            raise ParallelError(
                f"Stage {stage} was planned for arrays of shapes {[shape.shape for shape in shapes]}, not "
                f"{[np.shape(leaf) for leaf in leaves]}. Give Pipeline(...) a `shared` like that of the call, and "
                "check that each backward rule's gradients have the shapes of its parameters."
            )
        parts = {name: [jnp.zeros(0, name)] for name in self._sizes}
        for shape, leaf in zip(shapes, leaves, strict=True):
            if (stored := _stored(shape)) is None or stored.size == 0:
                continue
            if getattr(leaf, "dtype", None) == jax.dtypes.float0:  # the gradient of an integer parameter
                leaf = jnp.zeros(stored.shape, stored.dtype)
            elif _is_key(shape):
                leaf = jax.random.key_data(leaf)
            parts[stored.dtype.name].append(jnp.asarray(leaf, stored.dtype).ravel())
        return {name: jnp.concatenate(flats) for name, flats in parts.items()}
