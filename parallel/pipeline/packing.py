"""Packing pytrees of different structures into flat buffers of one shape.

Each stage has its own weights, inputs and cotangents, but the branches of a `lax.switch` and the two ends of a
`ppermute` must all have the same shapes.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from parallel.errors import ParallelError
from parallel.pytrees import PyTree

Buffers = dict[str, jax.Array]
"""One flat array for each dtype, keyed by its name, so that packing never converts a value."""


def _is_key(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _stored_shape(leaf: Any) -> Any:
    """Return a leaf's shape and dtype in a buffer, or None for an integer's cotangent, which takes no room."""
    if _is_key(leaf):
        return jax.eval_shape(jax.random.key_data, leaf)
    return None if leaf.dtype == jax.dtypes.float0 else leaf


def _sizes(tree: PyTree) -> Counter[str]:
    """Count the elements of each dtype that a pytree needs."""
    sizes: Counter[str] = Counter()
    for leaf in jax.tree.leaves(jax.tree.map(_stored_shape, tree)):
        sizes[leaf.dtype.name] += leaf.size
    return sizes


def bytes_of(tree: PyTree) -> int:
    """Return the size in bytes of a pytree of arrays, or of their shapes and dtypes."""
    return sum(size * jnp.dtype(name).itemsize for name, size in _sizes(tree).items())


class Packing:
    """Buffers large enough for any one of several pytrees, one for each stage or chunk, which `shapes` describes."""

    def __init__(self, shapes: Sequence[PyTree]) -> None:
        self._shapes = shapes
        self._sizes: Counter[str] = Counter()
        for tree in shapes:
            self._sizes |= _sizes(tree)  # The union of counters keeps the larger count.

    def zeros(self, *leading: int) -> Buffers:
        """Return buffers of zeros, with these extra `leading` axes."""
        return {name: jnp.zeros((*leading, size), name) for name, size in self._sizes.items()}

    def pack(self, stage: int, tree: PyTree) -> Buffers:
        """Return a stage's pytree as buffers, padded with zeros at the end."""
        buffers = {}
        for name, flat in self._flatten(stage, self._shapes[stage], tree).items():
            buffers[name] = jnp.pad(flat, (0, self._sizes[name] - len(flat)))
        return buffers

    def add(self, stage: int, buffers: Buffers, entries: Mapping[Any, PyTree]) -> Buffers:
        """Add to some entries of a stage's dictionary, in the dtypes of `buffers`, without touching the rest."""
        shapes, sums = self._shapes[stage], dict(buffers)
        offsets: Counter[str] = Counter()
        # A dictionary is packed in the order of its keys. Neighbours are added in one piece.
        for is_given, keys in groupby(sorted(shapes), lambda key: key in entries):
            neighbours = {key: shapes[key] for key in keys}
            if is_given:
                given = {key: entries[key] for key in neighbours}
                for name, flat in self._flatten(stage, neighbours, given).items():
                    start = offsets[name]
                    total = sums[name][start : start + len(flat)] + flat.astype(sums[name].dtype)
                    sums[name] = jax.lax.dynamic_update_slice(sums[name], total, (start,))
            offsets += _sizes(neighbours)
        return sums

    def unpack(self, stage: int, buffers: Buffers) -> PyTree:
        """Return the pytree that a stage's buffers hold. This is the inverse of `pack`."""
        offsets: Counter[str] = Counter()

        def take(leaf: Any) -> Any:
            stored = _stored_shape(leaf)
            if stored is None:
                return np.zeros(leaf.shape, leaf.dtype)
            name = stored.dtype.name
            start = offsets[name]
            offsets[name] += stored.size
            flat = buffers[name][start : start + stored.size] if stored.size else jnp.zeros(0, name)
            values = flat.reshape(stored.shape)
            return jax.random.wrap_key_data(values, dtype=leaf.dtype) if _is_key(leaf) else values

        return jax.tree.map(take, self._shapes[stage])

    def _flatten(self, stage: int, planned: PyTree, tree: PyTree) -> Buffers:
        """Join the leaves of each dtype into one flat array, without padding."""
        shapes, leaves = jax.tree.leaves(planned), jax.tree.leaves(tree)
        if [shape.size for shape in shapes] != [np.size(leaf) for leaf in leaves]:
            raise ParallelError(
                f"Stage {stage} was planned for arrays of shapes {[shape.shape for shape in shapes]}, not "
                f"{[np.shape(leaf) for leaf in leaves]}. Give Pipeline(...) a `shared` like that of the call, and "
                "check that each backward rule's gradients have the shapes of its parameters."
            )
        parts = {name: [jnp.zeros(0, name)] for name in self._sizes}
        for shape, leaf in zip(shapes, leaves, strict=True):
            if (stored := _stored_shape(shape)) is None or stored.size == 0:
                continue
            if getattr(leaf, "dtype", None) == jax.dtypes.float0:  # the gradient of an integer parameter
                leaf = jnp.zeros(stored.shape, stored.dtype)
            elif _is_key(shape):
                leaf = jax.random.key_data(leaf)
            parts[stored.dtype.name].append(jnp.asarray(leaf, stored.dtype).ravel())
        return {name: jnp.concatenate(flats) for name, flats in parts.items()}
