"""Warning of a corpus that cannot teach a new decoder the top of its band."""

from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np

from codec.config import ModelConfig
from codec.data.clips import spread
from codec.data.corpus import Recording
from codec.errors import CodecError

EMPTY_DB = -65
"""A band is empty if it has less than this of the power. The rounding noise of 16 bits has about -75."""
USUAL_SHARE = 0.8
"""Converters and lossy formats cut off the frequencies above about this share of half the sample rate."""
_CLIPS, _SECONDS = 64, 2


def check(model: ModelConfig, recordings: Sequence[Recording], warn: Callable[[str], None]) -> None:
    top, half = highest_frequency(recordings, model.output_rate), model.output_rate / 2
    adds_nothing = model.output_rate > model.sample_rate and top < 1.02 * model.sample_rate / 2
    if adds_nothing or top < USUAL_SHARE * half:
        remedy = ", or leave out model.decoder.sample_rate" if adds_nothing else ""
        warn(
            f"the corpus has nothing above {top / 1000:.1f} kHz, so the decoder will learn to give nothing from there "
            f"to {half / 1000:g} kHz. Add audio that was recorded at {model.output_rate} Hz{remedy}."
        )


def highest_frequency(recordings: Sequence[Recording], sample_rate: int) -> float:
    """The frequency in Hz above which some clips, spread over the recordings, are empty."""
    samples = _SECONDS * sample_rate
    power = np.zeros(samples // 2 + 1)
    for excerpt in spread(recordings, _SECONDS, _CLIPS):
        with suppress(CodecError):
            clip = excerpt.read(sample_rate, 1)[:, 0]
            power += np.square(np.abs(np.fft.rfft(clip * np.hanning(len(clip)), samples)))
    from_each_bin_up = np.cumsum(power[::-1])
    return np.count_nonzero(from_each_bin_up > 10 ** (EMPTY_DB / 10) * power.sum()) / _SECONDS
