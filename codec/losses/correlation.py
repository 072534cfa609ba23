"""A loss on the shape of the waveform, which leaves its loudness to the other losses."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from codec.config.registry import LOSSES
from codec.config.schema import Window
from codec.losses.interface import Audio, Loss, Scalar
from codec.nn.spectrum import stft

POWER_FLOOR = 1e-7


@LOSSES.register("correlation")
class CorrelationLoss(Loss):
    """One minus the correlation of the decoded and the original audio in each window, averaged over the windows.

    An L1 or L2 loss turns the output down wherever its phase is uncertain, which flattens the loud parts of speech.
    This loss is the same at any gain.
    """

    window: Window = 1024

    def __call__(self, decoded: Audio, original: Audio) -> Scalar:
        ours, theirs = (stft(audio.swapaxes(1, 2), self.window) for audio in (decoded, original))
        powers = (_mean_product(ours, ours) + POWER_FLOOR) * (_mean_product(theirs, theirs) + POWER_FLOOR)
        return jnp.mean(1 - _mean_product(ours, theirs) * jax.lax.rsqrt(powers))


def _mean_product(a: Array, b: Array) -> Array:
    return (a.real * b.real + a.imag * b.imag).mean(-1)
