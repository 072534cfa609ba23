"""A discriminator of complex spectrograms in frequency bands (Kumar et al., 2023). Each window has one of its own."""

from itertools import pairwise
from typing import Annotated

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float
from pydantic import Field

from codec.config.registry import DISCRIMINATORS
from codec.discriminators.interface import Discriminator, DiscriminatorOutput
from codec.discriminators.layers import SLOPE, ImageConv, at_fixed_peak, feature_maps
from codec.nn.spectrum import stft

BAND_EDGES = (0.0, 0.1, 0.25, 0.5, 0.75, 1.0)
"""As shares of the frequency bins."""
_TAPS_AND_STRIDES = ((9, 1), (9, 2), (9, 2), (9, 2), (3, 1))


@DISCRIMINATORS.register("banded")
class BandedDiscriminator(Discriminator):
    """Each band has layers of its own, and one last layer scores all bands. The STFT keeps the audio's precision."""

    window: Annotated[int, Field(ge=32, le=16384, multiple_of=8)] = 1024
    """A shorter window than 32 would leave the lowest band without a bin."""
    filters: Annotated[int, Field(ge=1, le=1024)] = 32

    @nn.compact
    def __call__(self, audio: Float[Array, "batch samples channels"]) -> DiscriminatorOutput:
        x = self._spectrogram(at_fixed_peak(audio)).astype(self.dtype or audio.dtype)
        edges = [int(share * x.shape[2]) for share in BAND_EDGES]
        features, ends = [], []
        for band, (low, high) in enumerate(pairwise(edges)):
            layers = [
                ImageConv(self.filters, taps, stride, small_start=True, name=f"band_{band}_conv_{index}")
                for index, (taps, stride) in enumerate(_TAPS_AND_STRIDES)
            ]
            features += feature_maps(layers, x[:, :, low:high], SLOPE)
            ends.append(features[-1])
        return ImageConv(1, 3, small_start=True, name="output")(jnp.concatenate(ends, axis=2)), features

    def _spectrogram(self, audio: Float[Array, "batch samples channels"]) -> Float[Array, "batch frames bins parts"]:
        """The real and the imaginary parts, with one frame centred on each hop of the audio."""
        hop = self.window // 4
        margin = (self.window - hop) // 2
        x = jnp.pad(audio.swapaxes(1, 2), ((0, 0), (0, 0), (margin, margin + -audio.shape[1] % hop)), mode="reflect")
        spectrum = jnp.moveaxis(stft(x, self.window, unit_energy=False), 1, -1)
        return jnp.concatenate([spectrum.real, spectrum.imag], axis=-1)
