"""The LSTM and the transformer layer. Each takes and gives [batch, channels, steps]."""

import math

import numpy as np

from codec.formats.onnx.forms import LayerForm
from codec.formats.onnx.graph import Value
from codec.formats.onnx.stream_state import Scope
from codec.nn.attention import TransformerLayer
from codec.nn.lstm import LSTM

_BLOCK = 128
"""Queries of a whole recording are scored at most this many at a time, so the cost is linear in time."""


def lstm(layer: LSTM, scope: Scope, x: Value) -> Value:
    params, state, y = scope.params, scope.state, x.transpose(2, 0, 1)
    width = len(params["hidden_kernel_0"])
    for index in range(layer.layers):
        kernels = [_gates_for_onnx(params[f"{side}_kernel_{index}"]).T[None] for side in ("input", "hidden")]
        bias = np.concatenate([_gates_for_onnx(params[f"{side}_bias_{index}"]) for side in ("input", "hidden")])
        names = [f"{scope.name}_{index}_{kind}" for kind in ("hidden", "cell")]
        start = [state.read(name, ["batch", width]).with_axis(0) for name in names] if state else []
        y, *end = x.graph.node("LSTM", [y, *kernels, bias[None], None, *start], 3, hidden_size=width)
        y = y.op("Squeeze", [1])
        if state:
            for name, value in zip(names, end, strict=True):
                state.write(name, value.op("Squeeze", [0]))
    return x + y.transpose(1, 2, 0)


def _gates_for_onnx(weights: np.ndarray) -> np.ndarray:
    enter, forget, candidate, leave = np.split(weights, 4, axis=-1)
    return np.concatenate([enter, leave, forget, candidate], axis=-1)


def transformer(layer: TransformerLayer, scope: Scope, x: Value) -> Value:
    params = scope.params

    def norm(branch: str, x: Value) -> Value:
        return x.op("LayerNormalization", params[f"{branch}_norm_scale"], params[f"{branch}_norm_bias"], epsilon=1e-5)

    x = x.swapped()
    x += _attention(layer, scope, norm("attention", x)) @ (params["out_kernel"] * params["attention_scale"])
    hidden = norm("mlp", x) @ params["mlp_in_kernel"]
    gelu = hidden * ((hidden / math.sqrt(2)).op("Erf") + 1.0) * 0.5
    return (x + gelu @ (params["mlp_out_kernel"] * params["mlp_scale"])).swapped()


def _attention(layer: TransformerLayer, scope: Scope, x: Value) -> Value:
    """From [batch, steps, width] to the same."""
    graph, heads, steps = x.graph, layer.heads, x.size(1)
    size = len(scope.params["qkv_kernel"]) // heads
    qkv = (x @ scope.params["qkv_kernel"]).reshape(0, 0, 3 * heads, size).transpose(0, 2, 1, 3)
    rotated, values = qkv.split(1, 2 * heads, heads)
    first = scope.state.frames * scope.steps if scope.state else graph.constant(0)
    positions = graph.range(first, first + steps)
    queries, keys = _rotate(rotated, positions, size, layer.rope_base).split(1, heads, heads)
    queries *= size**-0.5
    if scope.state is None:
        attended = _attend_in_blocks(queries, keys, values, steps, layer.window)
    else:
        cached = heads, layer.window - 1, size
        keys = scope.after_the_past(keys, cached, 2, what="keys")
        values = scope.after_the_past(values, cached, 2, what="values")
        key_positions = graph.range(first - (layer.window - 1), first + steps)
        scores = queries @ keys.transpose(0, 1, 3, 2) + _mask(positions, key_positions, layer.window)
        attended = scores.op("Softmax") @ values
    return attended.transpose(0, 2, 1, 3).reshape(0, 0, heads * size)


def _attend_in_blocks(queries: Value, keys: Value, values: Value, steps: Value, window: int) -> Value:
    """All are [batch, heads, steps, size]. Each block of queries sees its own keys and the window before them."""
    graph, blocks = steps.graph, steps.divided_up(_BLOCK)
    block = steps.divided_up(blocks)
    history = ((blocks - 1) * block).op("Min", window - 1)
    starts = (graph.range(0, blocks) * block).with_axis(1)
    query_positions, key_positions = starts + graph.range(0, block), starts + graph.range(-history, block)

    def at(x: Value, positions: Value) -> Value:
        """Steps before the start are masked, and those after the end are cut off, so any value serves for them."""
        return x.take(positions.op("Max", 0).op("Min", steps - 1), axis=2)

    scores = at(queries, query_positions) @ at(keys, key_positions).transpose(0, 1, 2, 4, 3)
    attended = (scores + _mask(query_positions, key_positions, window)).op("Softmax") @ at(values, key_positions)
    return attended.reshape(0, 0, blocks * block, -1).slice(2, 0, steps)


def _mask(query_positions: Value, key_positions: Value, window: int) -> Value:
    """What is added to the score of each query and key."""
    keys = key_positions.with_axis(-2)
    distance = query_positions.with_axis(-1) - keys
    return ((distance >= 0) & (distance < window) & (keys >= 0)).op("Where", 0.0, -1e30)


def _rotate(x: Value, positions: Value, size: int, base: float) -> Value:
    """As `nn.attention.rotate`, whose angles are integer counts of 2 ** -32 turns."""
    half, turn = size // 2, 2**32
    steps = np.round(base ** (-np.arange(half) / half) / (2 * np.pi) * turn).astype(np.int64)
    phases = (positions.with_axis(1) * np.concatenate([-steps, steps]) + turn // 2) % turn - turn // 2
    # In two parts that float16 holds exactly, since people convert these graphs to it.
    coarse = phases / 2**20
    fine = (phases - coarse * 2**20) / 2**9
    angles = (coarse.cast(np.float32) + fine.cast(np.float32) / 2.0**11) * (2 * math.pi / 2**12)
    first, second = x.split(3, half, half)
    return x * angles.op("Cos") + x.graph.concat(3, second, first) * angles.op("Sin")


FORMATS = [LayerForm(LSTM, lstm), LayerForm(TransformerLayer, transformer)]
