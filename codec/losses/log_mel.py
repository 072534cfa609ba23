"""The distance between logarithms of mel magnitudes at several window sizes, as in Kumar et al. (2023)."""

import jax.numpy as jnp
from jaxtyping import Array

from codec.config.registry import LOSSES
from codec.config.schema import Window
from codec.losses.interface import Audio, Loss, Scalar
from codec.losses.reconstruction import l1
from codec.nn.spectrum import slaney_mel_filters, stft

FLOOR = 1e-5


@LOSSES.register("log_mel")
class LogMelLoss(Loss):
    """The mean absolute difference at each window, summed. A window has 5 bands for each 32 of its samples."""

    windows: tuple[Window, ...] = (32, 64, 128, 256, 512, 1024, 2048)

    def __call__(self, decoded: Audio, original: Audio) -> Scalar:
        total = jnp.zeros((), decoded.dtype)
        for window in self.windows:
            total += l1(self._log_mel(decoded, window), self._log_mel(original, window))
        return total

    def _log_mel(self, audio: Audio, window: int) -> Array:
        centred = jnp.pad(audio.swapaxes(1, 2), ((0, 0), (0, 0), (window // 2, window // 2)), mode="reflect")
        magnitudes = jnp.abs(stft(centred, window, unit_energy=False))
        filters = jnp.asarray(slaney_mel_filters(self.sample_rate, window, 5 * window // 32), audio.dtype)
        return jnp.log10(jnp.maximum(jnp.matmul(magnitudes, filters, precision="highest"), FLOOR))
