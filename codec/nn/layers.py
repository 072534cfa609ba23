"""Linear layers and convolutions along time.

A layer computes in its input's dtype; weights and norms are at least float32. When the `past` collection
is mutable, a causal layer leaves there what it needs to go on with the next chunk.
"""

import math
from collections.abc import Callable
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from codec.nn.interface import Layer, Variables
from codec.nn.kernels.activation import elu
from codec.nn.kernels.convolution import conv1d
from codec.nn.padding import Lengths, Signal, pad, within

AnyArray = Array | np.ndarray
Norm = Literal["weight", "group", "none"]


def upcast(x: AnyArray) -> Array:
    """The same values in float32, or in float64 if they are."""
    return jnp.asarray(x, jnp.promote_types(x.dtype, jnp.float32))


def declare(module: nn.Module, name: str, shape: tuple[int, ...], make: Callable[[Array], Array]) -> Array:
    """`module.param`, which would trace `make` at every call to check the shape. That is much of a command's start."""
    value = module.get_variable("params", name)
    return jnp.asarray(value if np.shape(value) == shape else module.param(name, make))


def declare_kernel(module: nn.Module, shape: tuple[int, ...], fan_in: int, norm: Norm, axis: int) -> Array:
    """A LeCun-initialised kernel. With weight norm it has one gain for each index along `axis`."""
    bound = math.sqrt(3 / fan_in)
    kernel = declare(
        module, "kernel", shape, lambda key: jax.random.uniform(key, shape, jnp.float32) * (2 * bound) - bound
    )
    already_folded = not module.is_initializing() and not module.has_variable("params", "gain")
    if norm != "weight" or already_folded:
        return kernel
    others = tuple(index for index in range(len(shape)) if index != axis % len(shape))
    size = jnp.sqrt(jnp.sum(jnp.square(kernel), others))
    return kernel * jnp.expand_dims(declare(module, "gain", size.shape, lambda _: size) / size, others)


def fold_gain(params: Variables, axes: tuple[int, ...]) -> Variables:
    """Multiply weight norm's gain into the kernel, whose norm is taken over `axes`."""
    if "gain" not in params:
        return params
    kernel, rest = params["kernel"], {name: value for name, value in params.items() if name != "gain"}
    return rest | {"kernel": kernel * np.expand_dims(params["gain"] / np.sqrt(np.square(kernel).sum(axes)), axes)}


def declare_bias(module: nn.Module, size: int, name: str = "bias") -> Array:
    return declare(module, name, (size,), lambda _: jnp.zeros(size, jnp.float32))


def _group_norm(module: nn.Module, x: Signal, lengths: Lengths) -> Signal:
    """One group over time and channels."""
    channels = x.shape[-1]
    scale = declare(module, "norm_scale", (channels,), lambda _: jnp.ones(channels, jnp.float32))
    wide = upcast(x)

    def mean(values: Array) -> Array:
        if lengths is None:
            return values.mean((1, 2), keepdims=True)
        total = jnp.where(within(x, lengths), values, 0).sum((1, 2), keepdims=True)
        return total / (lengths[:, None, None] * channels)

    centred = wide - mean(wide)
    normed = centred * (mean(jnp.square(centred)) + 1e-5) ** -0.5
    return (normed * scale + declare_bias(module, channels, "norm_bias")).astype(x.dtype)


class Linear(Layer):
    """A matrix product and a bias, at each step on its own."""

    features: int
    scale: float = 1.0
    """The size of the first weights, as a share of LeCun's."""

    @nn.compact
    def __call__(self, x: Signal, lengths: Lengths = None) -> Signal:
        shape = x.shape[-1], self.features
        deviation = self.scale / shape[0] ** 0.5
        kernel = declare(self, "kernel", shape, lambda key: deviation * jax.random.normal(key, shape, jnp.float32))
        # One matrix of all steps gives the kernel's gradient as a plain product.
        y = x.reshape(-1, shape[0]) @ kernel.astype(x.dtype) + declare_bias(self, self.features).astype(x.dtype)
        return y.reshape(*x.shape[:-1], self.features)


class Conv(Layer):
    """ELU, then a convolution that gives ceil(steps / stride) outputs. `taps` must be a multiple of `stride`."""

    features: int
    taps: int
    stride: int = 1
    dilation: int = 1
    activate: bool = True
    """Apply ELU to the input."""
    norm: Norm = "none"
    causal: bool = True
    reflect: bool = False
    """Pad with the signal's mirror image, and not with zeros."""

    @property
    def spans_input(self) -> bool:
        return self.norm == "group"

    @property
    def startup_steps(self) -> int:
        return self.reach[0] if self.reflect else 0

    @nn.nowrap
    def folded(self, params: Variables) -> Variables:
        return fold_gain(params, (0, 1))

    @nn.nowrap
    def output_length(self, length: Array | int) -> Array | int:
        return -(-length // self.stride)

    @property
    def reach(self) -> tuple[int, int]:
        total = (self.taps - 1) * self.dilation + 1 - self.stride
        right = 0 if self.causal else total // 2
        return total - right, right

    @nn.compact
    def __call__(self, x: Signal, lengths: Lengths = None) -> Signal:
        inputs = x.shape[-1]
        kernel = declare_kernel(self, (self.taps, inputs, self.features), self.taps * inputs, self.norm, axis=-1)
        x, zeros = self._pad(elu(x) if self.activate else x, lengths)
        bias = declare_bias(self, self.features)
        y = conv1d(x, kernel.astype(x.dtype), self.stride, self.dilation, zeros, self.streaming, bias)
        if self.norm == "group":
            y = _group_norm(self, y, None if lengths is None else jnp.asarray(self.output_length(lengths)))
        return y

    def _pad(self, x: Signal, lengths: Lengths) -> tuple[Signal, tuple[int, int]]:
        """Pad the input. Also returns the zeros that are left for the convolution to add, which saves a copy."""
        left, right = self.reach
        reflect = self.reflect
        # A row's end matters only to a mirror, to a look ahead, or in a last, partial stride.
        lengths = lengths if reflect or right or self.stride > 1 else None
        whole = not any(size % self.stride for size in (left, right, x.shape[1]))
        if left == 0 or (whole and lengths is None and not reflect and not self.streaming):
            return x, (left, right)
        if self.has_variable("past", "input"):
            x = jnp.concatenate([self.get_variable("past", "input"), x], axis=1)
            if self.stride > 1:
                x = pad(x, 0, 0, self.stride, reflect, None if lengths is None else lengths + left)
        else:
            x = pad(x, left, right, self.stride, reflect, lengths)
        if self.streaming:
            self.put_variable("past", "input", x[:, -left:])
        return x, (0, 0)


class Upsample(Layer):
    """ELU, then a transposed convolution whose kernel spans two strides: an ordinary one of two taps, reshaped."""

    features: int
    stride: int
    norm: Norm = "none"
    causal: bool = True
    trim_right: float = 1.0
    """If causal, the share of the excess steps that is cut from the end. The rest is cut from the start."""

    @property
    def spans_input(self) -> bool:
        return self.norm == "group"

    @nn.nowrap
    def folded(self, params: Variables) -> Variables:
        rest = dict(fold_gain(params, (1, 2)))
        kernel = rest.pop("kernel")
        return rest | {"two_taps": np.ascontiguousarray(as_two_taps(kernel))}

    @nn.nowrap
    def input_axes(self, name: str, ndim: int) -> int:
        return 1 if name == "kernel" else 0

    @nn.nowrap
    def output_length(self, length: Array | int) -> Array | int:
        return length * self.stride

    @property
    def reach(self) -> tuple[int, int]:
        return 1, int(self.trim_left > 0)

    @property
    def trim_left(self) -> int:
        """The excess steps that are cut from the start."""
        return self.stride - (math.ceil(self.stride * self.trim_right) if self.causal else self.stride // 2)

    @nn.compact
    def __call__(self, x: Signal, lengths: Lengths = None) -> Signal:
        batch, steps, inputs = x.shape
        kernel = self.get_variable("params", "two_taps")
        if kernel is None:
            shape = inputs, 2 * self.stride, self.features
            kernel = as_two_taps(declare_kernel(self, shape, 2 * inputs, self.norm, axis=0).astype(x.dtype))
        x = elu(x if lengths is None else jnp.where(within(x, lengths), x, 0))
        # Only a norm or a trimmed start sees what the last step spills past the end.
        zeros = 1, int(self.norm == "group" or self.trim_left > 0)
        if self.streaming:
            before = self.get_variable("past", "input", jnp.zeros_like(x[:, :1]))
            x, zeros = jnp.concatenate([before, x], axis=1), (0, 0)
            self.put_variable("past", "input", x[:, -1:])
        bias = jnp.tile(declare_bias(self, self.features), self.stride)
        y = conv1d(x, kernel.astype(x.dtype), zeros=zeros, streaming=self.streaming, bias=bias)
        y = y.reshape(batch, -1, self.features)
        if self.norm == "group":
            y = _group_norm(self, y, None if lengths is None else (lengths + 1) * self.stride)
        return y[:, self.trim_left : self.trim_left + steps * self.stride]


def as_two_taps(kernel: Any) -> Any:
    """A transposed kernel [inputs, 2 * stride, features] as an ordinary one, [2, inputs, stride * features]."""
    # XLA would take a reversal for a part of the convolution, and then no longer recognise the kernel's gradient.
    return kernel.__array_namespace__().roll(kernel.reshape(len(kernel), 2, -1).swapaxes(0, 1), 1, axis=0)


class Residual(Layer):
    """A narrow convolution and a pointwise one, added to the input or to a pointwise convolution of it."""

    narrow_features: int
    taps: int
    dilation: int = 1
    convolve_shortcut: bool = False
    norm: Norm = "none"
    causal: bool = True
    reflect: bool = False

    @nn.nowrap
    def _conv(self, features: int, taps: int, **options: Any) -> Conv:
        return Conv(features, taps, norm=self.norm, causal=self.causal, reflect=self.reflect, **options)

    @property
    def _narrow(self) -> Conv:
        """The only convolution with several taps, which therefore decides how the unit depends on its input."""
        return self._conv(self.narrow_features, self.taps, dilation=self.dilation, parent=None)

    @property
    def reach(self) -> tuple[int, int]:
        return self._narrow.reach

    @property
    def spans_input(self) -> bool:
        return self._narrow.spans_input

    @property
    def startup_steps(self) -> int:
        return self._narrow.startup_steps

    @nn.nowrap
    def folded(self, params: Variables) -> Variables:
        return {name: fold_gain(own, (0, 1)) for name, own in params.items()}

    @nn.compact
    def __call__(self, x: Signal, lengths: Lengths = None) -> Signal:
        width = x.shape[-1]
        y = self._conv(self.narrow_features, self.taps, dilation=self.dilation, name="narrow")(x, lengths)
        y = self._conv(width, 1, name="widen")(y, lengths)
        if self.convolve_shortcut:
            x = self._conv(width, 1, activate=False, name="shortcut")(x, lengths)
        return x + y
