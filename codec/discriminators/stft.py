"""The multi-scale STFT discriminator."""

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from codec.config.architecture import Norm
from codec.nn.kernels.convolution import conv2d
from codec.nn.kernels.geometry import Geometry
from codec.nn.layers import declare_bias, declare_kernel
from codec.nn.spectrum import stft

DiscriminatorOutput = tuple[Array, list[Array]]
"""Logits, and the feature maps that led to them."""


class SpectrogramConv(nn.Module):
    features: int
    taps: int
    """Along frequency. There are always three along time."""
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


class DiscriminatorScale(nn.Module):
    window: int
    filters: int
    leaky_slope: float = 0.3
    dtype: DTypeLike | None = None
    """Of the convolutions. The STFT keeps the audio's."""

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


class Discriminator(nn.Module):
    windows: tuple[int, ...]
    filters: int
    leaky_slope: float = 0.3

    @nn.compact
    def __call__(self, audio: Float[Array, "batch samples channels"]) -> list[DiscriminatorOutput]:
        return [
            DiscriminatorScale(window, self.filters, self.leaky_slope, name=f"scale_{index}")(audio)
            for index, window in enumerate(self.windows)
        ]
