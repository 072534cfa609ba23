"""A causal block with a gated perceptron, which runs at the frame rate."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from codec.nn.interface import Layer
from codec.nn.layers import Linear, upcast
from codec.nn.padding import Lengths, Signal


class GatedBlock(Layer):
    """Adds to each step a SiLU-gated perceptron of that step and the one before."""

    @property
    def reach(self) -> tuple[int, int]:
        return 1, 0

    @nn.compact
    def __call__(self, x: Signal, lengths: Lengths = None) -> Signal:
        width = x.shape[-1]
        # Unlike an RMS norm, this leaves quiet steps small, so the block knows the level.
        y = x * jax.lax.rsqrt(jnp.square(upcast(x)).mean(-1, keepdims=True) + 1).astype(x.dtype)
        y = jnp.concatenate([self.one_step_earlier(y), y], axis=-1)
        # Muon's work on two matrices is less than half of that on one which holds both.
        gate, value = Linear(width, name="gate")(y), Linear(width, name="value")(y)
        return x + Linear(width, scale=0.3, name="output")(jax.nn.silu(gate) * value)
