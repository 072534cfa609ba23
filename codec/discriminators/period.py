"""HiFi-GAN's discriminator of every Nth sample. Training uses one for each of several periods."""

from typing import Annotated

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float
from pydantic import Field

from codec.config.registry import DISCRIMINATORS
from codec.discriminators.interface import Discriminator, DiscriminatorOutput
from codec.discriminators.layers import SLOPE, ImageConv, at_fixed_peak, feature_maps

Widths = Annotated[tuple[Annotated[int, Field(ge=1, le=8192)], ...], Field(min_length=1, max_length=16)]


@DISCRIMINATORS.register("period")
class PeriodDiscriminator(Discriminator):
    """Deals the samples out into `period` rows, and convolves each row on its own with the same kernels."""

    period: Annotated[int, Field(ge=1, le=1024)] = 2
    widths: Widths = (32, 128, 512, 1024, 1024)
    """The channels of each layer. All but the last have a stride of three."""

    @nn.compact
    def __call__(self, audio: Float[Array, "batch samples channels"]) -> DiscriminatorOutput:
        batch, samples, channels = audio.shape
        # As in the reference implementation, it adds a whole period when the length needs none.
        x = jnp.pad(at_fixed_peak(audio), ((0, 0), (0, self.period - samples % self.period), (0, 0)), mode="reflect")
        x = x.reshape(batch, -1, self.period, channels).swapaxes(1, 2).astype(self.dtype or audio.dtype)
        last = len(self.widths) - 1
        layers = [
            ImageConv(width, 5, 1 if index == last else 3, rows=1, small_start=True, name=f"conv_{index}")
            for index, width in enumerate(self.widths)
        ]
        features = feature_maps(layers, x, SLOPE)
        return ImageConv(1, 3, rows=1, small_start=True, name="output")(features[-1]), features
