"""Consecutive layers over any length, in bounded memory and with two compiled lengths.

Long input goes through in overlapping windows. Convolutions reach only a few frames, so a window's middle is
exact, and each recurrent layer hands its state from one window to the next. The result is that of a single pass.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from codec.config import ModelConfig
from codec.errors import CodecError
from codec.inference.network import Network, output_length
from codec.nn.interface import Layer

SHORT_FRAMES = 48
_LONGEST_USUAL_HOP = 640
MAX_WHOLE_SAMPLES = 1 << 23
"""The limit for a model whose group norm spans the whole input. It takes about 5 GB at Meta's width."""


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
    """Cuts the input of layers, which has `steps` steps a frame. A long window advances by about `long_frames`."""

    def __init__(self, network: Network, layers: Sequence[Layer], steps: int, long_frames: int) -> None:
        config = network.config
        self._config, self._in, self.steps_out = config, steps, output_length(layers, steps)
        self._most_frames = math.ceil(MAX_WHOLE_SAMPLES / network.hop)
        self._left, self._right = _reach(layers, steps)
        self._recurrent = _first_exact_steps(layers, steps)
        self._whole = network.spans_input or config.segment_length is not None
        self.unbounded = self._whole and config.segment_length is None
        short, long = scaled_frames(config, SHORT_FRAMES), scaled_frames(config, long_frames)
        stretch = max(1, math.ceil(2 * (self._left + self._right) / short))
        self._short, self._long = short * stretch, long * stretch + self._left + self._right

    def frames(self, steps: int) -> int:
        return -(-steps // self._in)

    def over(self, chunks: Iterable[np.ndarray], lengths: np.ndarray | None = None) -> Iterator[Window]:
        """The windows over [rows, steps, features] chunks, whose rows end at `lengths` or with the last chunk."""
        return self._one(chunks, lengths) if self._whole else self._overlapping(iter(chunks), lengths)

    def _one(self, chunks: Iterable[np.ndarray], lengths: np.ndarray | None) -> Iterator[Window]:
        held, steps, config = [], 0, self._config
        for chunk in chunks:
            held.append(chunk)
            steps += chunk.shape[1]
            if self.unbounded and self.frames(steps) > self._most_frames:
                raise CodecError(
                    f"This model's group norm spans its whole input, which is therefore limited to "
                    f"{self._most_frames // config.frame_rate:.0f} s. Cut the recording, or use a model with "
                    "segments."
                )
        frames, segment = self.frames(steps), config.segment_length
        size = config.frames(segment) if segment else max(64, 1 << (frames - 1).bit_length())
        yield self._window(np.concatenate(held, axis=1), lengths, size, self._spans(size, True), (0, frames))

    def _overlapping(self, chunks: Iterator[np.ndarray], lengths: np.ndarray | None) -> Iterator[Window]:
        x, first = next(chunks), True
        while True:
            held, steps = [x], x.shape[1]
            while self.frames(steps) <= self._long and (chunk := next(chunks, None)) is not None:
                held.append(chunk)
                steps += chunk.shape[1]
            x = np.concatenate(held, axis=1) if len(held) > 1 else x
            frames = self.frames(steps)
            size = self._long if frames > 0.6 * self._long else self._short
            advance, end = size - self._left - self._right, frames if frames <= size else size - self._right
            yield self._window(x, lengths, size, self._spans(advance, first), (0 if first else self._left, end))
            if frames <= size:
                return
            x, first = x[:, advance * self._in :], False
            lengths = None if lengths is None else lengths - advance * self._in

    def _spans(self, advance: int, first: bool) -> np.ndarray:
        """A state is taken where the next window's input becomes exact. The first window is exact from its start."""
        spans = [(0 if first else exact, advance * steps + exact) for exact, steps in self._recurrent]
        return np.array(spans, np.int32).reshape(-1, 2)

    def _window(
        self, x: np.ndarray, lengths: np.ndarray | None, size: int, spans: np.ndarray, kept: tuple[int, int]
    ) -> Window:
        steps = size * self._in
        lengths = np.clip(np.full(len(x), x.shape[1]) if lengths is None else lengths, 1, steps).astype(np.int32)
        x = x[:, :steps] if x.shape[1] >= steps else np.pad(x, ((0, 0), (0, steps - x.shape[1]), (0, 0)))
        return Window(x, lengths, spans, slice(*(frame * self.steps_out for frame in kept)))


def _reach(layers: Sequence[Layer], steps: int) -> tuple[int, int]:
    """Frames at each end of a window that its padding can affect. One more covers a reflected end."""
    left = right = Fraction(any(layer.startup_steps for layer in layers))
    for layer in layers:
        left, right = left + Fraction(layer.reach[0], steps), right + Fraction(layer.reach[1], steps)
        # A state applies from the start of a frame.
        left = Fraction(math.ceil(left)) if layer.recurrent else left
        steps = int(layer.output_length(steps))
    return math.ceil(left), math.ceil(right)


def _first_exact_steps(layers: Sequence[Layer], steps_in: int) -> list[tuple[int, int]]:
    """For each recurrent layer, the first step of a window that padding cannot affect, and its steps in a frame."""
    found, steps = [], steps_in
    for index, layer in enumerate(layers):
        if layer.recurrent:
            found.append((_reach(layers[: index + 1], steps_in)[0] * steps, steps))
        steps = int(layer.output_length(steps))
    return found
