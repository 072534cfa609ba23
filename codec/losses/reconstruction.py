"""The losses that compare decoded audio with the original. Each is a mean over examples, in at least float32."""

import jax.numpy as jnp
from jaxtyping import Array
from pydantic import PositiveFloat

from codec.config.registry import LOSSES
from codec.config.schema import Window
from codec.losses.interface import Audio, Loss, Scalar
from codec.nn.layers import upcast
from codec.nn.spectrum import mel_filters, power_of, stft

MEL_BANDS, MEL_LOWEST_HZ, MEL_FLOOR = 64, 64.0, 1e-5


@LOSSES.register("waveform")
class WaveformLoss(Loss):
    def __call__(self, decoded: Audio, original: Audio) -> Scalar:
        return l1(decoded, original)


@LOSSES.register("mel")
class MelLoss(Loss):
    windows: tuple[Window, ...] = (64, 128, 256, 512, 1024)
    excess: PositiveFloat = 1.0
    """The factor on the logarithm's squared error wherever the decoded audio has more power than the original."""

    def __call__(self, decoded: Audio, original: Audio) -> Scalar:
        """L1 on mel power plus the squared error of its logarithm, averaged over both and over window sizes."""
        total = jnp.zeros((), decoded.dtype)
        for window in self.windows:
            a, b = (_mel_power(audio, self.sample_rate, window) for audio in (decoded, original))
            error = jnp.log10(MEL_FLOOR + a) - jnp.log10(MEL_FLOOR + b)
            total += l1(a, b) + jnp.mean(jnp.where(error > 0, self.excess, 1) * jnp.square(error))
        return total / (2 * len(self.windows))


def l1(a: Array, b: Array) -> Scalar:
    difference = upcast(a) - upcast(b)
    # jnp.abs has slope 1 at zero, which would push on silence that is already right.
    return jnp.mean(difference * jnp.sign(difference))


def _mel_power(audio: Audio, sample_rate: int, window: int) -> Array:
    hop = window // 4
    x = jnp.pad(audio.swapaxes(1, 2), ((0, 0), (0, 0), ((window - hop) // 2,) * 2), mode="reflect")
    spectrum = stft(jnp.pad(x, ((0, 0), (0, 0), (0, -x.shape[-1] % hop))), window)
    filters = jnp.asarray(mel_filters(sample_rate, window, MEL_BANDS, MEL_LOWEST_HZ), audio.dtype)
    return jnp.matmul(power_of(spectrum), filters, precision="highest")
