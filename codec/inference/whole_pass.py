"""The pass that suits an accelerator: one program for all the layers, and many rows at a time.

Only the input and the output cross to and from the host, and a window is sent while earlier ones are still running.
"""

from functools import partial
from typing import Any

import jax

from codec import traces
from codec.config import ModelConfig
from codec.inference.network import Network
from codec.inference.passes import Pass, Runner
from codec.inference.windows import Windows, scaled_frames
from codec.module import apply_quantizer
from codec.nn.interface import Variables

_FRAMES = 256
_BATCH_SIZES = (1, 4, 16, 32, 64)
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
    row_bytes = 4 * samples * max(config.widest_layer(encoding) for encoding in (True, False)) * _LIVE_ACTIVATIONS
    budget = _MEMORY_SHARE * (device.memory_stats() or {}).get("bytes_limit", _UNKNOWN_MEMORY)
    return max((rows for rows in _BATCH_SIZES if rows * row_bytes <= budget), default=1)


def build(network: Network, variables: Variables, codebooks: int | None, rows: int, filled: bool) -> Pass:
    """An encoder gives latents if `codebooks` is None. A batch has up to `rows` rows, or with `filled` just that."""
    config, initial_state = network.config, partial(network.initial_state, variables)
    whole, dequantize = traces.program(_whole, config, network.encoding, codebooks), traces.program(_latents, config)

    def program(x: Any, *others: Any) -> Any:
        # Codes get a program of their own, so that one decoder serves every number of codebooks.
        return whole(variables, x if x.dtype.kind == "f" else dequantize(variables, x), *others)

    windows, batch_sizes = Windows(network, "whole", _FRAMES), [rows] if filled else _BATCH_SIZES
    runner = Runner(program, initial_state, windows, batch_sizes, _WINDOWS_AHEAD)
    return Pass([runner], rows, long_frames=scaled_frames(config, _FRAMES))


@jax.default_matmul_precision("highest")
def _latents(config: ModelConfig, variables: Variables, codes: Any) -> Any:
    return apply_quantizer(config, variables, "decode", codes)


@jax.default_matmul_precision("highest")
def _whole(config: ModelConfig, encoding: bool, codebooks: int | None, *arrays: Any) -> Any:
    return Network(config, encoding).run("whole", codebooks, *arrays)
