"""The parts that the built-in discriminators share."""

from collections.abc import Callable
from functools import partial

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from codec.nn.kernels.activation import leaky_relu
from codec.nn.kernels.convolution import activate_and_convolve
from codec.nn.kernels.geometry import Geometry
from codec.nn.layers import Norm, declare_bias, declare_kernel, upcast

SLOPE = 0.1
"""The negative slope of the leaky ReLUs in the period and the banded discriminators."""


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

    def __call__(self, x: Float[Array, "batch height width inputs"]) -> Float[Array, "batch height steps outputs"]:
        return self.after(lambda x: x, x)[1]

    @nn.compact
    def after(self, activation: Callable[[Array], Array], x: Array) -> tuple[Array, Array]:
        """Returns `activation(x)`, which an accelerator may rearrange, and its convolution."""
        inputs = x.shape[-1]
        fan_in = self.rows * self.taps * inputs * (3 if self.small_start else 1)
        kernel = declare_kernel(self, (self.rows, self.taps, inputs, self.features), fan_in, self.norm, axis=-1)
        above, beside = self.rows // 2 * self.dilation, self.taps // 2
        geometry = Geometry(self.stride, (self.dilation, 1), ((above, above), (beside, beside)))
        return activate_and_convolve(activation, x, kernel.astype(x.dtype), geometry, declare_bias(self, self.features))


def feature_maps(layers: list[ImageConv], x: Array, slope: float) -> list[Array]:
    """Run the layers in turn, each followed by a leaky ReLU, and return every result.

    On an accelerator all but the last are rearranged among zeros, and scaled so that their mean distances stay.
    """
    activation, maps = partial(leaky_relu, slope=slope), []
    x = layers[0](x)
    for layer in layers[1:]:
        activated, y = layer.after(activation, x)
        maps.append(activated if activated.size == x.size else upcast(activated) * (activated.size / x.size))
        x = y
    return [*maps, activation(x)]


def at_fixed_peak(audio: Float[Array, "batch samples channels"]) -> Float[Array, "batch samples channels"]:
    """Each example without its constant offset and with a peak of 0.8, so that its level gives nothing away."""
    centred = audio - audio.mean(1, keepdims=True)
    return 0.8 * centred / (jnp.abs(centred).max((1, 2), keepdims=True) + 1e-9)
