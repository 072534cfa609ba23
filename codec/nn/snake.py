"""Snake (Ziyin et al., arXiv 2006.08195), and the weight-normed convolutions that follow it in arXiv 2306.06546.

All of them pad with zeros at both ends, and start from the weights that PyTorch gives a new convolution.
"""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array

from codec.nn.interface import Layer, Variables
from codec.nn.kernels import fourier, platforms
from codec.nn.kernels.convolution import conv1d
from codec.nn.kernels.sine import sine_squared
from codec.nn.layers import as_two_taps, declare, declare_bias, declare_kernel, fold_gain, upcast
from codec.nn.padding import Lengths, Signal, within


def snake(module: nn.Module, x: Signal) -> Signal:
    """x + sin(alpha x)^2 / alpha, with a learnt frequency for each channel. The phase is at least float32."""
    channels = x.shape[-1]
    alpha = declare(module, "alpha", (channels,), lambda _: jnp.ones(channels, jnp.float32))
    return (_snake_recomputed if platforms.wants_accelerator_gradients() else _snake)(alpha, x)


def _snake(alpha: Array, x: Signal) -> Signal:
    wide = upcast(x)
    return (wide + sine_squared(alpha * wide) * (1 / (alpha + 1e-9))).astype(x.dtype)


def _gradients_from_input(saved: tuple[Array, Signal], cotangent: Signal) -> tuple[Array, Signal]:
    """An accelerator computes the sines again sooner than it reads them. The barrier keeps XLA from storing them."""
    alpha, x = saved
    return jax.vjp(_snake, jax.lax.optimization_barrier(alpha), x)[1](cotangent)


_snake_recomputed = jax.custom_vjp(_snake)
_snake_recomputed.defvjp(lambda *given: (_snake(*given), given), _gradients_from_input)


def _pytorch_kernel(module: nn.Module, shape: tuple[int, ...], fan_in: int, axis: int) -> Array:
    """Uniform within 1 / sqrt(fan_in), which is a third of LeCun's variance."""
    return declare_kernel(module, shape, 3 * fan_in, "weight", axis)


def _until_the_end(x: Signal, lengths: Lengths, ignored: int) -> Signal:
    """Zeros in place of each row's last `ignored` steps, and of all that lies beyond its length."""
    if lengths is None and not ignored:
        return x
    ends = jnp.full(len(x), x.shape[1]) if lengths is None else lengths
    return jnp.where(within(x, ends - ignored), x, 0)


class SnakeConv(Layer):
    """Snake, then a centred convolution. The input's length and `taps` must be multiples of `stride`."""

    features: int
    taps: int
    stride: int = 1
    dilation: int = 1
    activate: bool = True
    """Apply Snake to the input."""
    ignored: int = 0
    """The convolution sees zeros in place of this many steps at the end of its input."""

    @nn.nowrap
    def folded(self, params: Variables) -> Variables:
        """On a CPU, a long and wide kernel is also replaced by its spectrum."""
        params = fold_gain(params, (0, 1))
        on_a_cpu = (platforms.forced() or platforms.current_device().platform) == "cpu"
        if on_a_cpu and self.stride == 1 and fourier.pays(*params["kernel"].shape):
            rest = {name: value for name, value in params.items() if name != "kernel"}
            return rest | {"spectrum": fourier.spectrum(params["kernel"])}
        return params

    @nn.nowrap
    def output_length(self, length: Array | int) -> Array | int:
        return length // self.stride

    @property
    def reach(self) -> tuple[int, int]:
        left, right = self._zeros
        return left, right + self.ignored

    @property
    def _zeros(self) -> tuple[int, int]:
        total = (self.taps - 1) * self.dilation + 1 - self.stride
        return total - total // 2, total // 2

    @nn.compact
    def __call__(self, x: Signal, lengths: Lengths = None) -> Signal:
        x = _until_the_end(snake(self, x) if self.activate else x, lengths, self.ignored)
        inputs, zeros = x.shape[-1], self._zeros
        if self.has_variable("params", "spectrum"):
            y = fourier.convolve(x, self.get_variable("params", "spectrum"), self.taps, self.dilation, zeros[0])
            return y + declare_bias(self, self.features).astype(x.dtype)
        kernel = _pytorch_kernel(self, (self.taps, inputs, self.features), self.taps * inputs, axis=-1)
        if self.stride > 1:
            x, zeros = jnp.pad(x, ((0, 0), zeros, (0, 0))), (0, 0)
        bias = declare_bias(self, self.features)
        return conv1d(x, kernel.astype(x.dtype), self.stride, self.dilation, zeros, bias=bias)


class SnakeUpsample(Layer):
    """Snake, then a centred transposed convolution whose kernel spans two strides."""

    features: int
    stride: int
    ignored: int = 0
    """The convolution sees zeros in place of this many steps at the end of its input."""

    @nn.nowrap
    def folded(self, params: Variables) -> Variables:
        return fold_gain(params, (1, 2))

    @nn.nowrap
    def input_axes(self, name: str, ndim: int) -> int:
        return 1 if name == "kernel" else 0

    @nn.nowrap
    def output_length(self, length: Array | int) -> Array | int:
        return length * self.stride

    @property
    def reach(self) -> tuple[int, int]:
        return 1, 1 + self.ignored

    @nn.compact
    def __call__(self, x: Signal, lengths: Lengths = None) -> Signal:
        (batch, steps, inputs), taps = x.shape, 2 * self.stride
        fan_in = taps * self.features  # PyTorch counts a transposed convolution's outputs.
        kernel = _pytorch_kernel(self, (inputs, taps, self.features), fan_in, axis=0)
        shape, bound = (self.features,), 1 / math.sqrt(fan_in)
        bias = declare(self, "bias", shape, lambda key: jax.random.uniform(key, shape, jnp.float32, -bound, bound))
        x = _until_the_end(snake(self, x), lengths, self.ignored)
        y = conv1d(x, as_two_taps(kernel.astype(x.dtype)), zeros=(1, 1), bias=jnp.tile(bias, self.stride))
        start = self.stride - self.stride // 2
        return y.reshape(batch, -1, self.features)[:, start : start + steps * self.stride]


class SnakeResidual(Layer):
    """A dilated convolution and a pointwise one, each after its own Snake, added to the input."""

    taps: int
    dilation: int
    ignored: int = 0
    """The dilated convolution sees zeros in place of this many steps at the end of its input."""

    @property
    def _dilated(self) -> SnakeConv:
        """The convolution with several taps, for the questions whose answers do not depend on its width."""
        return SnakeConv(1, self.taps, dilation=self.dilation, ignored=self.ignored, parent=None)

    @property
    def reach(self) -> tuple[int, int]:
        return self._dilated.reach

    @nn.nowrap
    def folded(self, params: Variables) -> Variables:
        return {"dilated": self._dilated.folded(params["dilated"]), "pointwise": fold_gain(params["pointwise"], (0, 1))}

    @nn.compact
    def __call__(self, x: Signal, lengths: Lengths = None) -> Signal:
        width = x.shape[-1]
        y = SnakeConv(width, self.taps, dilation=self.dilation, ignored=self.ignored, name="dilated")(x, lengths)
        return x + SnakeConv(width, 1, name="pointwise")(y)
