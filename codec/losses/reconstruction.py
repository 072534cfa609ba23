"""The losses. Each is a mean over examples, and is computed in at least float32."""

from collections.abc import Sequence

import jax.numpy as jnp
from jaxtyping import Array, Float

from codec.nn.layers import widen
from codec.nn.spectrum import mel_filters, stft

Audio = Float[Array, "batch samples channels"]
Scalar = Float[Array, ""]

MEL_BANDS, MEL_LOWEST_HZ, MEL_FLOOR = 64, 64.0, 1e-5


def l1(a: Array, b: Array) -> Scalar:
    difference = widen(a) - widen(b)
    # jnp.abs has slope 1 at zero, which would push on silence that is already right.
    return jnp.mean(difference * jnp.sign(difference))


def mel(decoded: Audio, original: Audio, sample_rate: int, windows: Sequence[int]) -> Scalar:
    """L1 on mel power plus the squared error of its logarithm, averaged over both and over window sizes."""
    total = jnp.zeros((), decoded.dtype)
    for window in windows:
        a, b = (_mel_power(audio, sample_rate, window) for audio in (decoded, original))
        total += l1(a, b) + jnp.mean(jnp.square(jnp.log10(MEL_FLOOR + a) - jnp.log10(MEL_FLOOR + b)))
    return total / (2 * len(windows))


def _mel_power(audio: Audio, sample_rate: int, window: int) -> Array:
    hop = window // 4
    x = jnp.pad(audio.swapaxes(1, 2), ((0, 0), (0, 0), ((window - hop) // 2,) * 2), mode="reflect")
    spectrum = stft(jnp.pad(x, ((0, 0), (0, 0), (0, -x.shape[-1] % hop))), window)
    filters = jnp.asarray(mel_filters(sample_rate, window, MEL_BANDS, MEL_LOWEST_HZ), audio.dtype)
    return jnp.matmul(jnp.square(spectrum.real) + jnp.square(spectrum.imag), filters, precision="highest")


def adversarial(decoded_logits: Array) -> Scalar:
    return -jnp.mean(widen(decoded_logits))


def feature(decoded_maps: Sequence[Array], original_maps: Sequence[Array]) -> Scalar:
    return jnp.mean(jnp.stack([l1(a, b) for a, b in zip(decoded_maps, original_maps, strict=True)]))


def hinge(decoded_logits: Array, original_logits: Array) -> Scalar:
    return jnp.mean(jnp.maximum(1 + widen(decoded_logits), 0)) + jnp.mean(jnp.maximum(1 - widen(original_logits), 0))
