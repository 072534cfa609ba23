"""EnCodec's discriminator of complex spectrograms. Training uses one for each of several window sizes."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float
from pydantic import NonNegativeFloat, PositiveInt

from codec.config.registry import DISCRIMINATORS
from codec.config.schema import Window
from codec.discriminators.interface import Discriminator, DiscriminatorOutput
from codec.discriminators.layers import ImageConv, feature_maps
from codec.nn.spectrum import stft


@DISCRIMINATORS.register("stft")
class StftDiscriminator(Discriminator):
    """The STFT keeps the audio's precision, whatever `dtype` is."""

    window: Window = 1024
    filters: PositiveInt = 32
    leaky_slope: NonNegativeFloat = 0.3

    @nn.compact
    def __call__(self, audio: Float[Array, "batch samples channels"]) -> DiscriminatorOutput:
        spectrum = jnp.moveaxis(stft(audio.swapaxes(1, 2), self.window), 1, -1)
        x = jnp.concatenate([spectrum.real, spectrum.imag], axis=-1).astype(self.dtype or audio.dtype)
        layers = [
            ImageConv(self.filters, 9, norm="none", name="conv_0"),
            *(ImageConv(self.filters, 9, 2, 2**index, name=f"conv_{index + 1}") for index in range(3)),
            ImageConv(self.filters, 3, name="conv_4"),
        ]
        features = feature_maps(layers, x, self.leaky_slope)
        return ImageConv(1, 3, name="output")(features[-1]), features
