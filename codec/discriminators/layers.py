"""The parts that the built-in discriminators share."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from codec.nn.kernels.convolution import conv2d
from codec.nn.kernels.geometry import Geometry
from codec.nn.layers import Norm, declare_bias, declare_kernel

DAC_SLOPE = 0.1
"""The negative slope of the leaky ReLUs in DAC's discriminators."""


class ImageConv(nn.Module):
    """A convolution over a channels-last image, padded with zeros so that only the stride changes the size."""

    features: int
    taps: int
    """The kernel's size along the width, which is the axis that `stride` applies to."""
    stride: int = 1
    dilation: int = 1
    """The dilation along the height."""
    rows: int = 3
    """The kernel's size along the height."""
    norm: Norm = "weight"
    small_start: bool = False
    """Start with a third of LeCun's variance, as PyTorch does. Without the balancer, this sets a loss's first size."""

    @nn.compact
    def __call__(self, x: Float[Array, "batch height width inputs"]) -> Float[Array, "batch height steps outputs"]:
        inputs = x.shape[-1]
        fan_in = self.rows * self.taps * inputs * (3 if self.small_start else 1)
        kernel = declare_kernel(self, (self.rows, self.taps, inputs, self.features), fan_in, self.norm, axis=-1)
        above, beside = self.rows // 2 * self.dilation, self.taps // 2
        geometry = Geometry(self.stride, (self.dilation, 1), ((above, above), (beside, beside)))
        return conv2d(x, kernel.astype(x.dtype), geometry) + declare_bias(self, self.features).astype(x.dtype)


def feature_maps(layers: list[ImageConv], x: Array, slope: float) -> list[Array]:
    """Run the layers in turn, each followed by a leaky ReLU, and return every result."""
    maps = []
    for layer in layers:
        x = layer(x)
        x = jnp.where(x > 0, x, slope * x)
        maps.append(x)
    return maps


def at_fixed_peak(audio: Float[Array, "batch samples channels"]) -> Float[Array, "batch samples channels"]:
    """Each example without its constant offset and with a peak of 0.8, so that its level gives nothing away."""
    centred = audio - audio.mean(1, keepdims=True)
    return 0.8 * centred / (jnp.abs(centred).max((1, 2), keepdims=True) + 1e-9)
