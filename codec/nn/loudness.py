"""The loudness scale. These functions take NumPy or JAX arrays, channels-last."""

from typing import Any

import numpy as np


def energies(audio: Any) -> tuple[Any, Any]:
    """The energy of the mono mix, and the mean energy of a channel. Both add up over chunks."""
    return (audio.mean(-1) ** 2).sum(-1), (audio**2).mean(-1).sum(-1)


def scale_from(mix: Any, channel: Any, samples: int) -> Any:
    """The mono mix's RMS, as in the PyTorch tools, unless the channels cancel and the mix is 12 dB below them."""
    energy = mix + (16 * mix < channel) * (channel - mix)
    return (energy / samples) ** 0.5 + 1e-8


def scale_of(audio: Any) -> Any:
    return scale_from(*energies(audio), audio.shape[-2])


def normalised(audio: np.ndarray, enabled: bool) -> tuple[np.float32 | None, np.ndarray]:
    """One segment's scale, summed in float64 so that it does not depend on chunking, and the audio divided by it."""
    if not enabled:
        return None, audio
    scale = np.float32(scale_of(audio.astype(np.float64)))
    return scale, audio / scale
