"""EnCodec's discriminator of complex spectrograms. Training uses one for each of several window sizes."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float
from pydantic import PositiveInt

from codec.config.registry import DISCRIMINATORS
from codec.config.schema import Window
from codec.discriminators.interface import Discriminator, DiscriminatorOutput
from codec.nn.kernels.convolution import conv2d
from codec.nn.kernels.geometry import Geometry
from codec.nn.layers import Norm, declare_bias, declare_kernel
from codec.nn.spectrum import stft


class SpectrogramConv(nn.Module):
    features: int
    taps: int
    """The kernel's size along frequency. Along time it is always three."""
    stride: int = 1
    dilation: int = 1
    norm: Norm = "weight"

    @nn.compact
    def __call__(self, x: Float[Array, "batch frames bins inputs"]) -> Float[Array, "batch frames out_bins outputs"]:
        inputs = x.shape[-1]
        kernel = declare_kernel(self, (3, self.taps, inputs, self.features), 3 * self.taps * inputs, self.norm, axis=-1)
        padding = (self.dilation, self.dilation), (self.taps // 2, self.taps // 2)
        y = conv2d(x, kernel.astype(x.dtype), Geometry(self.stride, (self.dilation, 1), padding))
        return y + declare_bias(self, self.features).astype(x.dtype)


@DISCRIMINATORS.register("stft")
class StftDiscriminator(Discriminator):
    """The STFT keeps the audio's precision, whatever `dtype` is."""

    window: Window = 1024
    filters: PositiveInt = 32
    leaky_slope: float = 0.3

    @nn.compact
    def __call__(self, audio: Float[Array, "batch samples channels"]) -> DiscriminatorOutput:
        spectrum = jnp.moveaxis(stft(audio.swapaxes(1, 2), self.window), 1, -1)
        x = jnp.concatenate([spectrum.real, spectrum.imag], axis=-1).astype(self.dtype or audio.dtype)
        layers = [
            SpectrogramConv(self.filters, 9, norm="none", name="conv_0"),
            *(SpectrogramConv(self.filters, 9, 2, 2**index, name=f"conv_{index + 1}") for index in range(3)),
            SpectrogramConv(self.filters, 3, name="conv_4"),
        ]
        features = []
        for layer in layers:
            x = layer(x)
            x = jnp.where(x > 0, x, self.leaky_slope * x)
            features.append(x)
        return SpectrogramConv(1, 3, name="output")(x), features
