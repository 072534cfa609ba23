"""The encoder or the decoder on an accelerator: one program for all of its layers, and many rows at a time.

Only the input and the output cross to and from the host. Recurrent states stay on the device, and a window is sent
while earlier ones are still running.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any

import jax
import numpy as np

from codec import traces
from codec.audio.reading import fit
from codec.config import ModelConfig
from codec.inference.network import Network
from codec.inference.windows import Window, Windows, scaled_frames
from codec.module import apply_quantizer
from codec.nn.interface import Variables

_FRAMES = 256
_ROWS = (1, 4, 16, 32, 64)
"""Each number is a program of its own."""
_WINDOWS_AHEAD = 4
_LIVE_ACTIVATIONS = 6
_MEMORY_SHARE = 1 / 8
"""An estimate that leaves room for a TPU's padding and for a second batch. It has not been measured."""
_UNKNOWN_MEMORY = 16e9


def rows_for(config: ModelConfig, device: jax.Device) -> int:
    """The most clips that go through together."""
    if not config.segment_length and any(Network(config, encoding).spans_input for encoding in (True, False)):
        return 1  # A window is then a whole recording.
    samples = config.segment_length or scaled_frames(config, _FRAMES) * config.hop
    filters = max(config.widest_layer(encoding) for encoding in (True, False))
    budget = _MEMORY_SHARE * (device.memory_stats() or {}).get("bytes_limit", _UNKNOWN_MEMORY)
    return max((rows for rows in _ROWS if rows * samples * filters * 4 * _LIVE_ACTIVATIONS <= budget), default=1)


class WholePass:
    """An encoder gives latents if `codebooks` is None. A batch has up to `rows` rows, or with `filled` just that."""

    def __init__(
        self, network: Network, variables: Variables, rows: int, filled: bool, codebooks: int | None = None
    ) -> None:
        self._initial_carry, self._rows = partial(network.initial_carry, variables), rows
        self._batch_sizes = (rows,) if filled else _ROWS
        self._windows = Windows(network, network.layers, network.steps_in, _FRAMES)
        self._long = scaled_frames(network.config, _FRAMES)
        self._network = partial(traces.program(_whole, network.config, network.encoding, codebooks), variables)
        # A program of its own, so that one decoder serves every number of codebooks.
        self._dequantize = None if network.encoding else partial(traces.program(_latents, network.config), variables)

    def _function(self, x: Any, lengths: Any, carry: Any, spans: Any) -> Any:
        return self._network(self._dequantize(x) if self._dequantize else x, lengths, carry, spans)

    def chunks(self, chunks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        return (y[0] for y in self._outputs(self._windows.over(chunk[None] for chunk in chunks), 1))

    def clips(self, clips: Sequence[np.ndarray]) -> list[np.ndarray]:
        order = sorted(range(len(clips)), key=lambda index: -len(clips[index]))
        outputs: dict[int, np.ndarray] = {}
        while order:
            # Every row runs for as long as the longest, so much shorter clips wait for a batch of their own.
            longest = self._windows.frames(len(clips[order[0]]))
            least = longest / 2 if longest > self._long else 0
            group = [index for index in order[: self._rows] if self._windows.frames(len(clips[index])) >= least]
            outputs |= zip(group, self._together([clips[index] for index in group]), strict=True)
            order = order[len(group) :]
        return [outputs[index] for index in range(len(clips))]

    def _together(self, clips: Sequence[np.ndarray]) -> list[np.ndarray]:
        rows, windows = min(count for count in self._batch_sizes if count >= len(clips)), self._windows
        lengths, longest = np.array([len(clip) for clip in clips]), max(map(len, clips))
        # Empty rows are added to each window, and not to the whole clips.
        filled = (
            window._replace(x=fit(window.x, rows), lengths=np.maximum(fit(window.lengths, rows), 1))
            for window in windows.over([np.stack([fit(clip, longest) for clip in clips])], lengths)
        )
        parts = self._outputs(filled, rows)
        first = next(parts)
        y = np.empty((len(clips), windows.frames(longest) * windows.steps_out, first.shape[2]), first.dtype)
        # Each window is copied into place while the device works on the next.
        start = 0
        for part in chain([first], parts):
            y[:, start : start + part.shape[1]] = part[: len(clips)]
            start += part.shape[1]
        return [row[: windows.frames(len(clip)) * windows.steps_out] for row, clip in zip(y, clips, strict=True)]

    def _outputs(self, windows: Iterable[Window], rows: int) -> Iterator[np.ndarray]:
        carry, running = self._initial_carry(rows), deque[tuple[jax.Array, slice]]()
        for window in windows:
            y, carry = self._function(window.x, window.lengths, carry, window.spans)
            y.copy_to_host_async()
            running.append((y, window.kept))
            if len(running) > _WINDOWS_AHEAD:
                y, kept = running.popleft()
                yield np.asarray(y)[:, kept]
        yield from (np.asarray(y)[:, kept] for y, kept in running)


@jax.default_matmul_precision("highest")
def _latents(config: ModelConfig, variables: Variables, codes: Any) -> Any:
    return apply_quantizer(config, variables, "decode", codes)


@jax.default_matmul_precision("highest")
def _whole(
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
    y, carry = network.run(network.layers, variables, x, lengths, carry, spans)
    if not encoding:
        return config.decoder_config.finish(y), carry
    return y if codebooks is None else apply_quantizer(config, variables, "encode", y, codebooks), carry
