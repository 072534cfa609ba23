"""Codes to range-coded bytes and back, under the integer language model."""

from collections.abc import Iterator

import jax
import numpy as np

from codec import optional
from codec.bitstream import predictor
from codec.bitstream.language import LanguageModel

SCHEME = "integer-lm-1"
"""Names `predictor`'s arithmetic together with the range coder's."""
_TABLE_ENTRIES = 1 << 20
"""How many frequencies the encoder computes at once."""


class Coder:
    """One segment's consecutive [frames, codebooks] blocks, in one direction. Each block has bytes of its own."""

    def __init__(self, model: LanguageModel, codebooks: int) -> None:
        self._weights, self._size = model.placed, model.weights["guesser/keys/bias"].shape[1]
        self._past = np.full((model.config.frames, codebooks), -1, np.int32)

    def encode(self, codes: np.ndarray) -> bytes:
        stream = optional.constriction().stream
        encoder, family = stream.queue.RangeEncoder(), stream.model.Categorical(perfect=False)
        for symbols, frequencies in self._tables(codes):
            encoder.encode(symbols.ravel(), family, _exactly(frequencies.reshape(-1, self._size)))
        return encoder.get_compressed().astype("<u4").tobytes()

    def decode(self, data: bytes, frames: int) -> np.ndarray:
        """Raises ValueError for bytes that no codes give."""
        stream = optional.constriction().stream
        decoder = stream.queue.RangeDecoder(np.frombuffer(data, "<u4").astype(np.uint32))
        span, codebooks = self._past.shape
        history = np.concatenate([self._past, np.full((frames, codebooks), -1, np.int32)])
        for frame in range(frames):
            summary, known = predictor.summarise(self._weights, history[frame : frame + span]), history[frame + span]
            for stage in range(codebooks):
                frequencies = predictor.frequencies(predictor.guess(self._weights, summary, known))
                table = stream.model.Categorical(_exactly(frequencies), perfect=False)
                try:
                    known[stage] = decoder.decode(table)
                except AssertionError as error:  # constriction's way of saying so
                    raise ValueError(str(error)) from None
        self._past = history[frames:]
        return history[span:]

    def _tables(self, codes: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Some frames' codes at a time, with the [frames, codebooks, codes] frequencies that they are coded with."""
        (span, codebooks), stages = self._past.shape, np.arange(codes.shape[1])
        count = int(np.clip(_TABLE_ENTRIES // (codebooks * self._size), 1, 128))
        history = np.concatenate([self._past, codes, np.zeros((count, codebooks), np.int32)], dtype=np.int32)
        self._past = history[len(codes) : len(codes) + span]
        for start in range(0, len(codes), count):
            windows = history[start + np.arange(count)[:, None] + np.arange(span + 1)]
            summary, present = predictor.summarise(self._weights, windows[:, :-1]), windows[:, -1]
            odds = [predictor.guess(self._weights, summary, np.where(stages < stage, present, -1)) for stage in stages]
            real = min(count, len(codes) - start)
            yield present[:real], predictor.frequencies(np.stack(jax.device_get(odds), axis=1)[:real])


def _exactly(frequencies: np.ndarray) -> np.ndarray:
    """The floats from which constriction rebuilds these very integers.

    It takes no integers. It scales floats to add up to 2^24 less one for each code, and then gives each code that one.
    These add up to that already, so the scale is exactly 1 and nothing is rounded.
    """
    return (frequencies - 1).astype(np.float64)
