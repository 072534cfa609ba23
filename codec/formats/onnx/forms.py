"""How a layer or a quantizer is computed in a graph. A form is for its exact class: a subclass may compute anything."""

from collections.abc import Callable
from typing import Any, NamedTuple

from codec.formats.onnx.graph import Value
from codec.formats.onnx.stream_state import Scope
from codec.nn.interface import Variables


class LayerForm(NamedTuple):
    of: type
    apply: Callable[[Any, Scope, Value], Value]
    """Takes the layer, its place in the graph and [batch, channels, steps], and gives the same axes."""


class QuantizerForm(NamedTuple):
    """Both functions first take the quantizer, and its own variables as its `apply` does."""

    of: type
    encode: Callable[[Any, Variables, Value, int], Value]
    """From [frames, dim] latents and a number of codebooks to [frames, codebooks] codes."""
    decode: Callable[[Any, Variables, Value], Value]
    """From [batch, frames, codebooks] codes, of any number of leading codebooks, to [batch, frames, dim]."""


def affine(params: Variables, x: Value) -> Value:
    """A linear layer over the last axis."""
    return x @ params["kernel"] + params["bias"]
