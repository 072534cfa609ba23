"""Streams for causal models: chunks of any size in, the offline result out."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

from codec.config import ModelConfig
from codec.errors import CodecError
from codec.inference import checks
from codec.inference.network import Network, State
from codec.inference.passes import Pass
from codec.inference.streaming import concealment, steps
from codec.module import quantizer_variables, with_quantizer_variables
from codec.nn.interface import Variables
from codec.nn.kernels import platforms

_STEP_FRAMES = (64, 8, 1)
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
    _push_step: Callable[..., tuple[State, jax.Array]]
    """The same for this device alone. A decoder's takes latents."""
    delay: int
    """Samples of audio that must have arrived for the output to catch up with the first of them."""
    startup_delay: int
    """Samples needed for a stream's first output. Reflect padding mirrors the first frames into the past.

    Both delays count samples at the model's `sample_rate`, also for a decoder at a higher rate.
    """

    def __init__(self, network: Network, offline: Pass, zero: np.ndarray, no_output: np.ndarray) -> None:
        """`zero` is a [features, 1] chunk that `push` takes, and `no_output` is [features, 0]."""
        self._config, self._offline, self._zero, self._no_output = network.config, offline, zero, no_output
        self._frame, self._startup_frames = network.steps_in, steps.startup_frames(network)
        self._frames_ahead = steps.frames_ahead(network)
        self.delay = (1 + self._frames_ahead) * self._config.hop if network.encoding else 0
        self.startup_delay = self._startup_frames * self._config.hop
        self._batched = False
        self._begin()

    def _begin(self) -> None:
        """Forget the recording so far."""
        self._state: State | None = None
        self._held: np.ndarray | None = None
        """[batch, features, steps] of input that are too few for a step."""

    @abstractmethod
    def push(self, chunk: Any) -> np.ndarray:
        """The output that this chunk completes, which may be none."""

    def warm_up(self, batch: int = 1) -> None:
        """Compile now what pushes of any size will need, so that none of them waits for it. It changes no output."""
        if not isinstance(batch, int | np.integer) or batch < 1:
            raise CodecError(f"`warm_up` takes the number of rows in a batch, which is at least 1, not {batch!r}.")
        scratch = copy.copy(self)
        scratch._begin()
        for frames in (self._startup_frames, *_STEP_FRAMES):
            scratch.push(np.tile(self._zero, (batch, 1, frames * self._frame)))
        scratch.push(np.tile(self._zero, (batch, 1, 1)))
        scratch.flush()

    def flush(self) -> np.ndarray:
        """End the recording, and give the rest of its output. The next push starts a new one."""
        held, state, outputs = self._held, self._state, []
        try:
            if held is not None and state is not None:
                outputs = self._finish(state, held)
            elif held is not None and held.shape[-1]:
                # The recording ended before the stream could start.
                outputs = [np.stack(self._offline.clips(list(held.mT))).mT]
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
        while size := self._frames_to_take(held.shape[-1] // self._frame):
            self._state, output = self._push_step(self._state, held[..., : size * self._frame])
            outputs.append(output)
            held = held[..., size * self._frame :]
        self._held = held.copy()
        return self._join(outputs, len(held))

    def _finish(self, state: State, rest: np.ndarray) -> list[Any]:
        """The outputs of a last, partial frame, and of those that were waiting for what follows them."""
        outputs, length = [], rest.shape[-1]
        frame = np.pad(rest, ((0, 0), (0, 0), (0, self._frame - length)))
        if length:
            # A network that looks ahead is still at the frame before, which is whole.
            lengths = None if self._frames_ahead else np.full(len(rest), length, np.int32)
            state, output = self._push_step(state, frame, lengths)
            outputs.append(output)
        for _ in range(self._frames_ahead):
            state, output = self._push_step(state, np.zeros_like(frame))
            outputs.append(output)
        return outputs

    def _frames_to_take(self, available: int) -> int:
        sizes = [self._startup_frames] if self._state is None else _STEP_FRAMES
        return max((size for size in sizes if size <= available), default=0)

    def _join(self, outputs: list[Any], rows: int) -> np.ndarray:
        joined = np.concatenate([np.repeat(self._no_output[None], rows, axis=0), *outputs], axis=-1)
        return joined if self._batched else joined[0]


class EncoderStream(Stream):
    """From audio to codes."""

    def __init__(self, network: Network, variables: Variables, offline: Pass, codebooks: int) -> None:
        config = network.config
        super().__init__(network, offline, np.zeros((config.channels, 1), "f4"), np.zeros((codebooks, 0), np.int32))
        self._codebooks = self._most_codebooks = codebooks
        self.step = jax.tree_util.Partial(partial(steps.checked_step, network, codebooks), variables)
        if (precision := _push_precision()) == "default":
            faster = config.build_quantizer().for_cpu_streams(quantizer_variables(variables), codebooks)
            variables = with_quantizer_variables(variables, faster)
        self._push_step = partial(steps.step, network, codebooks, precision, variables)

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

    def _join(self, outputs: list[Any], rows: int) -> np.ndarray:
        return super()._join(outputs, rows)[..., : self._codebooks, :]


class DecoderStream(Stream):
    """From codes to audio. `push` makes latents first, so that the network's programs serve any number of codebooks."""

    def __init__(self, network: Network, variables: Variables, offline: Pass) -> None:
        config, precision = network.config, _push_precision()
        super().__init__(network, offline, np.zeros((config.codebooks, 1), "i4"), np.zeros((config.channels, 0), "f4"))
        self.step = jax.tree_util.Partial(partial(steps.checked_step, network, None), variables)
        self._push_step = partial(steps.step, network, None, precision, variables)
        self._dequantize = partial(steps.dequantize, config, precision, variables)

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
        pieces = [self._dequantize(padded[:, start : start + size], codebooks) for start in range(0, frames, size)]
        return np.concatenate([np.zeros((batch, 0, config.latent_dim), np.float32), *pieces], axis=1)[:, :frames]

    def _join(self, outputs: list[Any], rows: int) -> np.ndarray:
        return self._fader.apply(super()._join(outputs, rows))


def _push_precision() -> str:
    """`step` may be compiled for any device. `push` stays on this one, so on a CPU it can be faster.

    A CPU multiplies in true float32 anyway, and is several times slower for one frame when it is asked to.
    """
    return "default" if (platforms.forced() or platforms.current_device().platform) == "cpu" else "highest"


def delays(config: ModelConfig) -> tuple[int, int]:
    """The samples by which decoded audio lags behind a live input, and those that its first output waits for."""
    encoder, decoder = Network(config, encoding=True), Network(config, encoding=False)
    ahead = steps.frames_ahead(encoder)
    first = max(steps.startup_frames(encoder), ahead + steps.startup_frames(decoder))
    return (1 + ahead) * config.hop, first * config.hop
