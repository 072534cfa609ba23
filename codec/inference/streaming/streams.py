"""Streams for causal models: chunks of any size in, the offline result out."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from codec.config import ModelConfig
from codec.errors import CodecError
from codec.inference import checks
from codec.inference.network import Network
from codec.inference.passes import Pass
from codec.inference.streaming import concealment
from codec.module import Decoder, Encoder, apply_quantizer, quantizer_variables, with_quantizer_variables
from codec.nn.interface import Layer, Variables
from codec.nn.kernels import platforms

State = dict[str, Any]
_STRIDES = (64, 8, 1)
"""Frames are taken this many at a time, so that any chunking needs few compilations."""
_DEQUANTIZED_AT_ONCE = 8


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

    def __init__(self, network: Network, nothing: np.ndarray) -> None:
        """`nothing` is an output of no steps."""
        self._config, self._nothing = network.config, nothing
        self._steps, self._startup = network.steps_in, _startup_frames(network)
        self._frames_ahead = _frames_ahead(network)
        self.delay = (1 + self._frames_ahead) * self._config.hop if network.encoding else 0
        self.startup_delay = self._startup * self._config.hop
        self._batched = False
        self._begin()

    def _begin(self) -> None:
        """Forget the recording so far."""
        self._state: State | None = None
        self._held: np.ndarray | None = None

    @abstractmethod
    def push(self, chunk: Any) -> np.ndarray:
        """The output that this chunk completes, which may be none."""

    @abstractmethod
    def _zeros(self, batch: int, steps: int) -> np.ndarray:
        """A chunk that `push` takes."""

    @abstractmethod
    def _whole(self, held: np.ndarray) -> Any:
        """The output for a recording that ends before the stream has started."""

    def warm_up(self, batch: int = 1) -> None:
        """Compile now what pushes of any size will need, so that none of them waits for it. It changes no output."""
        if not isinstance(batch, int | np.integer) or batch < 1:
            raise CodecError(f"`warm_up` takes the number of rows in a batch, which is at least 1, not {batch!r}.")
        scratch = copy.copy(self)
        scratch._begin()
        for frames in (self._startup, *_STRIDES):
            scratch.push(self._zeros(batch, frames * self._steps))
        scratch.push(self._zeros(batch, 1))
        scratch.flush()

    def flush(self) -> np.ndarray:
        """End the recording, and give the rest of its output. The next push starts a new one."""
        held, state, outputs = self._held, self._state, []
        try:
            if held is not None and state is not None:
                outputs = self._finish(state, held)
            elif held is not None and held.shape[-1]:
                outputs = [self._whole(held)]
            return self._join(outputs, 1 if held is None else len(held))
        finally:
            self._begin()

    def _check_continues(self, chunk: Any, rows: np.ndarray) -> None:
        if self._held is not None and (len(self._held) != len(rows) or self._batched != (np.ndim(chunk) == 3)):
            raise CodecError(f"A chunk of shape {list(np.shape(chunk))} does not continue this stream. Flush it first.")
        self._batched = np.ndim(chunk) == 3

    def _run(self, rows: np.ndarray) -> np.ndarray:
        """Give [batch, steps, features] to the network, and hold back what is too little for a step."""
        held = rows.mT if self._held is None else np.concatenate([self._held, rows.mT], axis=-1)
        outputs = []
        while size := self._frames_to_take(held.shape[-1] // self._steps):
            self._state, output = self._own_step(self._state, held[..., : size * self._steps])
            outputs.append(output)
            held = held[..., size * self._steps :]
        self._held = held.copy()
        return self._join(outputs, len(held))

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
    """From audio to codes."""

    def __init__(self, network: Network, variables: Variables, offline: Pass, codebooks: int) -> None:
        super().__init__(network, np.zeros((codebooks, 0), np.int32))
        self._offline, self._codebooks, self._most_codebooks = offline, codebooks, codebooks
        step = partial(_encode, self._config, codebooks, self._startup)
        self.step = self._own_step = jax.tree_util.Partial(partial(step, "highest"), variables)
        if _own_precision() == "default":
            faster = self._config.build_quantizer().for_cpu_streams(quantizer_variables(variables), codebooks)
            self._own_step = partial(step, "default", with_quantizer_variables(variables, faster))

    @property
    def bandwidth(self) -> float:
        """The kbps of the codes that come out. It may be set between pushes, up to the one that the stream began with.

        Fewer codebooks are a prefix of more, so a change needs no compilation. It does not apply to `step`.
        """
        config = self._config
        named = (offered for offered in config.bandwidths if config.codebooks_at(offered) == self._codebooks)
        return next(named, config.kbps(self._codebooks))

    @bandwidth.setter
    def bandwidth(self, bandwidth: float) -> None:
        if (codebooks := self._config.codebooks_at(bandwidth)) > self._most_codebooks:
            raise CodecError(
                f"This stream was made for at most {self._config.kbps(self._most_codebooks):.3g} kbps. Make it with "
                "the highest bandwidth that it will need, and then lower its `bandwidth`."
            )
        self._codebooks = codebooks

    def push(self, chunk: Any) -> np.ndarray:
        """The [codebooks, frames] that these [channels, samples] complete, which may be none."""
        rows = checks.audio_rows(self._config, chunk)
        self._check_continues(chunk, rows)
        return self._run(rows)

    def _zeros(self, batch: int, steps: int) -> np.ndarray:
        return np.zeros((batch, self._config.channels, steps), np.float32)

    def _whole(self, held: np.ndarray) -> np.ndarray:
        return np.stack(self._offline.clips(list(held.mT))).mT

    def _join(self, outputs: list[Any], rows: int) -> np.ndarray:
        return super()._join(outputs, rows)[..., : self._codebooks, :]


class DecoderStream(Stream):
    """From codes to audio. `push` makes latents first, so that the network's programs serve any number of codebooks."""

    def __init__(self, network: Network, variables: Variables) -> None:
        super().__init__(network, np.zeros((network.config.channels, 0), np.float32))
        self._variables, self._precision = variables, _own_precision()
        self.step = jax.tree_util.Partial(partial(_decode, self._config, self._startup, "highest"), variables)
        self._own_step = partial(_synthesise, self._config, self._startup, self._precision, variables)

    def _begin(self) -> None:
        super()._begin()
        self._last_latents: np.ndarray | None = None
        self._lost_in_a_row = 0
        self._fader = concealment.Fader(self._config.output_hop)

    def push(self, chunk: Any) -> np.ndarray:
        """The [channels, samples] for these [codebooks, frames]. Each push may have another number of codebooks."""
        # Only a recording's first push is suspected of swapped axes, so that one doubt gives one warning.
        check = checks.bare_codes if self._held is None else checks.shaped_codes
        return self.push_shaped(check(self._config, chunk))

    def push_shaped(self, chunk: np.ndarray) -> np.ndarray:
        """`push` for codes whose axes are known, as a packet's are."""
        rows = checks.code_rows(self._config, chunk)
        self._check_continues(chunk, rows)
        latents = self._latents(rows)
        if frames := latents.shape[1]:
            self._last_latents, self._lost_in_a_row = latents[:, -1:].copy(), 0
            self._fader.expect([1.0] * frames)
        return self._run(latents)

    def conceal(self, frames: int = 1, following: Any = None) -> np.ndarray:
        """Audio in place of so many lost frames, in all rows of a batch. A long loss fades to silence.

        If the codes after the loss have arrived, give them as `following` for a better result, and push them next.
        """
        if not isinstance(frames, int | np.integer) or frames < 0:
            raise CodecError(f"`conceal` takes the number of lost frames, not {frames!r}.")
        after, batch = None, 1 if self._held is None else len(self._held)
        if following is not None:
            following = checks.shaped_codes(self._config, following)
            rows = checks.code_rows(self._config, following)
            self._check_continues(following, rows)
            after, batch = self._latents(rows[:, :1]) if rows.size else None, len(rows)
        elif self._held is None:
            self._batched = False
        pieces = []
        if self._last_latents is not None:
            # One frame at a time, for which every live stream has a program.
            for latents in concealment.latents(self._last_latents, after, frames).swapaxes(0, 1):
                if self._fader.is_silent:
                    break
                self._lost_in_a_row += 1
                self._fader.expect([concealment.gain(self._lost_in_a_row, self._config.frame_rate)])
                self._last_latents = latents[:, None]
                pieces.append(self._run(self._last_latents))
        shape = (batch, self._config.channels, (frames - len(pieces)) * self._config.output_hop)
        return np.concatenate([*pieces, np.zeros(shape if self._batched else shape[1:], np.float32)], axis=-1)

    def _latents(self, rows: np.ndarray) -> np.ndarray:
        """[batch, frames, dim] from [batch, frames, codebooks], through one program for all sizes."""
        config, (batch, frames, codebooks), size = self._config, rows.shape, _DEQUANTIZED_AT_ONCE
        padded = np.zeros((batch, frames + -frames % size, config.codebooks), np.int32)
        padded[:, :frames, :codebooks] = rows
        pieces = [
            _dequantize(config, self._precision, self._variables, padded[:, start : start + size], codebooks)
            for start in range(0, frames, size)
        ]
        return np.concatenate([np.zeros((batch, 0, config.latent_dim), np.float32), *pieces], axis=1)[:, :frames]

    def _zeros(self, batch: int, steps: int) -> np.ndarray:
        return np.zeros((batch, self._config.codebooks, steps), np.int32)

    def _whole(self, held: np.ndarray) -> np.ndarray:
        frames = held.shape[-1]
        padded = np.pad(held, ((0, 0), (0, 0), (0, self._startup - frames)))
        audio = _synthesise_whole(self._config, self._variables, padded, np.full(len(held), frames, np.int32))
        return np.asarray(audio)[..., : frames * self._config.output_hop]

    def _join(self, outputs: list[Any], rows: int) -> np.ndarray:
        return self._fader.apply(super()._join(outputs, rows))


def _own_precision() -> str:
    """`step` may be compiled for any device. `push` stays on this one, so on a CPU it can take a faster form.

    A CPU multiplies in true float32 anyway, and is several times slower for one frame when it is asked to.
    """
    return "default" if (platforms.forced() or platforms.current_device().platform) == "cpu" else "highest"


def delays(config: ModelConfig) -> tuple[int, int]:
    """The samples by which decoded audio lags behind a live input, and those that its first output waits for."""
    encoder, decoder = Network(config, encoding=True), Network(config, encoding=False)
    first = max(_startup_frames(encoder), _frames_ahead(encoder) + _startup_frames(decoder))
    return (1 + _frames_ahead(encoder)) * config.hop, first * config.hop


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
    return _synthesise(config, startup, precision, variables, state, latents.mT)


@partial(jax.jit, static_argnums=(0, 1))
def _dequantize(config: ModelConfig, precision: str, variables: Variables, codes: Any, codebooks: Any) -> Any:
    """The latents of the first `codebooks` codebooks, a number that is not compiled in."""

    def decode(count: int) -> Any:
        return apply_quantizer(config, variables, "decode", codes[..., :count])

    with jax.default_matmul_precision(precision):
        return jax.lax.switch(codebooks - 1, [partial(decode, count + 1) for count in range(config.codebooks)])


@partial(jax.jit, static_argnums=(0, 1, 2))
def _synthesise(
    config: ModelConfig, startup: int, precision: str, variables: Variables, state: State | None, latents: Any
) -> Any:
    """From [..., dim, frames] to [..., channels, samples]."""
    with jax.default_matmul_precision(precision):
        state, audio = _advance(Decoder(config), variables["params"]["decoder"], state, latents.mT, None, 1, startup)
    _check_memory(config.decoder_config.decoder_layers(), state)
    return state, audio.mT


@partial(jax.jit, static_argnums=0)
@jax.default_matmul_precision("highest")
def _synthesise_whole(config: ModelConfig, variables: Variables, latents: Any, lengths: Any) -> Any:
    audio: Any = Decoder(config).apply({"params": variables["params"]["decoder"]}, latents.mT, lengths)
    return audio.mT
