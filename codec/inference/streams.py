"""Streams for causal models: chunks of any size in, the offline result out."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from codec.config import ModelConfig
from codec.errors import CodecError
from codec.families.module import Decoder, Encoder, apply_quantizer, quantizer_variables, with_quantizer_variables
from codec.inference import checks
from codec.inference.network import Network
from codec.inference.passes import Pass
from codec.nn.interface import Layer, Variables
from codec.nn.kernels import platforms

State = dict[str, Any]
_STRIDES = (64, 8, 1)
"""Frames are taken this many at a time, so that any chunking needs few compilations."""


class Stream(ABC):
    """Takes and gives channels-first arrays, with a batch axis or without."""

    step: Callable[..., tuple[State, jax.Array]]
    """The pure function underneath: `state, output = step(state, chunk)`, for `jit`, `vmap` or `scan`.

    A state of None starts a stream, with a chunk of at least `startup_delay` samples. Chunks are whole frames.
    Where `delay` is two frames, the codes lag one frame behind, and a frame of zeros at the end brings out the last.
    It is a pytree of the weights: pass it to a jitted function as an argument, or they are compiled in as constants.
    """
    _own_step: Callable[..., tuple[State, jax.Array]]
    delay: int
    """Samples of audio that must have arrived for the output to catch up with the first of them."""
    startup_delay: int
    """Samples needed for a stream's first output. Reflect padding mirrors the first frames into the past."""

    def __init__(self, network: Network, offline: Pass, nothing: np.ndarray) -> None:
        """`offline` codes a recording that ends before the stream has started. `nothing` is an output of no steps."""
        self._config, self._offline, self._nothing = network.config, offline, nothing
        self._steps, self._startup = network.steps_in, _startup_frames(network)
        self._frames_ahead = _frames_ahead(network)
        self.delay = (1 + self._frames_ahead) * self._config.hop if network.encoding else 0
        self.startup_delay = self._startup * self._config.hop
        self._state: State | None = None
        self._held: np.ndarray | None = None
        self._batched = False

    def _bind(self, step: Callable, variables: Variables, on_a_cpu: Variables) -> None:
        """`step` may be compiled for any device. `push` stays on this one, so on a CPU it can take a faster form.

        A CPU multiplies in true float32 anyway, and is several times slower for one frame when it is asked to.
        """
        self.step = self._own_step = jax.tree_util.Partial(partial(step, "highest"), variables)
        if (platforms.forced() or platforms.current_device().platform) == "cpu":
            self._own_step = partial(step, "default", on_a_cpu)

    @abstractmethod
    def _rows(self, chunk: Any) -> np.ndarray:
        """The chunk, checked, as [batch, steps, features]."""

    def push(self, chunk: Any) -> np.ndarray:
        """The output that this chunk completes, which may be none."""
        rows = self._rows(chunk).swapaxes(1, 2)
        if self._held is not None and (
            self._held.shape[:2] != rows.shape[:2] or self._batched != (np.ndim(chunk) == 3)
        ):
            raise CodecError(f"A chunk of shape {list(np.shape(chunk))} does not continue this stream. Flush it first.")
        held = rows if self._held is None else np.concatenate([self._held, rows], axis=-1)
        outputs, self._batched = [], np.ndim(chunk) == 3
        while size := self._frames_to_take(held.shape[-1] // self._steps):
            self._state, output = self._own_step(self._state, held[..., : size * self._steps])
            outputs.append(output)
            held = held[..., size * self._steps :]
        self._held = held.copy()
        return self._join(outputs, len(held))

    def flush(self) -> np.ndarray:
        """End the recording, and give the rest of its output. The next push starts a new one."""
        held, state, outputs = self._held, self._state, []
        self._held = self._state = None
        if held is not None and state is not None:
            outputs = self._finish(state, held)
        elif held is not None and held.shape[-1]:
            outputs = [np.stack(self._offline.clips(list(held.swapaxes(1, 2)))).swapaxes(1, 2)]
        return self._join(outputs, 1 if held is None else len(held))

    def _finish(self, state: State, rest: np.ndarray) -> list[Any]:
        """The outputs of a last, partial frame, and of those that were waiting for what follows them."""
        outputs, length = [], rest.shape[-1]
        frame = np.pad(rest, ((0, 0), (0, 0), (0, self._steps - length)))
        if length:
            # A network that looks ahead is still at the frame before, which is whole.
            lengths = None if self._frames_ahead else np.full(len(rest), length, np.int32)
            state, output = self._own_step(state, frame, lengths)
            outputs.append(output)
        for _ in range(self._frames_ahead):
            state, output = self._own_step(state, np.zeros_like(frame))
            outputs.append(output)
        return outputs

    def _frames_to_take(self, available: int) -> int:
        sizes = _STRIDES if self._state else [self._startup]
        return max((size for size in sizes if size <= available), default=0)

    def _join(self, outputs: list[Any], rows: int) -> np.ndarray:
        joined = np.concatenate([np.repeat(self._nothing[None], rows, axis=0), *outputs], axis=-1)
        return joined if self._batched else joined[0]


class EncoderStream(Stream):
    def __init__(self, network: Network, variables: Variables, offline: Pass, codebooks: int) -> None:
        super().__init__(network, offline, np.zeros((codebooks, 0), np.int32))
        faster = self._config.build_quantizer().for_cpu_streams(quantizer_variables(variables), codebooks)
        step = partial(_encode, self._config, codebooks, self._startup)
        self._bind(step, variables, with_quantizer_variables(variables, faster))

    def _rows(self, chunk: Any) -> np.ndarray:
        return checks.audio_rows(self._config, chunk)


class DecoderStream(Stream):
    def __init__(self, network: Network, variables: Variables, offline: Pass) -> None:
        super().__init__(network, offline, np.zeros((network.config.channels, 0), np.float32))
        self._bind(partial(_decode, self._config, self._startup), variables, variables)

    def _rows(self, chunk: Any) -> np.ndarray:
        return checks.code_rows(self._config, chunk)


def _startup_frames(network: Network) -> int:
    """The frames that a stream's first step needs. Refuses a network that cannot stream."""
    config = network.config
    layers = network.layers[1:] if _frames_ahead(network) else network.layers
    ahead = [layer.name for layer in layers if layer.reach[1] or layer.spans_input]
    obstacles = {
        f"it is not causal (its {network.name}'s layer {''.join(map(str, ahead[:1]))} looks ahead)": bool(ahead),
        "it codes in segments": config.segment_seconds is not None,
        "its loudness scale needs the whole recording": config.loudness_scale,
    }
    if reasons := [reason for reason, holds in obstacles.items() if holds]:
        raise CodecError(f"This model cannot stream: {', and '.join(reasons)}. `encode` and `decode` take any length.")
    needed = (layer.startup_steps // steps + 1 for layer, steps in zip(network.layers, network.steps, strict=False))
    return max(needed) + _frames_ahead(network)


def _frames_ahead(network: Network) -> int:
    """The frames that an encoder's first layer waits for."""
    return network.layers[0].held_steps // network.steps_in if network.encoding else 0


def _check_memory(layers: list[Layer], state: State) -> None:
    for layer in layers:
        if layer.reach[0] and layer.name not in state["past"]:
            raise CodecError(f"This model cannot stream: its layer {layer.name} looks back, but keeps no `past`.")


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


@partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _encode(
    config: ModelConfig,
    codebooks: int,
    startup: int,
    precision: str,
    variables: Variables,
    state: State | None,
    chunk: Any,
    lengths: Any = None,
) -> Any:
    if not jnp.issubdtype(chunk.dtype, jnp.floating) or chunk.shape[-2:-1] != (config.channels,):
        raise CodecError(
            f"`step` takes floating-point audio, with full scale at 1, as [..., {config.channels}, samples], "
            f"not {chunk.dtype} {list(chunk.shape)}."
        )
    x = jnp.swapaxes(chunk, -1, -2)
    params = variables["params"]["encoder"]
    with jax.default_matmul_precision(precision):
        state, latents = _advance(Encoder(config), params, state, x, lengths, config.hop, startup)
        codes = apply_quantizer(config, variables, "encode", latents.reshape(-1, *latents.shape[-2:]), codebooks)
    _check_memory(config.encoder_layers(), state)
    return state, codes.reshape(*latents.shape[:-1], codebooks).mT


@partial(jax.jit, static_argnums=(0, 1, 2))
def _decode(
    config: ModelConfig, startup: int, precision: str, variables: Variables, state: State | None, codes: Any
) -> Any:
    if not jnp.issubdtype(codes.dtype, jnp.integer) or codes.ndim < 2:
        raise CodecError(
            f"`step` takes integer codes as [..., codebooks, frames], not {codes.dtype} {list(codes.shape)}."
        )
    with jax.default_matmul_precision(precision):
        latents = apply_quantizer(config, variables, "decode", codes.reshape(-1, *codes.shape[-2:]).mT)
        latents = latents.reshape(*codes.shape[:-2], *latents.shape[1:])
        state, audio = _advance(Decoder(config), variables["params"]["decoder"], state, latents, None, 1, startup)
    _check_memory(config.decoder_layers(), state)
    return state, audio.mT
