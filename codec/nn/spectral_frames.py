"""From audio to one compressed spectrum a frame, and back.

Frame t lies under a sine window over hops t and t + 1. Analysis therefore looks one hop ahead, and synthesis adds each
frame's first half to the second half of the one before. A recording's first hop has no frame before it, so it fades in.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from codec.nn.interface import Layer
from codec.nn.layers import widen
from codec.nn.padding import Lengths, Signal, within

GAIN = 6.0
"""Brings the compressed bins of speech at an ordinary level to about one."""
EXPONENT = 0.4
"""Each bin's magnitude is raised to this, which narrows their range."""
POWER_FLOOR = 1e-8
"""Added to each bin's power. Compression would otherwise magnify the rounding in silent bins."""
DIRECTION_FLOOR = 1e-3
"""Added to a direction's squared length, which bounds its gradient."""


def sine_window(hop: int) -> np.ndarray:
    """Two hops long. Its squares, a hop apart, add up to one."""
    return np.sin(np.pi * (np.arange(2 * hop) + 0.5) / (2 * hop))


def spectrum_width(hop: int, channels: int) -> int:
    """The values in a frame: three for each bin of each channel."""
    return 3 * channels * (hop + 1)


class Analysis(Layer):
    """Gives the real parts, the imaginary parts and the magnitudes of each frame's compressed bins."""

    hop: int

    @nn.nowrap
    def output_length(self, length: Array | int) -> Array | int:
        return -(-length // self.hop)

    @property
    def reach(self) -> tuple[int, int]:
        return 0, self.hop

    @property
    def held_steps(self) -> int:
        return self.hop

    def __call__(self, x: Signal, lengths: Lengths = None) -> Signal:
        audio = widen(x if lengths is None else jnp.where(within(x, lengths), x, 0))
        if not self.streaming:
            audio = jnp.pad(audio, ((0, 0), (0, -x.shape[1] % self.hop + self.hop), (0, 0)))
        else:
            audio = jnp.concatenate([self.get_variable("past", "input", audio[:, :0]), audio], axis=1)
            self.put_variable("past", "input", audio[:, -self.hop :])
        hops = audio.reshape(len(x), -1, self.hop, x.shape[-1]).swapaxes(2, 3)
        frames = jnp.concatenate([hops[:, :-1], hops[:, 1:]], axis=-1)
        spectrum = jnp.fft.rfft(frames * jnp.asarray(GAIN * sine_window(self.hop) / self.hop**0.5, audio.dtype))
        power = jnp.square(spectrum.real) + jnp.square(spectrum.imag)
        factor = jnp.exp((EXPONENT - 1) / 2 * jnp.log(power + POWER_FLOOR))
        parts = [spectrum.real * factor, spectrum.imag * factor, jnp.sqrt(power + POWER_FLOOR) * factor]
        return jnp.concatenate(parts, axis=-1).reshape(*frames.shape[:2], -1).astype(x.dtype)


class Synthesis(Layer):
    """Takes a direction in the complex plane, as two values, and a compressed magnitude before softplus, for each bin.

    With a magnitude of its own, a bin whose phase is uncertain keeps its loudness.
    """

    hop: int

    @nn.nowrap
    def output_length(self, length: Array | int) -> Array | int:
        return length * self.hop

    @property
    def reach(self) -> tuple[int, int]:
        return 1, 0

    def __call__(self, x: Signal, lengths: Lengths = None) -> Signal:
        real, imaginary, size = jnp.split(widen(x).reshape(*x.shape[:2], -1, 3 * (self.hop + 1)), 3, axis=-1)
        magnitude = jnp.exp(jnp.log(jax.nn.softplus(size) + 1e-12) / EXPONENT)
        factor = magnitude * jax.lax.rsqrt(jnp.square(real) + jnp.square(imaginary) + DIRECTION_FLOOR)
        # The first and the last bin of a real signal have no imaginary part, and not every FFT ignores one.
        inner_bins = np.arange(self.hop + 1) % self.hop > 0
        frames = jnp.fft.irfft(jax.lax.complex(real * factor, jnp.where(inner_bins, imaginary * factor, 0)))
        frames *= jnp.asarray(sine_window(self.hop) * self.hop**0.5 / GAIN, frames.dtype)
        first_halves, second_halves = jnp.split(frames, 2, axis=-1)
        hops = first_halves + self.one_step_earlier(second_halves)
        return hops.swapaxes(2, 3).reshape(len(x), -1, hops.shape[2]).astype(x.dtype)
