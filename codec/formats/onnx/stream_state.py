"""A stream's state as inputs and outputs of its graph, and what a layer is given to reach it."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from codec.formats.onnx.graph import Graph, Shape, Value
from codec.nn.interface import Variables


class State:
    """Each entry is an input NAME and an output next_NAME. All are zeros at the start of a recording."""

    def __init__(self, graph: Graph, steps_in_a_frame: int) -> None:
        self.graph = graph
        self.entries: list[dict[str, Any]] = []
        """What the export's description says of each entry."""
        self._outputs: dict[str, tuple[Value, Any, Shape]] = {}
        self._declared: dict[str, tuple[Any, Shape]] = {}
        self.position = self.read("position", [1], np.int64).take(0)
        """The steps of input before this chunk: samples for an encoder, and frames for a decoder."""
        self.frames = self.position / steps_in_a_frame
        self.started = self.position >= 1

    def read(self, name: str, shape: Shape, dtype: Any = np.float32) -> Value:
        self._declared[name] = dtype, shape
        self.entries.append({"input": name, "output": f"next_{name}", "type": np.dtype(dtype).name, "shape": [*shape]})
        return self.graph.input(name, dtype, shape)

    def write(self, name: str, value: Value) -> None:
        self._outputs[name] = value, *self._declared[name]

    def add_outputs(self) -> None:
        """In the order of the inputs."""
        for name in self._declared:
            self.graph.output(f"next_{name}", *self._outputs[name])


@dataclass(frozen=True)
class Scope:
    """One layer's place in a graph."""

    name: str
    params: Variables
    state: State | None
    """None in a graph for whole recordings."""
    channels: int
    """The audio's channels."""
    steps: int
    """The steps in each frame at the layer's input."""

    def part(self, name: str) -> "Scope":
        return replace(self, name=f"{self.name}_{name}", params=self.params[name])

    def after_the_past(
        self, x: Value, shape: tuple[int, ...], axis: int, start: Value | None = None, what: str = "past"
    ) -> Value:
        """`x` after the end of the previous chunk, which has `shape` in each row. `axis` is time.

        Before a recording's first step lies `start`, or zeros.
        """
        graph, name, steps = x.graph, f"{self.name}_{what}", shape[axis - 1]
        if steps == 0:
            return x
        if self.state is None:
            return x.padded(axis, steps, 0, 1 + len(shape)) if start is None else graph.concat(axis, start, x)
        past = self.state.read(name, ["batch", *shape])
        if start is not None:
            past = self.state.started.op("Where", past, start)
        joined = graph.concat(axis, past, x)
        self.state.write(name, joined.slice(axis, -steps))
        return joined
