"""Checks of the arguments that users give, each with one clear message."""

import operator
from typing import Any

import jax
import numpy as np

from parallel.errors import ParallelError


def as_integer(value: Any) -> int | None:
    """Return a Python, NumPy or concrete JAX integer as an `int`, and None for anything else, booleans included."""
    if isinstance(value, bool):
        return None
    try:
        return operator.index(value)
    except TypeError:
        return None


def positive_integer(name: str, value: Any) -> int:
    """Return the argument called `name` as an `int`, or refuse it."""
    number = as_integer(value)
    if number is None or number < 1:
        raise ParallelError(f"{name} must be a whole number from 1 up, not {value!r}.")
    return number


def shape_difference(given: Any, expected: Any) -> str | None:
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


def _shapes_by_path(tree: Any) -> dict[str, tuple[int, ...]]:
    return {jax.tree_util.keystr(path) or "the array": np.shape(leaf) for path, leaf in jax.tree.leaves_with_path(tree)}
