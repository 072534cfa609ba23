"""The encoder or the decoder over any length, in bounded memory and with a few compiled shapes.

Long input goes through in overlapping windows. Convolutions reach only a few frames, so a window's middle is
exact, and the LSTM's state is handed from one window to the next. The result is that of a single pass.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from fractions import Fraction
from functools import partial
from typing import Any

import jax
import numpy as np

from codec.config import ModelConfig, SEANetConfig
from codec.data.audio import fit
from codec.errors import CodecError
from codec.model.encodec import quantizer_of
from codec.model.layers import Layer
from codec.model.lstm import LSTM
from codec.model.quantizer import Variables
from codec.model.seanet import Decoder, Encoder, decoder_layers, encoder_layers

WINDOW_FRAMES = (48, 128, 384)
ROWS = 8
"""Clips are coded this many at a time, or alone."""
MAX_WHOLE_SAMPLES = 1 << 23
"""The limit for a model whose group norm spans the whole input. It takes about 5 GB at Meta's width."""


class Pass:
    """`function(x, lengths, state)` on inputs with `steps_in` steps a frame and outputs with `steps_out`."""

    def __init__(
        self,
        config: ModelConfig,
        network: SEANetConfig,
        layers: list[Layer],
        function: Callable,
        steps_in: int,
        steps_out: int,
    ) -> None:
        self._config, self._network, self._function = config, network, function
        self._in, self._out = steps_in, steps_out
        split = next((index for index, layer in enumerate(layers) if isinstance(layer, LSTM)), len(layers))
        self._before_lstm = _reach(layers[:split], steps_in)[0]
        left, right = _reach(layers[split:], 1)
        self._left, self._right = self._before_lstm + left, _reach(layers[:split], steps_in)[1] + right
        self._whole = network.norm == "group" or config.segment_length is not None
        stretch = math.ceil(2 * (self._left + self._right) / WINDOW_FRAMES[0])
        self._sizes = [size * stretch for size in WINDOW_FRAMES]

    def clips(self, clips: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The output for each [steps, features] clip, which is the one that it gets alone."""
        order = sorted(range(len(clips)), key=lambda index: -len(clips[index]))
        outputs: dict[int, np.ndarray] = {}
        while order:
            longest = len(clips[order[0]])
            alone = len(order) <= ROWS // 2 or (self._whole and longest * self._out * ROWS > MAX_WHOLE_SAMPLES)
            rows = 1 if alone else ROWS
            group, order = order[:rows], order[rows:]
            x = fit(np.stack([fit(clips[index], longest) for index in group]), rows)
            lengths = np.array([len(clips[index]) for index in group] + [1] * (rows - len(group)))
            y = np.concatenate(list(self._run([x], lengths)), axis=1)
            outputs |= {index: y[row, : self._frames(lengths[row]) * self._out] for row, index in enumerate(group)}
        return [outputs[index] for index in range(len(clips))]

    def chunks(self, chunks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """The output for one recording that arrives in [steps, features] chunks."""
        return (y[0] for y in self._run((chunk[None] for chunk in chunks), None))

    def _frames(self, steps: int) -> int:
        return -(-steps // self._in)

    def _run(self, chunks: Iterable[np.ndarray], lengths: np.ndarray | None) -> Iterator[np.ndarray]:
        return self._in_one_piece(chunks, lengths) if self._whole else self._in_windows(iter(chunks), lengths)

    def _in_one_piece(self, chunks: Iterable[np.ndarray], lengths: np.ndarray | None) -> Iterator[np.ndarray]:
        held, steps, config = [], 0, self._config
        for chunk in chunks:
            held.append(chunk)
            steps += chunk.shape[1]
            if config.segment_length is None and self._frames(steps) > config.frames(MAX_WHOLE_SAMPLES):
                raise CodecError(
                    f"This model's group norm spans its whole input, which is therefore limited to "
                    f"{MAX_WHOLE_SAMPLES // config.sample_rate} s. Cut the recording, or use a model with segments."
                )
        frames = self._frames(steps)
        size = (
            config.frames(config.segment_length) if config.segment_length else max(64, 1 << (frames - 1).bit_length())
        )
        x = np.concatenate(held, axis=1)
        yield self._call(x, lengths, size, self._zero_carry(len(x)), (0, 1))[0][:, : frames * self._out]

    def _in_windows(self, chunks: Iterator[np.ndarray], lengths: np.ndarray | None) -> Iterator[np.ndarray]:
        x = next(chunks)
        carry, skip, resume = self._zero_carry(len(x)), 0, 0
        while True:
            held, steps = [x], x.shape[1]
            while self._frames(steps) <= self._sizes[-1] and (chunk := next(chunks, None)) is not None:
                held.append(chunk)
                steps += chunk.shape[1]
            x = np.concatenate(held, axis=1) if len(held) > 1 else x
            frames = self._frames(steps)
            size = self._window_for(frames)
            advance = size - self._left - self._right
            y, carry = self._call(x, lengths, size, carry, (resume, advance + self._before_lstm))
            yield y[:, skip * self._out : (frames if frames <= size else size - self._right) * self._out]
            if frames <= size:
                return
            x, skip, resume = x[:, advance * self._in :], self._left, self._before_lstm
            lengths = None if lengths is None else lengths - advance * self._in

    def _window_for(self, frames: int) -> int:
        """The largest window that is mostly filled."""
        return next((size for size in reversed(self._sizes) if frames > 0.8 * size), self._sizes[0])

    def _call(
        self, x: np.ndarray, lengths: np.ndarray | None, size: int, carry: Any, span: tuple[int, int]
    ) -> tuple[np.ndarray, Any]:
        steps = size * self._in
        lengths = np.clip(np.full(len(x), x.shape[1]) if lengths is None else lengths, 1, steps).astype(np.int32)
        x = np.stack([fit(row, steps) for row in x])
        y, carry = self._function(x, lengths, {"carry": carry, "window": {"lstm": {"span": np.array(span, np.int32)}}})
        return np.asarray(y), carry

    def _zero_carry(self, rows: int) -> dict[str, Any]:
        network = self._network
        zeros = jax.device_put(np.zeros((rows, network.filters << len(network.strides)), np.float32))
        return {"lstm": {f"layer_{index}": (zeros, zeros) for index in range(network.lstm_layers)}}


def _reach(layers: Sequence[Layer], steps: int) -> tuple[int, int]:
    """Frames at each end of a window that its padding can affect. One more covers a reflected end."""
    left = right = Fraction(1)
    for layer in layers:
        left, right = left + Fraction(layer.reach[0], steps), right + Fraction(layer.reach[1], steps)
        steps = int(layer.output_length(steps))
    return math.ceil(left), math.ceil(right)


def encoder_pass(config: ModelConfig, variables: Variables, codebooks: int | None) -> Pass:
    """From audio to codes, or to latents if `codebooks` is None."""
    return Pass(config, config, encoder_layers(config), partial(_encode, config, codebooks, variables), config.hop, 1)


def decoder_pass(config: ModelConfig, variables: Variables) -> Pass:
    return Pass(
        config, config.decoder_network, decoder_layers(config), partial(_decode, config, variables), 1, config.hop
    )


# Full precision everywhere, so that a GPU or TPU gives the codes that a CPU gives.
@partial(jax.jit, static_argnums=(0, 1))
@jax.default_matmul_precision("highest")
def _encode(config: ModelConfig, codebooks: int | None, variables: Variables, x: Any, lengths: Any, state: Any) -> Any:
    y, state = Encoder(config).apply({"params": variables["params"]["encoder"], **state}, x, lengths, mutable=["carry"])
    if codebooks is not None:
        y = quantizer_of(config).apply({"codebook": variables["codebook"]["quantizer"]}, y, codebooks, method="encode")
    return y, state["carry"]


@partial(jax.jit, static_argnums=0)
@jax.default_matmul_precision("highest")
def _decode(config: ModelConfig, variables: Variables, codes: Any, lengths: Any, state: Any) -> Any:
    x = quantizer_of(config).apply({"codebook": variables["codebook"]["quantizer"]}, codes, method="decode")
    y, state = Decoder(config).apply({"params": variables["params"]["decoder"], **state}, x, lengths, mutable=["carry"])
    return y, state["carry"]
