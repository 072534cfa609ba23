"""Changing the sample rate inside a compiled program, with a polyphase filter."""

import math
from fractions import Fraction

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from codec.nn.layers import AnyArray

_ZERO_CROSSINGS = 32
"""Of the windowed sinc, on each side."""
_CUTOFF = 0.95
"""As a share of the highest frequency that both rates can hold."""
_KAISER_BETA = 8.0


def resample(audio: Float[AnyArray, "batch samples"], rate: int, new_rate: int) -> Float[Array, "batch resampled"]:
    """The audio is cut into blocks. One matrix gives a block's new samples from it and its two neighbours."""
    if rate == new_rate:
        return jnp.asarray(audio)
    kernel = _kernel(Fraction(new_rate, rate).limit_denominator(1000))
    block, length = len(kernel) // 3, math.ceil(audio.shape[1] * new_rate / rate)
    count = max(math.ceil(length / kernel.shape[1]), math.ceil(audio.shape[1] / block))
    padded = jnp.pad(audio, ((0, 0), (block, (count + 1) * block - audio.shape[1])))
    blocks = padded.reshape(len(audio), count + 2, block)
    with_neighbours = jnp.concatenate([blocks[:, start : start + count] for start in range(3)], axis=-1)
    return (with_neighbours @ kernel.astype(audio.dtype)).reshape(len(audio), -1)[:, :length]


def _kernel(ratio: Fraction) -> Float[np.ndarray, "old new"]:
    """A block is a whole number of samples at both rates, and at least as long as the filter reaches."""
    cutoff = _CUTOFF * min(1, float(ratio))
    reach = _ZERO_CROSSINGS / cutoff
    periods = math.ceil(reach / ratio.denominator)
    block = periods * ratio.denominator
    distances = np.arange(-block, 2 * block)[:, None] - np.arange(periods * ratio.numerator) / float(ratio)
    window = np.i0(_KAISER_BETA * np.sqrt(np.maximum(1 - np.square(distances / reach), 0))) / np.i0(_KAISER_BETA)
    return np.where(np.abs(distances) < reach, cutoff * np.sinc(cutoff * distances) * window, 0)
