"""Named tensors as PyTorch lays them out, whatever the family."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from codec.errors import CodecError
from codec.nn.interface import Variables

Tensors = dict[str, np.ndarray]
Shapes = dict[str, tuple[int, ...]]
Axes = tuple[int | None, ...]
"""For each of PyTorch's axes, which of ours it is. None is an axis of length 1 that only PyTorch has."""
VECTOR, MATRIX, POINTWISE = (0,), (1, 0), (1, 0, None)
CONVOLUTION, TRANSPOSED_CONVOLUTION = (2, 1, 0), (0, 2, 1)


class Slot(NamedTuple):
    """One parameter in both worlds: our path to it, and PyTorch's name."""

    path: tuple[str, ...]
    name: str
    axes: Axes = VECTOR
    stage: int | None = None
    """Its index along a first axis, where we stack what PyTorch keeps apart for each stage of a quantizer."""

    def shape_in_torch(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        own = shape if self.stage is None else shape[1:]
        return tuple(1 if axis is None else own[axis] for axis in self.axes)

    def to_torch(self, value: Any) -> np.ndarray:
        own = np.asarray(value) if self.stage is None else np.asarray(value)[self.stage]
        ordered = own.transpose([axis for axis in self.axes if axis is not None])
        return np.ascontiguousarray(ordered, np.float32).reshape(self.shape_in_torch(value.shape))

    def from_torch(self, tensor: np.ndarray) -> np.ndarray:
        squeezed = tensor.squeeze(tuple(index for index, axis in enumerate(self.axes) if axis is None))
        order = np.argsort([axis for axis in self.axes if axis is not None])
        return np.ascontiguousarray(squeezed.transpose(order.tolist()), np.float32)


def shapes_of(slots: Iterable[Slot], params: Variables) -> Shapes:
    """PyTorch's shapes, given our parameters or their shapes."""
    flat = flatten_dict(params)
    return {slot.name: slot.shape_in_torch(flat[slot.path].shape) for slot in slots}


def tensors_of(slots: Iterable[Slot], params: Variables) -> Tensors:
    flat = flatten_dict(params)
    return {slot.name: slot.to_torch(flat[slot.path]) for slot in slots}


def params_of(slots: Iterable[Slot], tensors: Tensors) -> Variables:
    """Our parameters, from tensors that have been checked. The slots of a stack come in the order of their stages."""
    params, stacks = {}, defaultdict(list)
    for slot in slots:
        if slot.stage is None:
            params[slot.path] = slot.from_torch(tensors[slot.name])
        else:
            stacks[slot.path].append(slot.from_torch(tensors[slot.name]))
    return unflatten_dict(params | {path: np.stack(stages) for path, stages in stacks.items()})


def renamed(name: str, rules: Mapping[str, str]) -> str:
    """The name after each rule in turn, which is a regular expression and its replacement."""
    for pattern, replacement in rules.items():
        name = re.sub(pattern, replacement, name)
    return name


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


def restore_weight_norm(stored: Tensors, expected: Shapes) -> Tensors:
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


def mismatch(expected: Shapes, tensors: Mapping[str, Any]) -> str | None:
    """The first way in which the tensors are not the expected ones."""

    def some(names: list[str]) -> str:
        return names[0] + (f" and {len(names) - 1} more" if names[1:] else "")

    if missing := [name for name in expected if name not in tensors]:
        return f"it lacks the tensor {some(missing)}"
    if extra := [name for name in tensors if name not in expected]:
        return f"it has the unexpected tensor {some(extra)}"
    wrong = (name for name, shape in expected.items() if tuple(tensors[name].shape) != shape)
    return next((f"{name} is {list(tensors[name].shape)}, not {list(expected[name])}" for name in wrong), None)


def fitted(expected: Shapes, stored: Tensors, origin: object) -> Tensors:
    """The tensors with weight norm wherever it is expected. Refuses any that are then not the expected ones."""
    restored = restore_weight_norm(stored, expected)
    check(expected, restored, origin)
    return restored


def check(expected: Shapes, tensors: Tensors, origin: object) -> None:
    if reason := mismatch(expected, tensors):
        raise CodecError(f"{origin} does not fit its architecture: {reason}.")
    if broken := next((name for name, tensor in tensors.items() if not np.isfinite(tensor).all()), None):
        raise CodecError(f"{origin} holds NaN or infinity in {broken}. Use an earlier checkpoint.")
