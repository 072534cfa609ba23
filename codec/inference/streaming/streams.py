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

    axes: str
    """The axes of a chunk, for messages."""
    step: Callable[..., tuple[State, jax.Array]]
    """The pure function underneath: `state, output = step(state, chunk)`, for `jit`, `vmap` or `scan`.

    A state of None starts a stream, with a chunk of at least `startup_delay` samples. Chunks are whole frames.
    Where `delay` is two frames, the codes lag one frame behind, and a frame of zeros at the end brings out the last.
    It is a pytree of the weights: pass it to a jitted function as an argument, or they are compiled in as constants.
    """
    advance: Callable[..., tuple[State, jax.Array]]
    """The same for this device alone, which uses up the state that it is given. A decoder's takes latents."""
    delay: int
    """Samples of audio that must have arrived for the output to catch up with the first of them."""
    startup_delay: int
    """Samples needed for a stream's first output. Reflect padding mirrors the first frames into the past.

    Both delays count samples at the model's `sample_rate`, also for a decoder at a higher rate.
    """

    def __init__(self, network: Network, offline: Pass, zero: np.ndarray, no_output: np.ndarray) -> None:
        """`zero` is a [features, 1] chunk that `push` takes, and `no_output` is [features, 0]."""
        self._config, self._offline, self._zero, self.no_output = network.config, offline, zero, no_output
        self.frame, self.startup_frames = network.steps_in, steps.startup_frames(network)
        self._frames_ahead = steps.frames_ahead(network)
        self.delay = (1 + self._frames_ahead) * self._config.hop if network.encoding else 0
        self.startup_delay = self.startup_frames * self._config.hop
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
        first = self.startup_frames * self.frame
        # A recording that ends before its stream can start is coded offline.
        for lengths in (
            [first, *(frames * self.frame for frames in _STEP_FRAMES), 1],
            [min(1, first - 1)],
            [first - 1],
        ):
            for length in lengths:
                scratch.push(np.tile(self._zero, (batch, 1, length)))
            scratch.flush()

    def flush(self) -> np.ndarray:
        """End the recording, and give the rest of its output. The next push starts a new one."""
        held = self._held
        try:
            return self._join([], 1) if held is None else self._join(self.rest(self._state, held), len(held))
        finally:
            self._begin()

    # The next ones read no state of the stream's own, so a pool uses them too.

    @abstractmethod
    def checked(self, chunk: Any, is_first: bool) -> np.ndarray:
        """A user's chunk as [batch, steps, features]."""

    def inputs(self, chunks: list[np.ndarray]) -> list[np.ndarray]:
        """What `advance` takes for some checked [steps, features]."""
        return chunks

    def zeros(self, frames: int) -> np.ndarray:
        """A chunk of so many frames."""
        return np.tile(self._zero, frames * self.frame)

    def frames_to_take(self, available: int, started: bool) -> int:
        sizes = _STEP_FRAMES if started else [self.startup_frames]
        return max((size for size in sizes if size <= available), default=0)

    def rest(self, state: State | None, held: np.ndarray) -> list[np.ndarray]:
        """The outputs of a last, partial frame, and of those that were waiting for what follows them."""
        outputs, length = [], held.shape[-1]
        if state is None:  # The recording ended before the stream could start.
            return [np.stack(self._offline.clips(list(held.mT))).mT] if length else []
        frame = np.pad(held, ((0, 0), (0, 0), (0, self.frame - length)))
        if length:
            # A network that looks ahead is still at the frame before, which is whole.
            lengths = None if self._frames_ahead else np.full(len(held), length, np.int32)
            state, output = self.advance(state, frame, lengths)
            outputs.append(output)
        for _ in range(self._frames_ahead):
            state, output = self.advance(state, np.zeros_like(frame))
            outputs.append(output)
        return list(map(np.asarray, outputs))

    def _check_continues(self, chunk: Any, rows: np.ndarray) -> None:
        if self._held is not None and (len(self._held) != len(rows) or self._batched != (np.ndim(chunk) == 3)):
            raise CodecError(f"A chunk of shape {list(np.shape(chunk))} does not continue this stream. Flush it first.")
        self._batched = np.ndim(chunk) == 3

    def _run(self, rows: np.ndarray) -> np.ndarray:
        """Give [batch, steps, features] to the network, and hold back what is too little for a step."""
        held = rows.mT if self._held is None else np.concatenate([self._held, rows.mT], axis=-1)
        outputs = []
        while size := self.frames_to_take(held.shape[-1] // self.frame, started=self._state is not None):
            self._state, output = self.advance(self._state, held[..., : size * self.frame])
            outputs.append(output)
            held = held[..., size * self.frame :]
        self._held = held.copy()
        return self._join(outputs, len(held))

    def _join(self, outputs: list[Any], rows: int) -> np.ndarray:
        joined = np.concatenate([np.repeat(self.no_output[None], rows, axis=0), *outputs], axis=-1)
        return joined if self._batched else joined[0]


class EncoderStream(Stream):
    """From audio to codes."""

    axes = "[channels, samples]"

    def __init__(self, network: Network, variables: Variables, offline: Pass, codebooks: int) -> None:
        config = network.config
        super().__init__(network, offline, np.zeros((config.channels, 1), "f4"), np.zeros((codebooks, 0), np.int32))
        self._codebooks = self._most_codebooks = codebooks
        self.step = jax.tree_util.Partial(partial(steps.checked_step, network, codebooks), variables)
        if _on_a_cpu():
            faster = config.build_quantizer().for_cpu_streams(quantizer_variables(variables), codebooks)
            variables = with_quantizer_variables(variables, faster)
        self.advance = _advance(network, codebooks, variables)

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
        rows = self.checked(chunk, self._held is None)
        self._check_continues(chunk, rows)
        return self._run(rows)

    def checked(self, chunk: Any, is_first: bool) -> np.ndarray:
        return checks.audio_rows(self._config, chunk)

    def _join(self, outputs: list[Any], rows: int) -> np.ndarray:
        return super()._join(outputs, rows)[..., : self._codebooks, :]


class DecoderStream(Stream):
    """From codes to audio. `push` makes latents first, so that the network's programs serve any number of codebooks."""

    axes = "[codebooks, frames]"

    def __init__(self, network: Network, variables: Variables, offline: Pass) -> None:
        config, precision = network.config, _push_precision()
        super().__init__(network, offline, np.zeros((config.codebooks, 1), "i4"), np.zeros((config.channels, 0), "f4"))
        self.step = jax.tree_util.Partial(partial(steps.checked_step, network, None), variables)
        self.advance = _advance(network, None, variables)
        self._dequantize = partial(steps.dequantize, config, precision, variables)

    def _begin(self) -> None:
        super()._begin()
        self._last_latents: np.ndarray | None = None
        self._lost_in_a_row = 0
        self._fader = concealment.Fader(self._config.output_hop)

    def push(self, chunk: Any) -> np.ndarray:
        """The [channels, samples] for these [codebooks, frames]. Each push may have another number of codebooks."""
        return self.push_shaped(self._shaped(chunk, is_first=self._held is None))

    def checked(self, chunk: Any, is_first: bool) -> np.ndarray:
        return checks.code_rows(self._config, self._shaped(chunk, is_first))

    def inputs(self, chunks: list[np.ndarray]) -> list[np.ndarray]:
        """The latents. All chunks with one number of codebooks go together."""
        latents: dict[int, np.ndarray] = {}
        for count in {chunk.shape[1] for chunk in chunks}:
            own = {index: chunk for index, chunk in enumerate(chunks) if chunk.shape[1] == count}
            joined = self._latents(np.concatenate(list(own.values()))[None])[0]
            latents |= zip(own, np.split(joined, np.cumsum(list(map(len, own.values())))), strict=False)
        return [latents[index] for index in range(len(chunks))]

    def _shaped(self, chunk: Any, is_first: bool) -> np.ndarray:
        # Only a recording's first push is suspected of swapped axes, so that one doubt gives one warning.
        return (checks.bare_codes if is_first else checks.shaped_codes)(self._config, chunk)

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


def _on_a_cpu() -> bool:
    return (platforms.forced() or platforms.current_device().platform) == "cpu"


def _advance(network: Network, codebooks: int | None, variables: Variables) -> Callable[..., tuple[State, jax.Array]]:
    return partial(steps.step_in_place, network, codebooks, _push_precision(), variables, in_groups=_on_a_cpu())


def _push_precision() -> str:
    """`step` may be compiled for any device. `push` stays on this one, so on a CPU it can be faster.

    A CPU multiplies in true float32 anyway, and is several times slower for one frame when it is asked to.
    """
    return "default" if _on_a_cpu() else "highest"


def delays(config: ModelConfig) -> tuple[int, int]:
    """The samples by which decoded audio lags behind a live input, and those that its first output waits for."""
    encoder, decoder = Network(config, encoding=True), Network(config, encoding=False)
    ahead = steps.frames_ahead(encoder)
    first = max(steps.startup_frames(encoder), ahead + steps.startup_frames(decoder))
    return (1 + ahead) * config.hop, first * config.hop
