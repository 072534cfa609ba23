"""Building an ONNX graph from Python expressions."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np

from codec import optional
from codec.errors import CodecError

OPSET, _IR_VERSION = 17, 8
END = np.iinfo(np.int64).max
"""The end of a slice that runs to the end of its axis."""
_MAX_WEIGHT_BYTES = 2_000_000_000
"""A file is one protocol buffer, which holds at most 2 GiB."""
_SHARED_CONSTANT_SIZE = 256

Shape = Sequence[int | str]
"""A string names a size that is free."""


def _operator(name: str) -> Callable[["Value", Any], "Value"]:
    return lambda value, other: value.op(name, other)


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor in a graph. Beside it, a Python int is an int64, and any float is a float32."""

    graph: "Graph"
    name: str

    def op(self, operator: str, *others: Any, **attributes: Any) -> "Value":
        """An operator whose first input is this value."""
        return self.graph.op(operator, self, *others, **attributes)

    __add__ = _operator("Add")
    __sub__ = _operator("Sub")
    __mul__ = _operator("Mul")
    __truediv__ = _operator("Div")  # Integers are rounded towards zero.
    __mod__ = _operator("Mod")  # The result has the divisor's sign, as in Python.
    __matmul__ = _operator("MatMul")
    __lt__ = _operator("Less")
    __ge__ = _operator("GreaterOrEqual")
    __and__ = _operator("And")

    def __neg__(self) -> "Value":
        return self.op("Neg")

    def divided_up(self, divisor: Any) -> "Value":
        """The ceiling of a quotient of positive integers."""
        return (self + divisor - 1) / divisor

    def cast(self, dtype: Any) -> "Value":
        return self.op("Cast", to=_element_type(dtype))

    def size(self, axis: int) -> "Value":
        return self.op("Shape").take(axis)

    def take(self, indices: Any, axis: int = 0) -> "Value":
        return self.op("Gather", indices, axis=axis)

    def slice(self, axis: int, start: Any, stop: Any = END) -> "Value":
        return self.op("Slice", self.graph.vector(start), self.graph.vector(stop), [axis])

    def reshape(self, *shape: Any) -> "Value":
        """A size of 0 keeps that axis as it is."""
        return self.op("Reshape", self.graph.vector(*shape))

    def transpose(self, *order: int) -> "Value":
        return self.op("Transpose", perm=order)

    def swapped(self) -> "Value":
        """From channels-first to channels-last, or back. A runtime removes two of these in a row."""
        return self.transpose(0, 2, 1)

    def with_axis(self, axis: int) -> "Value":
        return self.op("Unsqueeze", [axis])

    def mean(self, axis: int) -> "Value":
        """The axis stays, with a size of 1."""
        return self.op("ReduceMean", axes=[axis])

    def padded(self, axis: int, before: Any, after: Any, rank: int = 3) -> "Value":
        """With zeros at the two ends of one axis."""
        amounts: list[Any] = [0] * (2 * rank)
        amounts[axis], amounts[rank + axis] = before, after
        return self.op("Pad", self.graph.vector(*amounts))

    def split(self, axis: int, *sizes: int) -> list["Value"]:
        return self.graph.node("Split", [self, sizes], len(sizes), axis=axis)


class Graph:
    """An operator that is asked for twice with the same inputs is added once."""

    def __init__(self, name: str) -> None:
        self.name, self._onnx = name, optional.onnx()
        self._numbers = count()
        self._inputs: list[Any] = []
        self._outputs: list[Any] = []
        self._nodes: list[Any] = []
        self._results: dict[Any, Value] = {}
        self._constants: dict[str, np.ndarray] = {}
        self._small_constants: dict[Any, Value] = {}

    def input(self, name: str, dtype: Any, shape: Shape) -> Value:
        self._inputs.append(self._declaration(name, dtype, shape))
        return Value(self, name)

    def output(self, name: str, value: Value, dtype: Any, shape: Shape) -> None:
        self._nodes.append(self._onnx.helper.make_node("Identity", [value.name], [name]))
        self._outputs.append(self._declaration(name, dtype, shape))

    def constant(self, given: Any) -> Value:
        if isinstance(given, Value):
            return given
        array = np.asarray(given)
        array = array.astype(np.float32 if array.dtype.kind == "f" else np.int64, copy=False)
        if array.size > _SHARED_CONSTANT_SIZE:
            return self._stored(array)
        key = array.dtype, array.shape, array.tobytes()
        if key not in self._small_constants:
            self._small_constants[key] = self._stored(array)
        return self._small_constants[key]

    def op(self, operator: str, *inputs: Any, **attributes: Any) -> Value:
        values = [self.constant(item) for item in inputs]
        key = operator, *(value.name for value in values), repr(attributes)
        if key not in self._results:
            (self._results[key],) = self.node(operator, values, 1, **attributes)
        return self._results[key]

    def node(self, operator: str, inputs: Sequence[Any], outputs: int, **attributes: Any) -> list[Value]:
        """An operator with any number of outputs. An input of None is left out."""
        names = ["" if item is None else self.constant(item).name for item in inputs]
        results = [self._new_value(operator) for _ in range(outputs)]
        self._nodes.append(self._onnx.helper.make_node(operator, names, [x.name for x in results], **attributes))
        return results

    def concat(self, axis: int, *parts: Any) -> Value:
        return self.op("Concat", *parts, axis=axis)

    def vector(self, *integers: Any) -> Value:
        """A list of integers, of which some may be known only when the graph runs."""
        if not any(isinstance(item, Value) for item in integers):
            return self.constant(integers)
        return self.concat(0, *(item.with_axis(0) if isinstance(item, Value) else [item] for item in integers))

    def range(self, start: Any, stop: Any) -> Value:
        return self.op("Range", start, stop, 1)

    def checked(self, x: Value, dtype: Any, condition: Value, rule: str) -> Value:
        """`x`, but the run fails unless `condition` holds.

        ONNX has no assertion. This reads past the end of a list, in a node whose name the runtime's error quotes.
        """
        (zero,) = self.node("Gather", [[0], condition.op("Not").cast(np.int64)], 1, name=rule)
        return x + zero.cast(dtype)

    def each(self, turns: Value, body: Callable[[Value], Sequence[Value]], dtypes: Sequence[Any]) -> list[Value]:
        """Run `body(index)` in a loop. Each of its results is stacked along a new first axis."""
        helper, outer = self._onnx.helper, (self._nodes, self._results)
        self._nodes, self._results = [], dict(self._results)
        index, go_on = self._new_value("index"), self._new_value("go_on")
        results, still = body(index), go_on.op("Identity")
        inputs = [self._declaration(index.name, np.int64, []), self._declaration(go_on.name, bool, [])]
        outputs = [self._declaration(x.name, dtype, None) for x, dtype in zip(results, dtypes, strict=True)]
        inner = helper.make_graph(self._nodes, "turn", inputs, [self._declaration(still.name, bool, []), *outputs])
        self._nodes, self._results = outer
        return self.node("Loop", [turns, None], len(results), body=inner)

    def serialized(self, metadata: Mapping[str, str]) -> bytes:
        """The content of an `.onnx` file."""
        if (size := sum(array.nbytes for array in self._constants.values())) > _MAX_WEIGHT_BYTES:
            raise CodecError(f"The {self.name} has {size / 1e9:.1f} GB of weights, and an ONNX file holds 2 GB.")
        helper = self._onnx.helper
        model = helper.make_model(
            helper.make_graph(self._nodes, self.name, self._inputs, self._outputs),
            opset_imports=[helper.make_opsetid("", OPSET)],
            ir_version=_IR_VERSION,
            producer_name="encodec-jax",
        )
        for name, array in self._constants.items():
            model.graph.initializer.append(self._onnx.numpy_helper.from_array(array, name))
        helper.set_model_props(model, dict(metadata))
        return model.SerializeToString()

    def _stored(self, array: np.ndarray) -> Value:
        value = self._new_value("constant")
        self._constants[value.name] = array
        return value

    def _new_value(self, kind: str) -> Value:
        return Value(self, f"{kind}_{next(self._numbers)}")

    def _declaration(self, name: str, dtype: Any, shape: Shape | None) -> Any:
        return self._onnx.helper.make_tensor_value_info(name, _element_type(dtype), shape)


def _element_type(dtype: Any) -> int:
    return optional.onnx().helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
