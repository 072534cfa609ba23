"""Named tensors as PyTorch lays them out, whatever the family."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from codec.errors import CodecError

Tensors = dict[str, np.ndarray]


class Slot(NamedTuple):
    """One parameter in both worlds."""

    path: tuple[str, ...]
    name: str
    axes: tuple[int, ...]
    """PyTorch's axes, as ours."""
    shape: tuple[int, ...]
    """PyTorch's."""

    def to_torch(self, value: Any) -> np.ndarray:
        return np.ascontiguousarray(np.transpose(value, self.axes), np.float32).reshape(self.shape)

    def from_torch(self, tensor: np.ndarray) -> np.ndarray:
        """PyTorch's further axes have a size of 1. They come last, except that a vector may have them on both sides."""
        shape = self.shape[: len(self.axes)] if len(self.axes) > 1 else (-1,)
        value = tensor.reshape(shape).transpose(np.argsort(self.axes).tolist())
        return np.ascontiguousarray(value, np.float32)


def fold_weight_norm(stored: Tensors) -> Tensors:
    """Do what PyTorch's `remove_weight_norm` does: join each direction and its gain into a plain weight."""
    folded = dict(stored)
    for name, direction in stored.items():
        weight = name.removesuffix("_v")
        gain = stored.get(f"{weight}_g") if name.endswith(".weight_v") else None
        if gain is None or gain.shape != (*direction.shape[:1], *(1,) * (direction.ndim - 1)):
            continue
        norm = np.sqrt(np.square(direction, dtype=np.float64).sum(tuple(range(1, direction.ndim)), keepdims=True))
        del folded[name], folded[f"{weight}_g"]
        with np.errstate(all="ignore"):  # NaN and infinity are reported when the tensors are checked.
            folded[weight] = (direction * (gain / norm)).astype(np.float32)
    return folded


def restore_weight_norm(stored: Tensors, expected: Mapping[str, tuple[int, ...]]) -> Tensors:
    """Undo PyTorch's `remove_weight_norm`: split a plain weight wherever `expected` names a direction and a gain."""
    restored = dict(stored)
    for name, weight in stored.items():
        direction, gain = f"{name}_v", f"{name}_g"
        if direction not in expected or direction in stored or gain in stored or weight.ndim == 0:
            continue
        squares = np.square(weight, dtype=np.float64)
        norm = np.sqrt(squares.sum(tuple(range(1, weight.ndim)), keepdims=True))
        del restored[name]
        # A direction of zero would be divided by its norm. With a gain of zero, any other gives the same weight.
        restored[direction] = np.where(norm == 0, np.float32(1), weight)
        with np.errstate(over="ignore"):  # Infinity is reported when the tensors are checked.
            restored[gain] = norm.astype(np.float32)
    return restored


def mismatch(expected: Mapping[str, tuple[int, ...]], tensors: Mapping[str, Any]) -> str | None:
    """The first way in which the tensors are not the expected ones."""

    def some(names: list[str]) -> str:
        return names[0] + (f" and {len(names) - 1} more" if names[1:] else "")

    if missing := [name for name in expected if name not in tensors]:
        return f"it lacks the tensor {some(missing)}"
    if extra := [name for name in tensors if name not in expected]:
        return f"it has the unexpected tensor {some(extra)}"
    wrong = (name for name, shape in expected.items() if tuple(tensors[name].shape) != shape)
    return next((f"{name} is {list(tensors[name].shape)}, not {list(expected[name])}" for name in wrong), None)


def check(expected: Mapping[str, tuple[int, ...]], tensors: Tensors, origin: object) -> None:
    if reason := mismatch(expected, tensors):
        raise CodecError(f"{origin} does not fit its architecture: {reason}.")
    if broken := next((name for name, tensor in tensors.items() if not np.isfinite(tensor).all()), None):
        raise CodecError(f"{origin} holds NaN or infinity in {broken}. Use an earlier checkpoint.")
