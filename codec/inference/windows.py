"""Cutting input of any length into windows, so that memory is bounded and only two lengths are compiled.

The windows overlap. Convolutions reach only a few frames, so a window's middle is exact, and each recurrent layer hands
its state from one window to the next. The result is that of a single pass.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from codec.config import ModelConfig
from codec.errors import CodecError
from codec.inference.network import Network, PartName, output_length
from codec.nn.interface import Layer

_SHORT_FRAMES = 48
_LONGEST_USUAL_HOP = 640
MAX_WHOLE_SAMPLES = 1 << 23
"""The limit for a model whose group norm spans the whole input. It takes about 5 GB with 32 filters."""


def scaled_frames(config: ModelConfig, frames: int) -> int:
    """A window's frames for this model. One with very long frames gets fewer, so that its activations stay small."""
    return min(frames, math.ceil(Fraction(frames * _LONGEST_USUAL_HOP, config.hop)))


class Window(NamedTuple):
    x: np.ndarray
    """[rows, steps, features]"""
    lengths: np.ndarray
    spans: np.ndarray
    """[recurrent layers, 2]: the step at which a layer's state applies, and the one before which the next is taken."""
    kept: slice
    """The output steps that are exact, and new."""


class Windows:
    """Cuts the input of a part of a network. A long window advances by about `long_frames`."""

    def __init__(self, network: Network, part: PartName, long_frames: int) -> None:
        self._config, self._most_frames = network.config, math.ceil(MAX_WHOLE_SAMPLES / network.hop)
        self._layers, self._steps_in, self._is_last = network.part(part)
        self._steps_out = output_length(self._layers, self._steps_in)
        self._left, self._right, self._recurrent = _reach(self._layers, self._steps_in)
        self.unbounded = network.spans_input and self._config.segment_length is None
        """Whether a window is a whole recording."""
        overlap, short = self._left + self._right, scaled_frames(self._config, _SHORT_FRAMES)
        # Layers that reach far get longer windows, so that at most half of a short one is overlap.
        stretch = max(1, math.ceil(2 * overlap / short))
        self._short, self._long = short * stretch, scaled_frames(self._config, long_frames) * stretch + overlap

    def frames(self, steps: int) -> int:
        return -(-steps // self._steps_in)

    def output_steps(self, steps: int) -> int:
        """A network gives whole frames. Within it, layers pad a partial frame in their own way, and so need its end."""
        return self.frames(steps) * self._steps_out if self._is_last else output_length(self._layers, steps)

    def over(self, chunks: Iterable[np.ndarray], lengths: np.ndarray | None = None) -> Iterator[Window]:
        """The windows over [rows, steps, features] chunks, whose rows end at `lengths` or with the last chunk."""
        if self.unbounded or self._config.segment_length:
            return self._one(iter(chunks), lengths)
        return self._overlapping(iter(chunks), lengths)

    def _one(self, chunks: Iterator[np.ndarray], lengths: np.ndarray | None) -> Iterator[Window]:
        x = self._extended(next(chunks), chunks, self._most_frames if self.unbounded else math.inf)
        frames, segment = self.frames(x.shape[1]), self._config.segment_length
        if self.unbounded and frames > self._most_frames:
            raise CodecError(
                "This model's group norm spans its whole input, which is therefore limited to "
                f"{self._most_frames // self._config.frame_rate:.0f} s. "
                "Cut the recording, or use a model with segments."
            )
        size = self._config.frames(segment) if segment else max(64, 1 << (frames - 1).bit_length())
        yield self._window(x, lengths, size, self._spans(size, is_first=True), 0, frames)

    def _overlapping(self, chunks: Iterator[np.ndarray], lengths: np.ndarray | None) -> Iterator[Window]:
        x, is_first = next(chunks), True
        while True:
            x = self._extended(x, chunks, self._long)
            frames = self.frames(x.shape[1])
            size = self._long if frames > 0.6 * self._long else self._short
            advance, is_last = size - self._left - self._right, frames <= size
            start, end = 0 if is_first else self._left, frames if is_last else size - self._right
            yield self._window(x, lengths, size, self._spans(advance, is_first), start, end)
            if is_last:
                return
            x, is_first = x[:, advance * self._steps_in :], False
            lengths = None if lengths is None else lengths - advance * self._steps_in

    def _extended(self, x: np.ndarray, chunks: Iterator[np.ndarray], frames: float) -> np.ndarray:
        """`x` and the next chunks, until there are more than `frames` frames or the chunks end."""
        held, steps = [x], x.shape[1]
        while self.frames(steps) <= frames and (chunk := next(chunks, None)) is not None:
            held.append(chunk)
            steps += chunk.shape[1]
        return np.concatenate(held, axis=1) if len(held) > 1 else x

    def _spans(self, advance: int, is_first: bool) -> np.ndarray:
        """A state is taken where the next window's input becomes exact. The first window is exact from its start."""
        spans = [(0 if is_first else left * steps, (left + advance) * steps) for left, steps in self._recurrent]
        return np.array(spans, np.int32).reshape(-1, 2)

    def _window(
        self, x: np.ndarray, lengths: np.ndarray | None, size: int, spans: np.ndarray, start: int, end: int
    ) -> Window:
        """The first `size` frames of `x`, of which those from `start` to `end` are kept."""
        steps = size * self._steps_in
        kept = slice(start * self._steps_out, self.output_steps(min(end * self._steps_in, x.shape[1])))
        lengths = np.clip(np.full(len(x), x.shape[1]) if lengths is None else lengths, 1, steps).astype(np.int32)
        x = x[:, :steps] if x.shape[1] >= steps else np.pad(x, ((0, 0), (0, steps - x.shape[1]), (0, 0)))
        return Window(x, lengths, spans, kept)


def _reach(layers: Sequence[Layer], steps: int) -> tuple[int, int, list[tuple[int, int]]]:
    """The frames at a window's left and right end that its padding can affect. One more covers a reflected end.

    Also returns, for each recurrent layer, the frames on the left that are affected there, and its steps in a frame.
    """
    left = right = Fraction(any(layer.startup_steps for layer in layers))
    recurrent = []
    for layer in layers:
        left, right = left + Fraction(layer.reach[0], steps), right + Fraction(layer.reach[1], steps)
        if layer.recurrent:
            left = Fraction(math.ceil(left))  # A state applies from the start of a frame.
            recurrent.append((int(left), steps))
        steps = int(layer.output_length(steps))
    return math.ceil(left), math.ceil(right), recurrent
