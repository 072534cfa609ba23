"""A model's weights made ready for inference on one device."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from codec.audio.reading import fit
from codec.config import ModelConfig
from codec.config.registry import is_built_in
from codec.errors import CodecError
from codec.inference import split_pass, whole_pass
from codec.inference.network import Network
from codec.inference.passes import Pass
from codec.inference.streaming.streams import DecoderStream, EncoderStream
from codec.inference.whole_pass import rows_for
from codec.module import apply_quantizer, for_coding
from codec.nn.interface import Variables
from codec.nn.kernels import platforms

_QUANTIZED_AT_ONCE = 512


def is_accelerated() -> bool:
    """Whether an engine that this thread makes takes an accelerator's path."""
    return (platforms.forced() or platforms.current_device().platform) != "cpu"


class Engine:
    """Holds the weights on the device that is the default when it is made, and gives passes and streams over them."""

    def __init__(self, config: ModelConfig, variables: Variables) -> None:
        self.config, self._encoder, self._decoder = config, Network(config, True), Network(config, False)
        self._encoder.check()
        self._decoder.check()
        self._on_host = jax.device_get(for_coding(config, variables))
        networks = self._encoder.name, self._decoder.name
        others = {name: own for name, own in self._on_host["params"].items() if name not in networks}
        self._quantizer = jax.device_put(self._on_host | {"params": others})
        self._device, self._forced = platforms.current_device(), platforms.forced()
        self.accelerated = is_accelerated()
        self.rows = rows_for(config, self._device) if self.accelerated else split_pass.ROWS
        """How many clips it codes at a time."""
        self._fills_rows = False
        self._folded: dict[str, Variables] = {}
        self._passes: dict[tuple[str, int | None], Pass] = {}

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

    def encoder(self, codebooks: int | None) -> Pass:
        """From audio to codes, or to latents if `codebooks` is None."""
        encoder = self._pass(self._encoder, codebooks)
        if codebooks is None or is_built_in(type(self.config.build_quantizer())):
            return encoder
        return replace(encoder, check=partial(_checked_codes, self.config))

    @property
    def decoder(self) -> Pass:
        """From codes or latents to audio."""
        return self._pass(self._decoder, None)

    def encoder_stream(self, codebooks: int) -> EncoderStream:
        return EncoderStream(self._encoder, self._variables(self._encoder), self.encoder(codebooks), codebooks)

    def decoder_stream(self) -> DecoderStream:
        return DecoderStream(self._decoder, self._variables(self._decoder), self.decoder)

    def quantize(self, latents: np.ndarray, codebooks: int) -> np.ndarray:
        """[frames, codebooks] codes from [frames, dim] latents."""
        return _in_pieces(partial(_quantize, self.config, codebooks, self._quantizer), latents)

    def dequantize(self, codes: np.ndarray) -> np.ndarray:
        """[frames, dim] latents from [frames, codebooks] codes."""
        return _in_pieces(partial(_dequantize, self.config, self._quantizer), codes)

    def unrounded(self, latents: np.ndarray) -> np.ndarray:
        """The decoder's input for the encoder's [frames, dim] output, without the codes in between."""
        return _in_pieces(partial(_unrounded, self.config, self._quantizer), latents)

    def _variables(self, network: Network) -> Variables:
        """The quantizer's variables and the network's. These are folded on first use: a command needs one network."""
        if network.name not in self._folded:
            with jax.default_device(self._device), platforms.forcing(self._forced):
                params = network.folded(self._on_host["params"].get(network.name, {}))
                self._folded[network.name] = jax.device_put(params)
        return self._quantizer | {"params": self._quantizer["params"] | {network.name: self._folded[network.name]}}

    def _pass(self, network: Network, codebooks: int | None) -> Pass:
        if (key := (network.name, codebooks)) not in self._passes:
            variables = self._variables(network)
            if self.accelerated:
                self._passes[key] = whole_pass.build(network, variables, codebooks, self.rows, self._fills_rows)
            else:
                self._passes[key] = split_pass.build(network, variables, codebooks)
        return self._passes[key]


def _checked_codes(config: ModelConfig, codes: np.ndarray) -> np.ndarray:
    """For a user's quantizer. A file would keep only the low bits of a code that is too large."""
    kind, size = config.quantizer.kind, config.codebook_size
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


@partial(jax.jit, static_argnums=0)
@jax.default_matmul_precision("highest")
def _unrounded(config: ModelConfig, variables: Variables, latents: Any) -> Any:
    return apply_quantizer(config, variables, "unrounded", latents[None])[0]
