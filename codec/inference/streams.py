"""Streams for causal models: chunks of any size in, the offline result out."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from codec.config import ModelConfig, SEANetConfig
from codec.errors import CodecError
from codec.families.encodec import Decoder, Encoder, decoder_layers, encoder_layers
from codec.families.module import quantizer_of
from codec.inference import checks
from codec.inference.passes import Pass
from codec.nn.layers import Conv, Layer, Residual
from codec.quantizers.residual import Variables

State = dict[str, Any]
_STRIDES = (64, 8, 1)
"""Frames are taken this many at a time, so that any chunking needs few compilations."""


class Stream:
    """Takes and gives channels-first arrays, with a batch axis or without."""

    step: Callable[..., tuple[State, jax.Array]]
    """The pure function underneath: `state, output = step(state, chunk)`, for `jit`, `vmap` or `scan`.

    A state of None starts a stream, with a chunk of at least `startup_delay` samples. Chunks are whole frames.
    It is a pytree of the weights: pass it to a jitted function as an argument, or they are compiled in as constants.
    """
    delay: int
    """Samples of audio that must have arrived for the output to catch up with the first of them."""
    startup_delay: int
    """The same for a stream's first output. Reflect padding mirrors the first frames into the past."""

    def __init__(
        self,
        config: ModelConfig,
        step: Any,
        offline: Pass,
        rows: Callable,
        nothing: np.ndarray,
        steps: int,
        startup: int,
    ) -> None:
        self.step, self.delay, self.startup_delay = step, config.hop if steps > 1 else 0, startup * config.hop
        self._offline, self._rows, self._nothing, self._steps, self._startup = offline, rows, nothing, steps, startup
        self._state: State | None = None
        self._held: np.ndarray | None = None
        self._batched = False

    def push(self, chunk: Any) -> np.ndarray:
        """The output that this chunk completes, which may be none."""
        rows = self._rows(chunk).swapaxes(1, 2)
        if self._held is not None and (
            self._held.shape[:2] != rows.shape[:2] or self._batched != (np.ndim(chunk) == 3)
        ):
            raise CodecError(f"A chunk of shape {list(np.shape(chunk))} does not continue this stream. Flush it first.")
        held = rows if self._held is None else np.concatenate([self._held, rows], axis=-1)
        outputs, self._batched = [], np.ndim(chunk) == 3
        while size := next(
            (n for n in (_STRIDES if self._state else [self._startup]) if n * self._steps <= held.shape[-1]), 0
        ):
            self._state, output = self.step(self._state, held[..., : size * self._steps])
            outputs.append(output)
            held = held[..., size * self._steps :]
        self._held = held.copy()
        return self._join(outputs, len(held))

    def flush(self) -> np.ndarray:
        """End the recording, and give the rest of its output. The next push starts a new one."""
        held, state, outputs = self._held, self._state, []
        self._held = self._state = None
        if held is not None and (length := held.shape[-1]):
            if state is None:
                outputs = [np.stack(self._offline.clips(list(held.swapaxes(1, 2)))).swapaxes(1, 2)]
            else:
                padded = np.pad(held, ((0, 0), (0, 0), (0, self._steps - length)))
                outputs = [np.asarray(self.step(state, padded, np.full(len(held), length, np.int32))[1])]
        return self._join(outputs, 1 if held is None else len(held))

    def _join(self, outputs: list[Any], rows: int) -> np.ndarray:
        joined = np.concatenate([np.repeat(self._nothing[None], rows, axis=0), *outputs], axis=-1)
        return joined if self._batched else joined[0]


def encoder_stream(config: ModelConfig, variables: Variables, codebooks: int, offline: Pass) -> Stream:
    startup = _startup_frames(config, config, encoder_layers(config), config.hop)
    step = jax.tree_util.Partial(partial(_encode, config, codebooks, startup), variables)
    nothing = np.zeros((codebooks, 0), np.int32)
    return Stream(config, step, offline, partial(checks.audio_rows, config), nothing, config.hop, startup)


def decoder_stream(config: ModelConfig, variables: Variables, offline: Pass) -> Stream:
    if config.trim_right < 1:
        raise CodecError(f"This decoder cannot stream: with trim_right={config.trim_right} it looks ahead.")
    startup = _startup_frames(config, config.decoder_network, decoder_layers(config), 1)
    step = jax.tree_util.Partial(partial(_decode, config, startup), variables)
    nothing = np.zeros((config.channels, 0), np.float32)
    return Stream(config, step, offline, partial(checks.code_rows, config), nothing, 1, startup)


def _startup_frames(config: ModelConfig, network: SEANetConfig, layers: list[Layer], steps: int) -> int:
    obstacles = {
        "it is not causal": not network.causal,
        "it codes in segments": config.segment_seconds is not None,
        "its loudness scale needs the whole recording": config.loudness_scale,
    }
    if reasons := [reason for reason, holds in obstacles.items() if holds]:
        raise CodecError(f"This model cannot stream: {', and '.join(reasons)}. `encode` and `decode` take any length.")
    frames = 1
    for layer in layers:
        if network.padding == "reflect" and isinstance(layer, Conv | Residual):
            frames = max(frames, layer.reach[0] // steps + 1)
        steps = int(layer.output_length(steps))
    return frames


def _advance(
    network: Any, params: Variables, state: State | None, x: jax.Array, lengths: Any, steps: int, startup: int
) -> Any:
    """`x` is channels-last, with any leading axes."""
    if x.shape[-2] % steps or x.shape[-2] < steps * (startup if state is None else 1):
        raise CodecError(
            f"`step` takes whole frames of {steps}, and at least {startup * steps} to start a stream, "
            f"not {x.shape[-2]}. `push` takes any size."
        )
    y, state = network.apply(
        {"params": params, **(state or {})}, x.reshape(-1, *x.shape[-2:]), lengths, mutable=["past", "carry"]
    )
    # A network that remembers nothing still needs a state that says it has started.
    return {"past": {}} | state, y.reshape(*x.shape[:-2], *y.shape[1:])


@partial(jax.jit, static_argnums=(0, 1, 2))
@jax.default_matmul_precision("highest")
def _encode(
    config: ModelConfig,
    codebooks: int,
    startup: int,
    variables: Variables,
    state: State | None,
    chunk: Any,
    lengths: Any = None,
) -> Any:
    x = jnp.swapaxes(chunk, -1, -2)
    state, latents = _advance(Encoder(config), variables["params"]["encoder"], state, x, lengths, config.hop, startup)
    codes: Any = quantizer_of(config).apply(
        {"codebook": variables["codebook"]["quantizer"]}, latents, codebooks, method="encode"
    )
    return state, codes.mT


@partial(jax.jit, static_argnums=(0, 1))
@jax.default_matmul_precision("highest")
def _decode(config: ModelConfig, startup: int, variables: Variables, state: State | None, codes: Any) -> Any:
    latents: Any = quantizer_of(config).apply(
        {"codebook": variables["codebook"]["quantizer"]}, codes.mT, method="decode"
    )
    state, audio = _advance(Decoder(config), variables["params"]["decoder"], state, latents, None, 1, startup)
    return state, audio.mT
