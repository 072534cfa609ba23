"""The spectral family's source-filter frames. Each layer takes and gives [batch, channels, steps]."""

import numpy as np

from codec.families.spectral.frames import EXPONENT, POWER_FLOOR, sine_window
from codec.families.spectral.onnx_frames import (
    expanded,
    frames_of,
    inverse_transform,
    overlap_and_add,
    raised,
    spectrum_of,
)
from codec.families.spectral.source_filter import (
    LOW_GAIN_OFFSET,
    SOURCE_FLOOR,
    SOURCE_GAIN_OFFSET,
    Bands,
    SourceFilterAnalysis,
    SourceFilterSynthesis,
)
from codec.formats.onnx.forms import LayerForm
from codec.formats.onnx.graph import Value
from codec.formats.onnx.stream_state import Scope
from codec.nn.spectrum import band_means


def analysis(layer: SourceFilterAnalysis, scope: Scope, x: Value) -> Value:
    bands, frames = layer.bands, frames_of(layer.hop, scope, x)
    real, imaginary = spectrum_of(frames, bands.hop)
    power = real * real + imaginary * imaginary + POWER_FLOOR
    factor = raised(power @ band_means(bands.envelope) @ bands.envelope[:, : bands.low], (EXPONENT - 1) / 2)
    low = [part.slice(3, 0, bands.low) * factor for part in (real, imaginary, power.op("Sqrt"))]
    real, imaginary = spectrum_of(frames.take(bands.short_frames, axis=3), bands.hop // 4)
    short = _levels(real * real + imaginary * imaginary, bands.short_levels).reshape(0, 0, 0, -1)
    return x.graph.concat(3, *low, _levels(power, bands.levels), short).reshape(0, 0, -1).swapped()


def synthesis(layer: SourceFilterSynthesis, scope: Scope, x: Value) -> Value:
    bands, values = layer.bands, x.swapped().reshape(0, 0, scope.channels, sum(layer.bands.decoder_sizes))
    real, imaginary, gain, points, *source_gains = values.split(3, *bands.decoder_sizes)
    real, imaginary = (part * expanded(gain + LOW_GAIN_OFFSET) for part in (real, imaginary))
    sources = _harmonics(bands, real, imaginary), _noise(bands, scope, values.slice(3, 0, 2 * bands.low))
    real, imaginary = (part.padded(3, 0, bands.hop + 1 - bands.low, rank=4) for part in (real, imaginary))
    contour = ((points - points.op("ReduceMax", axes=[3])) @ bands.contour).op("Exp")
    # One matrix serves both sources.
    transform = np.fft.rfft(np.eye(2 * bands.hop))
    to_real, to_imaginary = x.graph.constant(transform.real), x.graph.constant(transform.imag)
    for source, gains in zip(sources, source_gains, strict=True):
        shaped = source * contour
        own_real, own_imaginary = shaped @ to_real, shaped @ to_imaginary
        power = (own_real * own_real + own_imaginary * own_imaginary) @ band_means(bands.source_envelope)
        flattening = raised(power + SOURCE_FLOOR, -0.5) @ bands.source_envelope
        factor = flattening * (expanded(gains + SOURCE_GAIN_OFFSET) @ bands.source_gains)
        real, imaginary = real + own_real * factor, imaginary + own_imaginary * factor
    return overlap_and_add(bands.hop, scope, real, imaginary)


def _levels(power: Value, bands: np.ndarray) -> Value:
    return raised(power @ band_means(bands) + POWER_FLOOR, EXPONENT / 2)


def _harmonics(bands: Bands, real: Value, imaginary: Value) -> Value:
    factor = raised(real * real + imaginary * imaginary + POWER_FLOOR, (EXPONENT - 1) / 2) * bands.pitch_bins
    parts = real.graph.concat(3, real * factor, imaginary * factor)
    rectified = (parts @ inverse_transform(bands.low, bands.hop)).op("Abs")
    return rectified - rectified.take(np.roll(np.arange(2 * bands.hop), 1), axis=3)


def _noise(bands: Bands, scope: Scope, seeds: Value) -> Value:
    direction = seeds / ((seeds * seeds).mean(3) * float(2 * bands.low) + POWER_FLOOR).op("Sqrt")
    noise = (direction @ bands.scrambler).op("Sin")
    earlier = scope.after_the_past(noise, (1, scope.channels, bands.hop), 1, what="noise").slice(1, 0, -1)
    return seeds.graph.concat(3, earlier, noise) * sine_window(bands.hop)


FORMATS = [LayerForm(SourceFilterAnalysis, analysis), LayerForm(SourceFilterSynthesis, synthesis)]
