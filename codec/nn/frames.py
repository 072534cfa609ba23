"""Completing a recording's last frame."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array

from codec.nn.interface import Layer
from codec.nn.padding import Lengths, Signal, within


class WholeFrames(Layer):
    """Extends the audio with zeros to a whole number of frames. Without it, each strided layer pads its own input."""

    hop: int

    @nn.nowrap
    def output_length(self, length: Array | int) -> Array | int:
        return length + -length % self.hop

    def __call__(self, x: Signal, lengths: Lengths = None) -> Signal:
        x = x if lengths is None else jnp.where(within(x, lengths), x, 0)
        return jnp.pad(x, ((0, 0), (0, -x.shape[1] % self.hop), (0, 0)))
