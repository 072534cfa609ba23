"""The pass that suits a CPU: two programs with opposite needs.

The outer layers, beside the audio, have large activations and no state. Their windows go one row at a time, which fits
a cache, and on several threads. The inner layers, beside the quantizer, may be recurrent, and an LSTM reads all its
weights for every frame. Their rows go together, while the threads work on the other part.
"""

import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import chain, islice
from typing import Any

import jax
import numpy as np

from codec import traces
from codec.config import ModelConfig
from codec.inference.network import Network, PartName
from codec.inference.passes import Pass, Runner
from codec.inference.windows import Window, Windows
from codec.nn.interface import Variables
from codec.nn.kernels import platforms

ROWS = 8
"""Clips are coded this many at a time, or alone."""
_INNER_FRAMES, _OUTER_FRAMES, _WIDE_OUTER_FRAMES = 192, 384, 128
_CACHED_VALUES = 1 << 21
"""Outer layers whose activations would be larger than this are faster in the shorter windows."""
_THREADS = min(4, os.cpu_count() or 1)


def build(network: Network, variables: Variables, codebooks: int | None) -> Pass:
    """An encoder gives latents if `codebooks` is None."""
    config, initial_state = network.config, partial(network.initial_state, variables)
    is_wide = _OUTER_FRAMES * config.hop * config.widest_layer(network.encoding) > _CACHED_VALUES
    inner_program = partial(traces.program(_part, config, network.encoding, "inner", codebooks), variables)
    outer_program = partial(traces.program(_part, config, network.encoding, "outer", None), variables)
    outer_windows = Windows(network, "outer", _WIDE_OUTER_FRAMES if is_wide else _OUTER_FRAMES)
    inner = Runner(inner_program, initial_state, Windows(network, "inner", _INNER_FRAMES), [ROWS], ahead=0)
    outer = _ThreadedRunner(outer_program, lambda _: {}, outer_windows, [1], ahead=_THREADS)
    return Pass([outer, inner] if network.encoding else [inner, outer], ROWS, fewest_rows=ROWS // 2 + 1)


@dataclass
class _ThreadedRunner(Runner):
    """For layers without a state, whose windows can run side by side."""

    _compiled_shapes: set[tuple[int, ...]] = field(default_factory=set)

    def clips(self, clips: Sequence[np.ndarray]) -> list[np.ndarray]:
        windows = [list(self.windows.over([clip[None]])) for clip in clips]
        outputs = self._outputs(chain.from_iterable(windows), rows=1)
        return [np.concatenate(list(islice(outputs, len(own))), axis=1)[0] for own in windows]

    def _outputs(self, windows: Iterable[Window], rows: int) -> Iterator[np.ndarray]:
        device, running = jax.default_device.value, deque[Future]()

        def work(window: Window) -> np.ndarray:
            with jax.default_device(device):
                y, _ = self.program(window.x, window.lengths, self.initial_state(rows), window.spans)
                return np.asarray(y)[:, window.kept]

        for window in windows:
            running.append(_threads(device).submit(work, window))
            # Two threads would both compile a new shape, and two whole recordings may not fit in memory.
            if window.x.shape not in self._compiled_shapes or self.windows.unbounded:
                running[-1].result()
                self._compiled_shapes.add(window.x.shape)
            if len(running) > self.ahead:
                yield running.popleft().result()
        yield from (future.result() for future in running)


@cache
def _threads(device: Any) -> ThreadPoolExecutor:
    """A pool for each device, so that `codec tokenize` keeps them all busy."""
    return ThreadPoolExecutor(_THREADS, "codec")


@jax.default_matmul_precision("highest")
def _part(config: ModelConfig, encoding: bool, part: PartName, codebooks: int | None, *arrays: Any) -> Any:
    with platforms.forcing("cpu"):  # Tracing the other platforms' implementations would only slow the start.
        return Network(config, encoding).run(part, codebooks, *arrays)
