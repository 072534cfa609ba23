"""Coded audio, and where its segments lie."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from codec.config import ModelConfig


@dataclass(frozen=True, eq=False)
class Encoded:
    codes: np.ndarray
    """[codebooks, frames], after a batch axis if the audio had one. Segments are joined in time."""
    length: int
    """Samples of the audio that was encoded."""
    scales: np.ndarray | None = None
    """[segments], likewise batched, if the model has a loudness scale."""


class Segment(NamedTuple):
    """A part of a recording that is coded on its own. A model without segments has one, as long as the recording.

    Read a segment's codes before asking for the next segment.
    """

    scale: np.float32 | None
    """The loudness scale, if the model has one."""
    codes: Iterable[np.ndarray]
    """Consecutive [frames, codebooks] blocks."""


def segments(config: ModelConfig, length: int) -> Iterator[slice]:
    """The samples of each segment. A model without segments has one."""
    for start in range(0, length, config.segment_stride or length or 1):
        yield slice(start, min(length, start + (config.segment_length or length)))


def segment_frames(config: ModelConfig, length: int) -> Iterator[int]:
    return (config.frames(span.stop - span.start) for span in segments(config, length))


def split_codes(config: ModelConfig, encoded: Encoded) -> list[np.ndarray]:
    """One recording's [frames, codebooks] codes, a segment at a time."""
    return np.split(encoded.codes.T, np.cumsum(list(segment_frames(config, encoded.length)))[:-1])


def overlap_add(config: ModelConfig, decoded: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Cross-fade consecutive [samples, channels] segments under triangular weights, yielding what is final."""
    stride = config.segment_stride
    if stride is None:
        yield from decoded
        return
    triangle, pending = None, np.zeros((0, config.channels + 1))
    for segment in decoded:
        if triangle is None:
            triangle = 0.5 - np.abs(np.linspace(0, 1, len(segment) + 2)[1:-1, None] - 0.5)
        # The last column carries the sum of the weights.
        pending = np.pad(pending, ((0, max(0, len(segment) - len(pending))), (0, 0)))
        pending[: len(segment)] += np.pad(segment, ((0, 0), (0, 1)), constant_values=1) * triangle[: len(segment)]
        done, pending = pending[:stride], pending[stride:]
        yield (done[:, :-1] / done[:, -1:]).astype(np.float32)
