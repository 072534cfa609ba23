"""A model's weights made ready for inference on one device."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np

from codec.audio.reading import fit
from codec.config import ModelConfig
from codec.config.registry import is_built_in
from codec.errors import CodecError
from codec.inference.network import Network
from codec.inference.passes import ROWS, InnerLayers, OuterLayers, Pass, SplitPass
from codec.inference.streaming import streams
from codec.inference.whole_pass import WholePass, rows_for
from codec.module import apply_quantizer, for_coding
from codec.nn.interface import Variables
from codec.nn.kernels import platforms

_QUANTIZED_AT_ONCE = 512


def is_accelerated() -> bool:
    """Whether an engine that this thread makes takes an accelerator's path."""
    return (platforms.forced() or platforms.current_device().platform) != "cpu"


class Engine:
    """Weight norm is folded into the kernels once. A stream would otherwise redo it for every frame."""

    def __init__(self, config: ModelConfig, variables: Variables) -> None:
        self.config, self._encoder, self._decoder = config, Network(config, True), Network(config, False)
        self._encoder.check()
        self._decoder.check()
        self._given = jax.device_get(for_coding(config, variables))
        networks = self._encoder.name, self._decoder.name
        others = {name: own for name, own in self._given["params"].items() if name not in networks}
        self._variables = jax.device_put(self._given | {"params": others})
        """The quantizer's. Each network's are added when it is first used, since a command needs only one."""
        self._trusts_quantizer = is_built_in(type(config.build_quantizer()))
        self._device = device = platforms.current_device()
        self._forms = platforms.forced()
        self.accelerated = is_accelerated()
        self.rows = rows_for(config, device) if self.accelerated else ROWS
        """How many clips it codes at a time."""
        self._fills_rows = False

    def prepare_for(self, clips: int) -> int:
        """Before any coding: get ready for this many clips in batches. Returns the smallest batch that wastes no time.

        An accelerator fills up every batch to that size, since each size is a program of its own. A CPU gains from a
        batch only in recurrent layers.
        """
        if self.accelerated:
            self.rows, self._fills_rows = min(self.rows, clips), True
            return self.rows
        recurrent = any(layer.recurrent for layer in (*self._encoder.layers, *self._decoder.layers))
        return self.rows if recurrent else 1

    def _with_weights_of(self, network: Network) -> Variables:
        with jax.default_device(self._device), platforms.forcing(self._forms):
            own = jax.device_put(network.folded(self._given["params"].get(network.name, {})))
        return self._variables | {"params": self._variables["params"] | {network.name: own}}

    @cached_property
    def _encoder_variables(self) -> Variables:
        return self._with_weights_of(self._encoder)

    @cached_property
    def _decoder_variables(self) -> Variables:
        return self._with_weights_of(self._decoder)

    @cached_property
    def _outer_encoder(self) -> OuterLayers:
        return OuterLayers(self._encoder, self._encoder_variables)

    def encoder(self, codebooks: int | None) -> Pass:
        """From audio to codes, or to latents if `codebooks` is None."""
        encoder = self._encoder_pass(codebooks)
        return encoder if codebooks is None or self._trusts_quantizer else _CheckedCodes(self.config, encoder)

    def _encoder_pass(self, codebooks: int | None) -> Pass:
        if self.accelerated:
            return WholePass(self._encoder, self._encoder_variables, self.rows, self._fills_rows, codebooks)
        return SplitPass(self._outer_encoder, InnerLayers(self._encoder, self._encoder_variables, codebooks))

    @cached_property
    def decoder(self) -> Pass:
        network, variables = self._decoder, self._decoder_variables
        if self.accelerated:
            return WholePass(network, variables, self.rows, self._fills_rows)
        return SplitPass(InnerLayers(network, variables), OuterLayers(network, variables))

    def encoder_stream(self, codebooks: int) -> streams.EncoderStream:
        return streams.EncoderStream(self._encoder, self._encoder_variables, self.encoder(codebooks), codebooks)

    def decoder_stream(self) -> streams.DecoderStream:
        return streams.DecoderStream(self._decoder, self._decoder_variables)

    def quantize(self, latents: np.ndarray, codebooks: int) -> np.ndarray:
        """[frames, codebooks] codes from [frames, dim] latents."""
        return _in_pieces(partial(_quantize, self.config, codebooks, self._variables), latents)

    def dequantize(self, codes: np.ndarray) -> np.ndarray:
        """[frames, dim] latents from [frames, codebooks] codes."""
        return _in_pieces(partial(_dequantize, self.config, self._variables), codes)


@dataclass(frozen=True)
class _CheckedCodes:
    """An encoder with a user's quantizer. A file would keep only the low bits of a code that is too large."""

    config: ModelConfig
    encoder: Pass

    def chunks(self, chunks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        return map(self._checked, self.encoder.chunks(chunks))

    def clips(self, clips: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [self._checked(codes) for codes in self.encoder.clips(clips)]

    def _checked(self, codes: np.ndarray) -> np.ndarray:
        kind, size = self.config.quantizer.kind, self.config.codebook_size
        if (outside := codes[(codes < 0) | (codes >= size)]).size:
            raise CodecError(f"The quantizer {kind} gave the code {outside[0]}, which is outside 0 to {size - 1}.")
        return codes


def _in_pieces(function: Callable[[np.ndarray], Any], frames: np.ndarray) -> np.ndarray:
    """Apply a function of single frames to pieces of one size, so that all lengths share one compilation."""
    pieces = (fit(frames[start:], _QUANTIZED_AT_ONCE) for start in range(0, len(frames) + 1, _QUANTIZED_AT_ONCE))
    return np.concatenate([function(piece) for piece in pieces])[: len(frames)]


@partial(jax.jit, static_argnums=(0, 1))
@jax.default_matmul_precision("highest")
def _quantize(config: ModelConfig, codebooks: int, variables: Variables, latents: Any) -> Any:
    return apply_quantizer(config, variables, "encode", latents[None], codebooks)[0]


@partial(jax.jit, static_argnums=0)
@jax.default_matmul_precision("highest")
def _dequantize(config: ModelConfig, variables: Variables, codes: Any) -> Any:
    return apply_quantizer(config, variables, "decode", codes[None])[0]
