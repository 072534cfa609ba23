"""The encoder or the decoder on a CPU, over clips of any length, as two parts with opposite needs.

The outer part, from the sample rate to the frame rate, has large activations and no state: its windows go one row
at a time, which fits a cache, and on several threads. The inner part has the LSTM, which reads all its weights for
every frame: its rows go together, while the threads work on the outer part.
"""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial
from itertools import islice
from typing import Any, Protocol

import jax
import numpy as np

from codec.config import ModelConfig, SEANetConfig
from codec.data.audio import fit
from codec.families.encodec import decoder_layers, encoder_layers, finish
from codec.families.module import quantizer_of
from codec.inference.windows import Window, Windows
from codec.nn.kernels import platforms
from codec.nn.layers import Layer
from codec.quantizers.residual import Variables

ROWS = 8
"""Clips are coded this many at a time, or alone."""
_INNER_FRAMES, _OUTER_FRAMES = 192, (128, 384)
_CACHED_VALUES = 1 << 21
"""A CPU is faster with the shorter windows than with activations larger than this."""
_THREADS = min(4, os.cpu_count() or 1)


class Pass(Protocol):
    def chunks(self, chunks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """The output for one recording that arrives in [steps, features] chunks."""

    def clips(self, clips: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The output for each [steps, features] clip, which is the one that it gets alone."""


@cache
def _pool(device: Any) -> ThreadPoolExecutor:
    """One for each device, so that `codec tokenize` keeps them all busy."""
    return ThreadPoolExecutor(_THREADS, "codec")


class Outer:
    def __init__(self, config: ModelConfig, encoding: bool, variables: Variables) -> None:
        network, layers, _ = _parts(config, encoding)
        large = _OUTER_FRAMES[1] * config.hop * network.filters > _CACHED_VALUES
        self._windows = Windows(config, network, layers, config.hop if encoding else 1, _OUTER_FRAMES[not large])
        self._function, self._compiled = partial(_outer, config, encoding, variables), set[int]()

    def chunks(self, chunks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        return self._ahead(self._windows.over(chunk[None] for chunk in chunks))

    def clips(self, clips: Sequence[np.ndarray]) -> list[np.ndarray]:
        windows = [list(self._windows.over([clip[None]])) for clip in clips]
        outputs = self._ahead(window for own in windows for window in own)
        return [np.concatenate(list(islice(outputs, len(own)))) for own in windows]

    def _ahead(self, windows: Iterable[Window]) -> Iterator[np.ndarray]:
        """In order, with a few under way."""
        device, forms, pending = jax.config.jax_default_device, platforms.forced(), deque[Future]()

        def work(window: Window) -> np.ndarray:
            with jax.default_device(device), platforms.forcing(forms):
                return np.asarray(self._function(window.x, window.lengths))[0, window.kept]

        for window in windows:
            pending.append(_pool(device).submit(work, window))
            # Two threads would both compile a new shape, and two whole recordings may not fit in memory.
            if window.x.shape[1] not in self._compiled or self._windows.unbounded:
                pending[-1].result()
                self._compiled.add(window.x.shape[1])
            if len(pending) > _THREADS:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


class Inner:
    def __init__(self, config: ModelConfig, encoding: bool, variables: Variables, codebooks: int | None = None) -> None:
        self._network, _, layers = _parts(config, encoding)
        self._windows = Windows(config, self._network, layers, 1, _INNER_FRAMES)
        self._function: Callable = partial(_inner, config, encoding, codebooks, variables)

    def chunks(self, chunks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        return (y[0] for y in self._in_turn(self._windows.over(chunk[None] for chunk in chunks), 1))

    def clips(self, clips: Sequence[np.ndarray]) -> list[np.ndarray]:
        """At most `ROWS`."""
        lengths = np.array([len(clip) for clip in clips] + [1] * (ROWS - len(clips)))
        x = fit(np.stack([fit(clip, lengths.max()) for clip in clips]), ROWS)
        y = np.concatenate(list(self._in_turn(self._windows.over([x], lengths), ROWS)), axis=1)
        return [row[: len(clip)] for row, clip in zip(y, clips, strict=False)]

    def _in_turn(self, windows: Iterable[Window], rows: int) -> Iterator[np.ndarray]:
        carry = empty_carry(self._network, rows)
        for window in windows:
            y, carry = self._function(window.x, window.lengths, {"carry": carry, "window": {"span": window.span}})
            yield np.asarray(y)[:, window.kept]


class SplitPass:
    def __init__(self, first: Outer | Inner, second: Outer | Inner) -> None:
        self._first, self._second = first, second

    def chunks(self, chunks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        return self._second.chunks(self._first.chunks(chunks))

    def clips(self, clips: Sequence[np.ndarray]) -> list[np.ndarray]:
        order = sorted(range(len(clips)), key=lambda index: -len(clips[index]))
        outputs: dict[int, np.ndarray] = {}
        while len(order) > ROWS // 2:
            group, order = order[:ROWS], order[ROWS:]
            outputs |= zip(group, self._second.clips(self._first.clips([clips[index] for index in group])), strict=True)
        outputs |= {index: np.concatenate(list(self.chunks([clips[index]]))) for index in order}
        return [outputs[index] for index in range(len(clips))]


def _parts(config: ModelConfig, encoding: bool) -> tuple[SEANetConfig, list[Layer], list[Layer]]:
    """The network, its outer layers and its inner ones."""
    network = config if encoding else config.decoder_network
    layers, inner = (encoder_layers if encoding else decoder_layers)(config), 1 + bool(network.lstm_layers)
    return (network, layers[:-inner], layers[-inner:]) if encoding else (network, layers[inner:], layers[:inner])


def empty_carry(network: SEANetConfig, rows: int) -> dict[str, Any]:
    zeros = jax.device_put(np.zeros((rows, network.filters << len(network.strides)), np.float32))
    return {f"layer_{index}": (zeros, zeros) for index in range(network.lstm_layers)}


def run_layers(layers: list[Layer], params: Variables, x: Any, lengths: Any, state: Variables) -> tuple[Any, Any]:
    carry = {}
    for layer in layers:
        own = state if layer.name == "lstm" else {}
        x, changed = layer.apply({"params": params[str(layer.name)], **own}, x, lengths, mutable=["carry"])
        lengths, carry = layer.output_length(lengths), changed.get("carry", carry)
    return x, carry


@partial(jax.jit, static_argnums=(0, 1))
@jax.default_matmul_precision("highest")
def _outer(config: ModelConfig, encoding: bool, variables: Variables, x: Any, lengths: Any) -> Any:
    y, _ = run_layers(
        _parts(config, encoding)[1], variables["params"]["encoder" if encoding else "decoder"], x, lengths, {}
    )
    return y if encoding else finish(config, y)


@partial(jax.jit, static_argnums=(0, 1, 2))
@jax.default_matmul_precision("highest")
def _inner(
    config: ModelConfig, encoding: bool, codebooks: int | None, variables: Variables, x: Any, lengths: Any, state: Any
) -> Any:
    """An encoder gives latents if `codebooks` is None."""
    quantizer = partial(quantizer_of(config).apply, {"codebook": variables["codebook"]["quantizer"]})
    params = variables["params"]["encoder" if encoding else "decoder"]
    x = x if encoding else quantizer(x, method="decode")
    y, carry = run_layers(_parts(config, encoding)[2], params, x, lengths, state)
    return y if codebooks is None else quantizer(y, codebooks, method="encode"), carry
