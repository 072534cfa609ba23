"""The STFT and the mel filters that the discriminator and the losses share."""

from functools import cache

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Complex, Float


def stft(x: Float[Array, "*batch samples"], window: int) -> Complex[Array, "*batch frames bins"]:
    """Whole frames only, with a hop of a quarter window and a periodic Hann window of unit energy."""
    hop = window // 4
    hops = x[..., : x.shape[-1] // hop * hop].reshape(*x.shape[:-1], -1, hop)
    count = hops.shape[-2] - 3
    # Slices, because a gather's gradient is a slow scatter.
    frames = jnp.concatenate([hops[..., start : start + count, :] for start in range(4)], axis=-1)
    hann = np.hanning(window + 1)[:-1]
    return jnp.fft.rfft(frames * jnp.asarray(hann / np.linalg.norm(hann), x.dtype))


@cache
def mel_filters(sample_rate: int, window: int, bands: int, lowest_hz: float) -> Float[np.ndarray, "bins bands"]:
    """Triangles of height one, evenly spaced on the HTK mel scale up to half the sample rate."""
    edges = np.geomspace(lowest_hz + 700, sample_rate // 2 + 700, bands + 2) - 700
    bins = np.linspace(0, sample_rate // 2, window // 2 + 1)
    return np.stack([np.interp(bins, edges[band : band + 3], [0, 1, 0]) for band in range(bands)], axis=1)
