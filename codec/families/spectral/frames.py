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
from codec.nn.layers import upcast
from codec.nn.padding import Lengths, Signal, within
from codec.nn.spectrum import power_of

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


def spectrum_width(hop: int) -> int:
    """The values for each channel of a frame: three for each bin."""
    return 3 * (hop + 1)


def analysis_window(hop: int) -> np.ndarray:
    return GAIN * sine_window(hop) / hop**0.5


def spectrum_of(frames: Array) -> Array:
    return jnp.fft.rfft(frames * jnp.asarray(analysis_window(frames.shape[-1] // 2), frames.dtype))


def expanded(size: Array) -> Array:
    """A magnitude, from its compressed form before softplus."""
    return jnp.exp(jnp.log(jax.nn.softplus(size) + 1e-12) / EXPONENT)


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
        audio = upcast(x if lengths is None else jnp.where(within(x, lengths), x, 0))
        if not self.streaming:
            audio = jnp.pad(audio, ((0, 0), (0, -x.shape[1] % self.hop + self.hop), (0, 0)))
        else:
            audio = jnp.concatenate([self.get_variable("past", "input", audio[:, :0]), audio], axis=1)
            self.put_variable("past", "input", audio[:, -self.hop :])
        hops = audio.reshape(len(x), -1, self.hop, x.shape[-1]).swapaxes(2, 3)
        frames = jnp.concatenate([hops[:, :-1], hops[:, 1:]], axis=-1)
        return self.features(frames).reshape(*frames.shape[:2], -1).astype(x.dtype)

    @nn.nowrap
    def features(self, frames: Array) -> Array:
        """From [batch, frames, channels, samples] to the same with the encoder's inputs in place of the samples."""
        spectrum = spectrum_of(frames)
        power = power_of(spectrum) + POWER_FLOOR
        factor = jnp.exp((EXPONENT - 1) / 2 * jnp.log(power))
        return jnp.concatenate([spectrum.real * factor, spectrum.imag * factor, jnp.sqrt(power) * factor], axis=-1)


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
        real, imaginary, size = jnp.split(upcast(x).reshape(*x.shape[:2], -1, 3 * (self.hop + 1)), 3, axis=-1)
        factor = expanded(size) * jax.lax.rsqrt(jnp.square(real) + jnp.square(imaginary) + DIRECTION_FLOOR)
        return self.overlap_and_add(jax.lax.complex(real * factor, imaginary * factor)).astype(x.dtype)

    @nn.nowrap
    def overlap_and_add(self, spectrum: Array) -> Signal:
        """From [batch, frames, channels, bins] to audio."""
        # The first and the last bin of a real signal have no imaginary part, and not every FFT ignores one.
        inner_bins = np.arange(self.hop + 1) % self.hop > 0
        frames = jnp.fft.irfft(jax.lax.complex(spectrum.real, jnp.where(inner_bins, spectrum.imag, 0)))
        frames *= jnp.asarray(sine_window(self.hop) * self.hop**0.5 / GAIN, frames.dtype)
        first_halves, second_halves = jnp.split(frames, 2, axis=-1)
        hops = first_halves + self.one_step_earlier(second_halves)
        return hops.swapaxes(2, 3).reshape(len(hops), -1, hops.shape[2])
