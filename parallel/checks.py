"""Checks of the integers that users give as arguments."""

import operator
from typing import Any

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
