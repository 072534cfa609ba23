"""The type of a pytree, and comparing the shapes of two."""

from typing import Any

import jax
import numpy as np

PyTree = Any


def shape_difference(given: PyTree, expected: PyTree) -> str | None:
    """Describe the first way in which two pytrees differ in their paths or shapes. Return None if there is none."""
    given_shapes, expected_shapes = _shapes_by_path(given), _shapes_by_path(expected)
    for path, shape in expected_shapes.items():
        if path not in given_shapes:
            return f"{path} is missing"
        if given_shapes[path] != shape:
            return f"{path} has the shape {given_shapes[path]}, not {shape}"
    for path in given_shapes:
        if path not in expected_shapes:
            return f"{path} is unexpected"
    return None


def _shapes_by_path(tree: PyTree) -> dict[str, tuple[int, ...]]:
    return {jax.tree_util.keystr(path) or "the array": np.shape(leaf) for path, leaf in jax.tree.leaves_with_path(tree)}
