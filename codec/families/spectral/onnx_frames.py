"""The layers of the spectral family. Each takes and gives [batch, channels, steps].

A Fourier transform is a product with a matrix here, which every runtime has and is fast at for any size of frame.
"""

import numpy as np

from codec.errors import CodecError
from codec.families.spectral.frames import (
    DIRECTION_FLOOR,
    EXPONENT,
    GAIN,
    POWER_FLOOR,
    Analysis,
    Synthesis,
    analysis_window,
    sine_window,
)
from codec.families.spectral.gated import GatedBlock
from codec.formats.onnx.forms import LayerForm, affine
from codec.formats.onnx.graph import Value
from codec.formats.onnx.stream_state import Scope

_LONGEST_HOP = 2048
"""The transform's matrix then takes 67 MB, and it grows with the square."""


def gated_block(layer: GatedBlock, scope: Scope, x: Value) -> Value:
    params, x = scope.params, x.swapped()
    y = x / ((x * x).mean(2) + 1.0).op("Sqrt")
    y = x.graph.concat(2, scope.after_the_past(y, (1, len(params["output"]["bias"])), 1).slice(1, 0, -1), y)
    gate = affine(params["gate"], y)
    return (x + affine(params["output"], gate * gate.op("Sigmoid") * affine(params["value"], y))).swapped()


def analysis(layer: Analysis, scope: Scope, x: Value) -> Value:
    real, imaginary = spectrum_of(frames_of(layer.hop, scope, x), layer.hop)
    power = real * real + imaginary * imaginary + POWER_FLOOR
    factor = raised(power, (EXPONENT - 1) / 2)
    parts = x.graph.concat(3, real * factor, imaginary * factor, power.op("Sqrt") * factor)
    return parts.reshape(0, 0, -1).swapped()


def synthesis(layer: Synthesis, scope: Scope, x: Value) -> Value:
    bins = layer.hop + 1
    real, imaginary, size = x.swapped().reshape(0, 0, scope.channels, 3 * bins).split(3, bins, bins, bins)
    factor = expanded(size) / (real * real + imaginary * imaginary + DIRECTION_FLOOR).op("Sqrt")
    return overlap_and_add(layer.hop, scope, real * factor, imaginary * factor)


def frames_of(hop: int, scope: Scope, x: Value) -> Value:
    """From audio to [batch, frames, channels, samples]."""
    _check_hop(hop)
    if scope.state is None:
        x = x.padded(2, 0, -x.size(2) % hop + hop)
    else:
        x = scope.after_the_past(x.padded(2, 0, -x.size(2) % hop), (scope.channels, hop), 2)
        x = x.slice(2, scope.state.started.op("Where", 0, hop))
    hops = x.reshape(0, 0, -1, hop).transpose(0, 2, 1, 3)
    return x.graph.concat(3, hops.slice(1, 0, -1), hops.slice(1, 1))


def spectrum_of(frames: Value, hop: int) -> tuple[Value, Value]:
    """The real and the imaginary parts."""
    transform = np.fft.rfft(np.diag(analysis_window(hop)))
    return frames @ transform.real, frames @ transform.imag


def overlap_and_add(hop: int, scope: Scope, real: Value, imaginary: Value) -> Value:
    """From the frames' spectra to audio."""
    _check_hop(hop)
    inverse = inverse_transform(hop + 1, hop) * sine_window(hop) * hop**0.5 / GAIN
    first_halves, second_halves = (real.graph.concat(3, real, imaginary) @ inverse).split(3, hop, hop)
    hops = first_halves + scope.after_the_past(second_halves, (1, scope.channels, hop), 1).slice(1, 0, -1)
    return hops.transpose(0, 2, 1, 3).reshape(0, 0, -1)


def inverse_transform(bins: int, hop: int) -> np.ndarray:
    """The matrix from the real and then the imaginary parts of the lowest `bins` to a frame's samples."""
    return np.fft.irfft(np.concatenate([np.eye(bins), 1j * np.eye(bins)]), 2 * hop)


def raised(x: Value, exponent: float) -> Value:
    return (x.op("Log") * exponent).op("Exp")


def expanded(size: Value) -> Value:
    return raised(size.op("Softplus") + 1e-12, 1 / EXPONENT)


def _check_hop(hop: int) -> None:
    if hop > _LONGEST_HOP:
        raise CodecError(f"The ONNX export takes spectra with a stride of at most {_LONGEST_HOP}, not {hop}.")


FORMATS = [LayerForm(GatedBlock, gated_block), LayerForm(Analysis, analysis), LayerForm(Synthesis, synthesis)]
