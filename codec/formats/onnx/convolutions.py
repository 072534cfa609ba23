"""The linear and the convolutional layers of `codec.nn`. Each takes and gives [batch, channels, steps]."""

from typing import Any

import numpy as np

from codec.errors import CodecError
from codec.formats.onnx.forms import LayerForm, affine
from codec.formats.onnx.graph import Value
from codec.formats.onnx.stream_state import Scope
from codec.nn.frames import WholeFrames
from codec.nn.layers import Conv, Linear, Residual, Upsample, fold_gain
from codec.nn.rate_change import DepthwiseUpsample, Downsample, Unfold
from codec.nn.snake import SnakeConv, SnakeResidual, SnakeUpsample


def whole_frames(layer: WholeFrames, scope: Scope, x: Value) -> Value:
    return x.padded(2, 0, -x.size(2) % layer.hop)


def linear(layer: Linear, scope: Scope, x: Value) -> Value:
    return affine(scope.params, x.swapped()).swapped()


def unfold(layer: Unfold, scope: Scope, x: Value) -> Value:
    return x.swapped().reshape(x.size(0), x.size(2) * layer.stride, -1).swapped()


def conv(layer: Conv, scope: Scope, x: Value) -> Value:
    x = x.op("Elu") if layer.activate else x
    (left, right), stride = layer.reach, layer.stride
    # As many zeros as could be needed to complete the last stride. Those that are not needed give no output.
    zeros = 0 if layer.reflect else stride - 1
    if scope.state is not None:
        start = _mirrored(x, x.graph.constant(np.arange(-left, 0)), left) if layer.reflect and left else None
        x, left = scope.after_the_past(x, (scope.params["kernel"].shape[1], left), 2, start), 0
    if layer.reflect:
        x, left, right = _reflected(x, left, right, stride), 0, 0
    y = _convolve(scope, x, stride, layer.dilation, (left, right + zeros))
    return _group_norm(scope, y) if layer.norm == "group" else y


def upsample(layer: Upsample, scope: Scope, x: Value) -> Value:
    x, stride = x.op("Elu"), layer.stride
    if scope.state is not None:
        x = scope.after_the_past(x, (len(scope.params["kernel"]), 1), 2)
        return _convolve_transposed(scope, x, stride, (stride, stride))
    left, right = layer.trim_left, stride - layer.trim_left
    if layer.norm != "group":
        return _convolve_transposed(scope, x, stride, (left, right))
    y = _group_norm(scope, _convolve_transposed(scope, x, stride, (0, 0)))
    return y.slice(2, left, y.size(2) - right)


def residual(layer: Residual, scope: Scope, x: Value) -> Value:
    def part(name: str, x: Value, taps: int = 1, **options: Any) -> Value:
        own = scope.part(name)
        style: dict[str, Any] = {"norm": layer.norm, "causal": layer.causal, "reflect": layer.reflect}
        return conv(Conv(len(own.params["bias"]), taps, **style, **options), own, x)

    y = part("widen", part("narrow", x, layer.taps, dilation=layer.dilation))
    return y + (part("shortcut", x, activate=False) if layer.convolve_shortcut else x)


def snake_conv(layer: SnakeConv, scope: Scope, x: Value) -> Value:
    x = _snake(scope, x) if layer.activate else x
    x = x.slice(2, 0, -layer.ignored) if layer.ignored else x
    return _convolve(scope, x, layer.stride, layer.dilation, layer.reach)


def snake_upsample(layer: SnakeUpsample, scope: Scope, x: Value) -> Value:
    x, stride = _snake(scope, x), layer.stride
    x = x.slice(2, 0, -layer.ignored).padded(2, 0, layer.ignored) if layer.ignored else x
    return _convolve_transposed(scope, x, stride, (stride - stride // 2, stride // 2))


def snake_residual(layer: SnakeResidual, scope: Scope, x: Value) -> Value:
    width = len(scope.params["dilated"]["bias"])
    dilated = SnakeConv(width, layer.taps, dilation=layer.dilation, ignored=layer.ignored)
    return x + snake_conv(SnakeConv(width, 1), scope.part("pointwise"), snake_conv(dilated, scope.part("dilated"), x))


def downsample(layer: Downsample, scope: Scope, x: Value) -> Value:
    shape = scope.params["kernel"].shape[1], layer.stride
    x = scope.after_the_past(x, shape, 2, x.take([0] * layer.stride, axis=2))
    return _convolve(scope, x, layer.stride, 1, (0, 0))


def depthwise_upsample(layer: DepthwiseUpsample, scope: Scope, x: Value) -> Value:
    """Two products, since onnxruntime runs a grouped transposed convolution one channel at a time."""
    kernel, stride = scope.params["kernel"], layer.stride
    x = scope.after_the_past(x.swapped(), (1, kernel.shape[1]), 1).with_axis(2)
    y = x.slice(1, 1) * kernel[:stride] + x.slice(1, 0, -1) * kernel[stride:]
    return y.reshape(0, -1, kernel.shape[1]).swapped()


def _convolve(scope: Scope, x: Value, stride: int, dilation: int, zeros: tuple[int, int]) -> Value:
    if stride > 1 and dilation > 1:
        raise CodecError(f"The layer {scope.name} has both a stride and a dilation, which the ONNX export lacks.")
    params = fold_gain(scope.params, (0, 1))
    bias = [params["bias"]] if "bias" in params else []
    return x.op("Conv", params["kernel"].T, *bias, strides=[stride], dilations=[dilation], pads=zeros)


def _convolve_transposed(scope: Scope, x: Value, stride: int, trimmed: tuple[int, int]) -> Value:
    params = fold_gain(scope.params, (1, 2))
    return x.op("ConvTranspose", params["kernel"].mT, params["bias"], strides=[stride], pads=trimmed)


def _reflected(x: Value, left: int, right: int, stride: int) -> Value:
    """As `nn.padding.pad`. ONNX's own Pad cannot mirror a signal that is shorter than its padding."""
    graph, length = x.graph, x.size(2)
    after = -length % stride + right
    widest = after.op("Max", left)
    parts = [x]
    if left:
        parts.insert(0, _mirrored(x, graph.constant(np.arange(-left, 0)), widest))
    if right or stride > 1:
        parts.append(_mirrored(x, graph.range(length, length + after), widest))
    return graph.concat(2, *parts) if len(parts) > 1 else x


def _mirrored(x: Value, positions: Value, widest: Any) -> Value:
    """The steps at positions outside `x`, which is first extended with zeros to more than `widest` steps."""
    last = x.size(2) - 1
    mirror = last.op("Max", widest)
    sources = mirror - (mirror - positions.op("Abs")).op("Abs")
    return x.take(sources.op("Min", last), axis=2) * (last >= sources).cast(np.float32)


def _group_norm(scope: Scope, x: Value) -> Value:
    """Each mean is taken in two stages, since one float32 sum of millions of values loses too many digits."""
    centred = x - x.mean(2).mean(1)
    deviation = ((centred * centred).mean(2).mean(1) + 1e-5).op("Sqrt")
    scale, bias = scope.params["norm_scale"][:, None], scope.params["norm_bias"][:, None]
    return centred * (deviation.op("Reciprocal") * scale) + bias


def _snake(scope: Scope, x: Value) -> Value:
    alpha = scope.params["alpha"][:, None]
    sine = (x * alpha).op("Sin")
    return x + sine * sine * (1 / (alpha + 1e-9))


FORMATS = [
    LayerForm(WholeFrames, whole_frames),
    LayerForm(Linear, linear),
    LayerForm(Unfold, unfold),
    LayerForm(Conv, conv),
    LayerForm(Upsample, upsample),
    LayerForm(Residual, residual),
    LayerForm(SnakeConv, snake_conv),
    LayerForm(SnakeUpsample, snake_upsample),
    LayerForm(SnakeResidual, snake_residual),
    LayerForm(Downsample, downsample),
    LayerForm(DepthwiseUpsample, depthwise_upsample),
]
