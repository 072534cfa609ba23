"""The encoder or the decoder on a CPU, over clips of any length, as two parts with opposite needs.

The outer layers, beside the audio, have large activations and no state. Their windows go one row at a time, which fits
a cache, and on several threads. The inner layers, beside the quantizer, may be recurrent, and an LSTM reads all its
weights for every frame. Their rows go together, while the threads work on the other part.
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

from codec import traces
from codec.audio.reading import fit
from codec.config import ModelConfig
from codec.inference.network import Network, output_length
from codec.inference.windows import Window, Windows
from codec.module import apply_quantizer
from codec.nn.interface import Variables
from codec.nn.kernels import platforms

ROWS = 8
"""Clips are coded this many at a time, or alone."""
_INNER_WINDOW, _OUTER_WINDOWS = 192, (128, 384)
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


class OuterLayers:
    def __init__(self, network: Network, variables: Variables) -> None:
        config = network.config
        large = _OUTER_WINDOWS[1] * config.hop * config.widest_layer(network.encoding) > _CACHED_VALUES
        frames = _OUTER_WINDOWS[0] if large else _OUTER_WINDOWS[1]
        steps = network.steps_in if network.encoding else network.steps_between
        self._layers = network.outer_layers
        self._windows = Windows(network, self._layers, steps, frames)
        self._function = partial(traces.program(_outer, config, network.encoding), variables)
        self._compiled = set[int]()

    def chunks(self, chunks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        return self._ahead(self._windows.over(chunk[None] for chunk in chunks))

    def clips(self, clips: Sequence[np.ndarray]) -> list[np.ndarray]:
        windows = [list(self._windows.over([clip[None]])) for clip in clips]
        outputs = self._ahead(window for own in windows for window in own)
        return [np.concatenate(list(islice(outputs, len(own)))) for own in windows]

    def _ahead(self, windows: Iterable[Window]) -> Iterator[np.ndarray]:
        """The windows' outputs in order, while the threads already work on the next few."""
        device, pending = jax.default_device.value, deque[Future]()

        def work(window: Window) -> np.ndarray:
            with jax.default_device(device):
                y = np.asarray(self._function(window.x, window.lengths))[0]
            # The inner layers pad a partial last frame in their own way, so they must see where it ends.
            return y[: output_length(self._layers, int(window.lengths[0]))][window.kept]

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


class InnerLayers:
    """The inner layers and the quantizer. An encoder gives latents if `codebooks` is None."""

    def __init__(self, network: Network, variables: Variables, codebooks: int | None = None) -> None:
        self._initial_carry = partial(network.initial_carry, variables)
        steps = network.steps_between if network.encoding else network.steps_in
        self._windows = Windows(network, network.inner_layers, steps, _INNER_WINDOW)
        self._function: Callable = partial(
            traces.program(_inner, network.config, network.encoding, codebooks), variables
        )

    def chunks(self, chunks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        return (y[0] for y in self._in_turn(self._windows.over(chunk[None] for chunk in chunks), 1))

    def clips(self, clips: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The outputs for at most `ROWS` clips, which go through together."""
        lengths = np.array([len(clip) for clip in clips] + [1] * (ROWS - len(clips)))
        longest = int(lengths.max())
        x = fit(np.stack([fit(clip, longest) for clip in clips]), ROWS)
        y = np.concatenate(list(self._in_turn(self._windows.over([x], lengths), ROWS)), axis=1)
        return [
            row[: self._windows.frames(len(clip)) * self._windows.steps_out]
            for row, clip in zip(y, clips, strict=False)
        ]

    def _in_turn(self, windows: Iterable[Window], rows: int) -> Iterator[np.ndarray]:
        carry = self._initial_carry(rows)
        for window in windows:
            y, carry = self._function(window.x, window.lengths, carry, window.spans)
            # JAX would compile again for a carry that, unlike the first, is committed to a device.
            y, carry = jax.device_get((y, carry))
            yield y[:, window.kept]


class SplitPass:
    def __init__(self, first: Pass, second: Pass) -> None:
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


@jax.default_matmul_precision("highest")
def _outer(config: ModelConfig, encoding: bool, variables: Variables, x: Any, lengths: Any) -> Any:
    network = Network(config, encoding)
    with platforms.forcing("cpu"):  # Tracing the other platforms' forms would only slow the start.
        y, _ = network.run(network.outer_layers, variables, x, lengths, {}, None)
    return y if network.encoding else network.config.decoder_config.finish(y)


@jax.default_matmul_precision("highest")
def _inner(
    config: ModelConfig,
    encoding: bool,
    codebooks: int | None,
    variables: Variables,
    x: Any,
    lengths: Any,
    carry: Any,
    spans: Any,
) -> Any:
    network = Network(config, encoding)
    quantizer = partial(apply_quantizer, network.config, variables)
    with platforms.forcing("cpu"):
        x = x if network.encoding else quantizer("decode", x)
        y, carry = network.run(network.inner_layers, variables, x, lengths, carry, spans)
        return y if codebooks is None else quantizer("encode", y, codebooks), carry
