"""Bringing audio within full scale without clipping it, by turning it down around its peaks."""

from collections.abc import Iterable, Iterator

import numpy as np

RAMP_SECONDS = 0.5
"""The gain moves no faster than between 0 and 1 in this time. A faster change is heard as distortion."""
_STEP = 1 << 16
"""The gain moves by so many units a sample. Whole numbers make the result the same for blocks of any size."""


class Limiter:
    """It adds no delay, so a live stream can use it. Audio that is far enough from any peak above 1 is unchanged."""

    def __init__(self, sample_rate: int) -> None:
        self.peak = 0.0
        """Of the audio so far, before it was turned down."""
        self.ramp_samples = round(RAMP_SECONDS * sample_rate)
        self._last_cut = 0

    def apply(self, audio: np.ndarray, following: int = 0) -> np.ndarray:
        """The next [samples, channels]. The last `following` samples are only looked at, and must be given again.

        The gain falls gradually before a peak among those. Without them, it falls with the peak's own rise.
        """
        length, peak = len(audio) - following, float(np.abs(audio).max(initial=0))
        self.peak = max(self.peak, peak)
        if not length or (peak <= 1 and not self._last_cut):
            return audio[:length]
        whole_gain, ramp = _STEP * self.ramp_samples, _STEP * np.arange(1, len(audio) + 1)
        peaks = np.fmax(np.abs(audio, dtype=np.float64).max(1), 1)
        cuts = np.ceil(whole_gain * (1 - 1 / peaks)).astype(np.int64)
        if following:
            cuts = np.maximum.accumulate((cuts - ramp)[::-1])[::-1] + ramp
        cuts = (np.maximum.accumulate(np.maximum(cuts + ramp, self._last_cut)) - ramp)[:length]
        self._last_cut = int(cuts[-1])
        return (audio[:length] * (1 - cuts[:, None] / whole_gain)).astype(audio.dtype)


def limited(blocks: Iterable[np.ndarray], sample_rate: int) -> Iterator[np.ndarray]:
    """Consecutive [samples, channels] blocks within full scale. It reads ahead, so as to see each peak coming."""
    limiter, held = Limiter(sample_rate), None
    ahead = limiter.ramp_samples
    for block in blocks:
        held = block if held is None else np.concatenate([held, block])
        if len(held) > ahead:
            yield limiter.apply(held, following=ahead)
            held = held[-ahead:]
    if held is not None:
        yield limiter.apply(np.pad(held, ((0, 1), (0, 0))), following=1)


def describe(peak: float) -> str:
    """For a warning."""
    return f"the audio peaks at {peak:.2f}, so its loudest moments were turned down to full scale."
