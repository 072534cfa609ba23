"""What codes cost under a language model that is in training, computed on the default device."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from codec.audio.reading import fit
from codec.bitstream import predictor
from codec.config.language import LanguageRun

_FRAMES = 256
"""The integer model takes this many frames at a time, so that each number of codebooks compiles once."""


def bits_a_code(
    config: LanguageRun,
    params: Any,
    segments: Sequence[np.ndarray],
    used: int,
    check_stop: Callable[[], None] = lambda: None,
) -> float:
    """What the range coder would take for a code of the first `used` codebooks of [frames, codebooks] segments."""
    span, weights = config.lm.frames, jax.device_put(predictor.to_integers(params))
    # Each segment starts without a past.
    padded = [np.pad(codes[:, :used].astype(np.int32), ((span, 0), (0, 0)), constant_values=-1) for codes in segments]
    history = np.concatenate(padded)
    frames = np.flatnonzero(history[:, 0] >= 0)
    total = 0.0
    for first in range(0, len(frames), _FRAMES):
        check_stop()
        chosen = frames[first : first + _FRAMES]
        windows = history[chosen[:, None] + np.arange(-span, 1)]
        with jax.enable_x64(True):
            frequencies = np.asarray(_frequencies(weights, fit(windows, _FRAMES)))
        total += float(np.log2(predictor.TOTAL / frequencies[:, : len(chosen)]).sum())
    return total / (used * len(frames))


@jax.jit
def _frequencies(
    weights: predictor.Weights, windows: Int[Array, "frames window codebooks"]
) -> Int[Array, "codebooks frames"]:
    """The frequency with which each code of each window's last frame is coded. It needs 64 bits."""
    summary, present = predictor.summarise(weights, windows[:, :-1]), windows[:, -1]
    stages = jnp.arange(present.shape[1])

    def of_stage(stage: Array) -> Array:
        odds = predictor.guess(weights, summary, jnp.where(stages < stage, present, -1))
        shares, codes = predictor.shares(odds.astype(jnp.int64)), present[:, stage]
        own = jnp.take_along_axis(shares, codes[:, None], -1)[:, 0]
        return jnp.where(codes == 0, own + predictor.TOTAL - shares.sum(-1), own)

    return jax.lax.map(of_stage, stages)
