"""The layers of the spectral family. Each takes and gives [batch, channels, steps].

A Fourier transform is a product with a matrix here, which every runtime has and is fast at for any size of frame.
"""

import numpy as np

from codec.errors import CodecError
from codec.formats.onnx.graph import Value
from codec.formats.onnx.state import Scope
from codec.nn.gated import GatedBlock, Linear
from codec.nn.interface import Variables
from codec.nn.spectral_frames import DIRECTION_FLOOR, EXPONENT, GAIN, POWER_FLOOR, Analysis, Synthesis, sine_window

_LONGEST_HOP = 2048
"""The transform's matrix then takes 67 MB, and it grows with the square."""


def linear(layer: Linear, scope: Scope, x: Value) -> Value:
    return affine(scope.params, x.swapped()).swapped()


def gated_block(layer: GatedBlock, scope: Scope, x: Value) -> Value:
    params, x = scope.params, x.swapped()
    y = x / ((x * x).mean(2) + 1.0).op("Sqrt")
    y = x.graph.concat(2, scope.after_the_past(y, (1, len(params["output"]["bias"])), 1).slice(1, 0, -1), y)
    gate = affine(params["gate"], y)
    return (x + affine(params["output"], gate * gate.op("Sigmoid") * affine(params["value"], y))).swapped()


def analysis(layer: Analysis, scope: Scope, x: Value) -> Value:
    graph, hop = x.graph, layer.hop
    _check_hop(hop)
    if scope.state is None:
        x = x.padded(2, 0, -x.size(2) % hop + hop)
    else:
        x = scope.after_the_past(x.padded(2, 0, -x.size(2) % hop), (scope.channels, hop), 2)
        x = x.slice(2, scope.state.started.op("Where", 0, hop))
    hops = x.reshape(0, 0, -1, hop).transpose(0, 2, 1, 3)
    frames = graph.concat(3, hops.slice(1, 0, -1), hops.slice(1, 1))
    transform = np.fft.rfft(np.diag(GAIN * sine_window(hop) / hop**0.5))
    real, imaginary = frames @ transform.real, frames @ transform.imag
    power = real * real + imaginary * imaginary + POWER_FLOOR
    factor = (power.op("Log") * ((EXPONENT - 1) / 2)).op("Exp")
    parts = graph.concat(3, real * factor, imaginary * factor, power.op("Sqrt") * factor)
    return parts.reshape(0, 0, -1).swapped()


def synthesis(layer: Synthesis, scope: Scope, x: Value) -> Value:
    hop, bins = layer.hop, layer.hop + 1
    _check_hop(hop)
    real, imaginary, size = x.swapped().reshape(0, 0, scope.channels, 3 * bins).split(3, bins, bins, bins)
    magnitude = ((size.op("Softplus") + 1e-12).op("Log") / EXPONENT).op("Exp")
    factor = magnitude / (real * real + imaginary * imaginary + DIRECTION_FLOOR).op("Sqrt")
    inverse = np.fft.irfft(np.concatenate([np.eye(bins), 1j * np.eye(bins)])) * sine_window(hop) * hop**0.5 / GAIN
    first_halves, second_halves = (x.graph.concat(3, real * factor, imaginary * factor) @ inverse).split(3, hop, hop)
    hops = first_halves + scope.after_the_past(second_halves, (1, scope.channels, hop), 1).slice(1, 0, -1)
    return hops.transpose(0, 2, 1, 3).reshape(0, 0, -1)


def affine(params: Variables, x: Value) -> Value:
    """A linear layer over the last axis."""
    return x @ params["kernel"] + params["bias"]


def _check_hop(hop: int) -> None:
    if hop > _LONGEST_HOP:
        raise CodecError(f"The ONNX export takes spectra with a stride of at most {_LONGEST_HOP}, not {hop}.")
