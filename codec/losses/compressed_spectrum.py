"""A loss on spectra whose magnitudes are compressed, so that quiet bins count too. It cares little for phase."""

import jax
import jax.numpy as jnp
from jaxtyping import Array
from pydantic import NonNegativeFloat

from codec.config.registry import LOSSES
from codec.config.schema import Window
from codec.losses.interface import Audio, Loss, Scalar
from codec.losses.reconstruction import l1
from codec.nn.spectrum import mel_filters, stft

EXPONENT = 0.3
LEVEL_FLOOR, POWER_FLOOR, MEL_FLOOR = 1e-4, 1e-8, 1e-5
MOST_BANDS = 64


@LOSSES.register("compressed_spectrum")
class CompressedSpectrumLoss(Loss):
    """Three weighted distances, averaged over the windows. Both clips are first divided by the original's level."""

    windows: tuple[Window, ...] = (128, 512)
    magnitude: NonNegativeFloat = 9.6
    """The weight of the squared error of compressed magnitudes."""
    phase: NonNegativeFloat = 0.5
    """The weight of the squared error of the compressed bins' real and imaginary parts."""
    mel: NonNegativeFloat = 1.0
    """The weight of the absolute error of the logarithm of mel power."""

    def __call__(self, decoded: Audio, original: Audio) -> Scalar:
        scale = jax.lax.rsqrt(jnp.square(original).mean((1, 2), keepdims=True) + LEVEL_FLOOR)
        total = jnp.zeros((), decoded.dtype)
        for window in self.windows:
            ours, theirs = (self._features(audio * scale, window) for audio in (decoded, original))
            magnitude, real, imaginary = (jnp.square(a - b).mean() for a, b in zip(ours[:3], theirs[:3], strict=True))
            total += self.magnitude * magnitude + self.phase * (real + imaginary) + self.mel * l1(ours[3], theirs[3])
        return total / len(self.windows)

    def _features(self, audio: Audio, window: int) -> tuple[Array, Array, Array, Array]:
        """The compressed bins' magnitudes, real parts and imaginary parts, and the logarithm of mel power."""
        hop = window // 2
        # With this padding, every sample lies under two windows.
        padded = jnp.pad(audio.swapaxes(1, 2), ((0, 0), (0, 0), (hop, hop + -audio.shape[1] % hop)))
        spectrum = stft(padded, window, hops_in_window=2)
        power = jnp.square(spectrum.real) + jnp.square(spectrum.imag) + POWER_FLOOR
        magnitude = jnp.exp(EXPONENT / 2 * jnp.log(power))
        factor = magnitude * jax.lax.rsqrt(power)
        filters = mel_filters(self.sample_rate, window, min(MOST_BANDS, window // 6), 0.0)
        band_means = jnp.asarray(filters / filters.sum(0).clip(1e-9), audio.dtype)
        log_mel = jnp.log10(jnp.matmul(power, band_means, precision="highest") + MEL_FLOOR)
        return magnitude, spectrum.real * factor, spectrum.imag * factor, log_mel
