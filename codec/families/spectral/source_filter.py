"""Spectral frames for speech, which carry the waveform only of the lowest bins, and above them the level of each band.

A few kbps cannot hold the phase of the higher bins. A network that must predict it anyway learns one fixed phase for
every frame, which is heard as a buzz at the frame rate. So the synthesis makes those bins from two sources, and the
network only sets their levels. Frames are cut and joined as in `frames.py`.
"""

from dataclasses import dataclass
from functools import cached_property

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from codec.families.spectral.frames import (
    EXPONENT,
    POWER_FLOOR,
    Analysis,
    Synthesis,
    expanded,
    sine_window,
    spectrum_of,
)
from codec.nn.layers import upcast
from codec.nn.padding import Lengths, Signal
from codec.nn.spectrum import band_means, power_of, triangles

LEVEL_BANDS, ENVELOPE_BANDS = 32, 16
SHORT_FRAMES, SHORT_BANDS, CONTOUR_POINTS = 7, 12, 9
"""A frame is too long for the onset of a consonant. So the encoder also sees coarse spectra of short frames within it,
and the decoder gives the sources' loudness at several points in it."""
LOW_GAIN_OFFSET, SOURCE_GAIN_OFFSET = 0.5, -1.0
"""Added before softplus. An untrained decoder then has about the right loudness, and its sources start quiet."""
SOURCE_FLOOR = 1e-12
NOISE_RADIANS = 12.0
"""How far apart the noise's angles are for two unrelated frames. More would magnify rounding for no gain."""


@dataclass(frozen=True)
class Bands:
    """The fixed matrices of one kind of frame. Saved models depend on them, so they must never change."""

    sample_rate: int
    hop: int
    waveform_hz: float

    @cached_property
    def hz(self) -> Float[np.ndarray, "bins"]:
        return np.linspace(0, self.sample_rate / 2, self.hop + 1)

    @property
    def low(self) -> int:
        """The number of bins whose waveform is coded."""
        return int((self.hz < self.waveform_hz).sum())

    @property
    def decoder_sizes(self) -> tuple[int, ...]:
        """The sizes of the parts that the synthesis takes for each channel of a frame."""
        return self.low, self.low, self.low, CONTOUR_POINTS, LEVEL_BANDS, LEVEL_BANDS

    @cached_property
    def short_frames(self) -> Int[np.ndarray, "short_frames samples"]:
        """The places of their samples in a frame. They overlap by half, as the frames do."""
        return self.hop // 4 * np.arange(SHORT_FRAMES)[:, None] + np.arange(self.hop // 4 * 2)

    @cached_property
    def short_levels(self) -> Float[np.ndarray, "bands short_bins"]:
        return _mel_bands(np.linspace(0, self.sample_rate / 2, self.hop // 4 + 1), SHORT_BANDS, 0.0)

    @cached_property
    def contour(self) -> Float[np.ndarray, "points samples"]:
        return triangles(np.arange(2.0 * self.hop), np.linspace(0, 2 * self.hop, CONTOUR_POINTS))

    @cached_property
    def levels(self) -> Float[np.ndarray, "bands bins"]:
        return _mel_bands(self.hz, LEVEL_BANDS, self.waveform_hz / 2)

    @cached_property
    def envelope(self) -> Float[np.ndarray, "bands bins"]:
        """Bands so wide that they do not follow single harmonics."""
        return _mel_bands(self.hz, ENVELOPE_BANDS, 0.0)

    @cached_property
    def source_envelope(self) -> Float[np.ndarray, "bands bins"]:
        return _mel_bands(self.hz, ENVELOPE_BANDS, self.waveform_hz / 2)

    @cached_property
    def source_gains(self) -> Float[np.ndarray, "bands bins"]:
        """`levels`, faded in. In the upper part of the low bins, the sources fill in what the codes miss."""
        return self.levels * np.interp(self.hz / self.waveform_hz, [0.25, 0.75], [0, 1])

    @cached_property
    def pitch_bins(self) -> Float[np.ndarray, "low"]:
        """The weight of each low bin in the source of harmonics. The highest are the least exact."""
        return np.interp(self.hz[: self.low] / self.waveform_hz, [0.02, 0.025, 0.45, 0.6], [0, 1, 1, 0])

    @cached_property
    def scrambler(self) -> Float[np.ndarray, "parts hop"]:
        # Unlike NumPy's newer generators, this one is promised to give the same numbers for ever.
        return NOISE_RADIANS * np.random.RandomState(0).standard_normal((2 * self.low, self.hop))


def _mel_bands(hz: Float[np.ndarray, "bins"], count: int, lowest_hz: float) -> Float[np.ndarray, "bands bins"]:
    return triangles(hz, np.geomspace(lowest_hz + 700, hz[-1] + 700, count) - 700)


class SourceFilterAnalysis(Analysis):
    """Gives the real parts, the imaginary parts and the magnitudes of the low bins, and the levels of the bands.

    The low bins are compressed by their envelope and not one by one, so that they remain a filtered waveform.
    """

    bands: Bands

    @nn.nowrap
    def features(self, frames: Array) -> Array:
        bands, spectrum = self.bands, spectrum_of(frames)
        power = power_of(spectrum) + POWER_FLOOR
        envelope = _times(_times(power, band_means(bands.envelope)), bands.envelope[:, : bands.low])
        factor = jnp.exp((EXPONENT - 1) / 2 * jnp.log(envelope))
        low, magnitude = spectrum[..., : bands.low], jnp.sqrt(power[..., : bands.low])
        short = _levels(power_of(spectrum_of(frames[..., bands.short_frames])), bands.short_levels)
        parts = [low.real * factor, low.imag * factor, magnitude * factor, _levels(power, bands.levels)]
        return jnp.concatenate([*parts, short.reshape(*frames.shape[:-1], -1)], axis=-1)


class SourceFilterSynthesis(Synthesis):
    """Takes the low bins' real parts, imaginary parts and gains, the sources' contour, and each one's band gains."""

    bands: Bands

    @property
    def reach(self) -> tuple[int, int]:
        return 2, 0

    def __call__(self, x: Signal, lengths: Lengths = None) -> Signal:
        bands = self.bands
        values = upcast(x).reshape(*x.shape[:2], -1, sum(bands.decoder_sizes))
        real, imaginary, gain, points, *source_gains = jax.lax.split(values, bands.decoder_sizes, axis=3)
        low = jax.lax.complex(real, imaginary) * expanded(gain + LOW_GAIN_OFFSET)
        # With a gradient, the network would bend the sources into a fixed pattern, and bring the buzz back.
        sources = jax.lax.stop_gradient([self._harmonics(low), self._noise(values[..., : 2 * bands.low])])
        # Flattening removes the contour's scale, so a peak of one changes nothing, and it cannot overflow.
        contour = jnp.exp(_times(points - points.max(-1, keepdims=True), bands.contour))
        spectrum = self._with_all_bins(low)
        for source, gains in zip(sources, source_gains, strict=True):
            gain_by_bin = _times(expanded(gains + SOURCE_GAIN_OFFSET), bands.source_gains)
            spectrum += self._flattened(source * contour) * gain_by_bin
        return self.overlap_and_add(spectrum).astype(x.dtype)

    @nn.nowrap
    def _harmonics(self, low: Array) -> Array:
        """The rectified low band. It has the same period, and its corners put harmonics all the way up."""
        compression = jnp.exp((EXPONENT - 1) / 2 * jnp.log(power_of(low) + POWER_FLOOR))
        compressed = low * compression * jnp.asarray(self.bands.pitch_bins, compression.dtype)
        rectified = jnp.abs(jnp.fft.irfft(self._with_all_bins(compressed)))
        return rectified - jnp.roll(rectified, 1, -1)

    @nn.nowrap
    def _noise(self, seeds: Array) -> Array:
        """White noise that is a function of the codes, so that it needs no random key and no place in the recording.

        Each frame makes one hop of it. Two frames then agree where they overlap.
        """
        direction = seeds * jax.lax.rsqrt(jnp.square(seeds).sum(-1, keepdims=True) + POWER_FLOOR)
        noise = jnp.sin(_times(direction, self.bands.scrambler))
        frames = jnp.concatenate([self.one_step_earlier(noise, "noise"), noise], axis=-1)
        return frames * jnp.asarray(sine_window(self.hop), noise.dtype)

    @nn.nowrap
    def _flattened(self, source: Array) -> Array:
        """The spectrum of a source's frames, with a power of one in each band."""
        spectrum, bands = jnp.fft.rfft(source), self.bands.source_envelope
        return spectrum * _times(jax.lax.rsqrt(_times(power_of(spectrum), band_means(bands)) + SOURCE_FLOOR), bands)

    @nn.nowrap
    def _with_all_bins(self, low: Array) -> Array:
        return jnp.pad(low, ((0, 0), (0, 0), (0, 0), (0, self.hop + 1 - self.bands.low)))


def _levels(power: Array, bands: np.ndarray) -> Array:
    """Each band's compressed magnitude."""
    return jnp.exp(EXPONENT / 2 * jnp.log(_times(power, band_means(bands)) + POWER_FLOOR))


def _times(x: Array, matrix: np.ndarray) -> Array:
    return x @ jnp.asarray(matrix, x.dtype)
