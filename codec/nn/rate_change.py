"""Causal, linear changes of rate. Each kernel spans two strides, keeps the number of channels, and has no bias."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array

from codec.nn.interface import Layer
from codec.nn.kernels.convolution import conv1d
from codec.nn.layers import declare_kernel
from codec.nn.padding import Lengths, Signal


def _after_the_past(layer: Layer, x: Signal, padding: Signal) -> Signal:
    """The input after the end of the stream's previous chunk, or after `padding` at the start of a recording."""
    x = jnp.concatenate([layer.get_variable("past", "input", padding), x], axis=1)
    if layer.streaming:
        layer.put_variable("past", "input", x[:, -padding.shape[1] :])
    return x


class Downsample(Layer):
    """A strided convolution over whole strides, which sees copies of the first step before the start."""

    stride: int

    @nn.nowrap
    def output_length(self, length: Array | int) -> Array | int:
        return length // self.stride

    @property
    def reach(self) -> tuple[int, int]:
        return self.stride, 0

    @nn.compact
    def __call__(self, x: Signal, lengths: Lengths = None) -> Signal:
        taps, width = 2 * self.stride, x.shape[-1]
        kernel = declare_kernel(self, (taps, width, width), taps * width, "none", axis=-1)
        x = _after_the_past(self, x, jnp.repeat(x[:, :1], self.stride, axis=1))
        return conv1d(x, kernel.astype(x.dtype), self.stride, streaming=self.streaming)


class DepthwiseUpsample(Layer):
    """A transposed convolution of each channel on its own. Its kernel is [taps, channels]."""

    stride: int

    @nn.nowrap
    def output_length(self, length: Array | int) -> Array | int:
        return length * self.stride

    @property
    def reach(self) -> tuple[int, int]:
        return 1, 0

    @nn.nowrap
    def input_axes(self, name: str, ndim: int) -> int:
        return 0

    @nn.compact
    def __call__(self, x: Signal, lengths: Lengths = None) -> Signal:
        batch, _, width = x.shape
        kernel = declare_kernel(self, (2 * self.stride, width), 2, "none", axis=-1).astype(x.dtype)
        x = _after_the_past(self, x, jnp.zeros_like(x[:, :1]))[:, :, None]
        y = x[:, 1:] * kernel[: self.stride] + x[:, :-1] * kernel[self.stride :]
        return y.reshape(batch, -1, width)


class Unfold(Layer):
    """Divides the channels of each step among `stride` steps."""

    stride: int

    @nn.nowrap
    def output_length(self, length: Array | int) -> Array | int:
        return length * self.stride

    def __call__(self, x: Signal, lengths: Lengths = None) -> Signal:
        return x.reshape(len(x), -1, x.shape[-1] // self.stride)
