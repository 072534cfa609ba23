"""Stacked LSTM layers with a skip connection."""

import math
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from codec.nn.interface import Layer, Variables
from codec.nn.kernels import platforms
from codec.nn.kernels.lstm_cell import recur
from codec.nn.layers import declare, declare_bias, upcast
from codec.nn.padding import Lengths, Signal

_CACHED_BYTES = 16 << 20
"""A kernel of this size stays in a GPU's cache from one step to the next."""
_SHUT = -1e4


class Weights(NamedTuple):
    from_input: Array
    from_hidden: Array
    bias: Array


class LSTM(Layer):
    """Stacked layers with a skip connection. Gates are in PyTorch's order: input, forget, cell, output."""

    layers: int

    @property
    def recurrent(self) -> bool:
        return True

    @nn.nowrap
    def initial_carry(self, params: Variables, rows: int) -> Variables:
        zeros = np.zeros((rows, len(params["hidden_kernel_0"])), np.float32)
        return {f"layer_{index}": (zeros, zeros) for index in range(self.layers)}

    @nn.compact
    def __call__(self, x: Signal, lengths: Lengths = None) -> Signal:
        width = x.shape[-1]
        shape, bound = (width, 4 * width), 1 / math.sqrt(width)

        def kernel(name: str) -> Array:
            value = declare(self, name, shape, lambda key: jax.random.uniform(key, shape, jnp.float32, -bound, bound))
            return value.astype(x.dtype)

        def layer(index: int) -> Weights:
            from_input, from_hidden = kernel(f"input_kernel_{index}"), kernel(f"hidden_kernel_{index}")
            # One bias would do; two keep PyTorch's checkpoints exact in both directions.
            bias = sum(declare_bias(self, 4 * width, f"{side}_bias_{index}") for side in ("input", "hidden"))
            return Weights(from_input, from_hidden, jnp.asarray(bias, x.dtype))

        layers, y = [layer(index) for index in range(self.layers)], x.swapaxes(0, 1)
        if self._runs_as_wavefront(layers):
            return x + _wavefront(layers[0], layers[1], y).swapaxes(0, 1)
        for index, weights in enumerate(layers):
            zeros = jnp.zeros_like(y[0])
            carry = self.get_variable("carry", f"layer_{index}", (zeros, upcast(zeros)))
            # The input's share of the gates is one large product outside the scan.
            gates = y @ weights.from_input + weights.bias
            carry, y = recur(weights.from_hidden, carry, gates, self.get_variable("window", "span"))
            if self.is_mutable_collection("carry") and not self.is_initializing():
                self.put_variable("carry", f"layer_{index}", carry)
        return x + y.swapaxes(0, 1)

    @nn.nowrap
    def _runs_as_wavefront(self, layers: list[Weights]) -> bool:
        """It pays where launching a step takes longer than its product: on a GPU, in 16 bits."""
        stateless = not (self.is_mutable_collection("carry") or self.has_variable("carry", "layer_0"))
        pair = len(layers) == 2 and self.get_variable("window", "span") is None
        kernel = layers[0].from_hidden
        small = kernel.dtype.itemsize <= 2 and 4 * kernel.size * kernel.dtype.itemsize <= _CACHED_BYTES
        return platforms.forced() == "gpu" and stateless and pair and small


def _wavefront(first: Weights, second: Weights, x: Array) -> Array:
    """Two layers as one of twice the width, in which the second runs a step behind. That halves the steps."""
    steps, batch, width = x.shape

    def side_by_side(of_first: Array, of_second: Array) -> Array:
        """Each gate's columns for the first layer, and then those for the second."""
        parts = [part.reshape(*part.shape[:-1], 4, width) for part in (of_first, of_second)]
        return jnp.concatenate(parts, axis=-1).reshape(*of_first.shape[:-1], -1)

    rows = [
        side_by_side(first.from_hidden, second.from_input),
        side_by_side(jnp.zeros_like(first.from_hidden), second.from_hidden),
    ]
    of_first = jnp.pad(x, ((0, 1), (0, 0), (0, 0))) @ first.from_input + first.bias
    # The second layer has no input yet in the first step. Shut gates keep its state at zero.
    of_second = jnp.where(jnp.arange(steps + 1)[:, None, None] == 0, _SHUT, second.bias)
    gates = side_by_side(of_first, jnp.broadcast_to(of_second, of_first.shape))
    zeros = jnp.zeros_like(x, shape=(batch, 2 * width))
    return recur(jnp.concatenate(rows), (zeros, upcast(zeros)), gates)[1][1:, :, width:]
