"""A model's weights made ready for inference on one device."""

from functools import cached_property, partial
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from codec.config import ModelConfig
from codec.data.audio import fit
from codec.families.module import quantizer_of
from codec.inference import streams
from codec.inference.passes import ROWS, Inner, Outer, Pass, SplitPass
from codec.inference.whole_pass import WholePass, rows_for
from codec.nn.kernels import platforms
from codec.quantizers.residual import Variables

_QUANTIZED_AT_ONCE = 512


class Engine:
    """Weight norm is folded into the kernels once. A stream would otherwise redo it for every frame."""

    def __init__(self, config: ModelConfig, variables: Variables) -> None:
        self.config = _without_weight_norm(config)
        params = flatten_dict(jax.device_get(variables["params"]))
        for path in [path for path in params if path[-1] == "gain"]:
            kernel = params[place := (*path[:-1], "kernel")]
            axes = (1, 2) if path[-2].startswith("up_") else (0, 1)
            size = np.sqrt(np.square(kernel).sum(axes))
            params[place] = kernel * np.expand_dims(params.pop(path) / size, axes)
        self._variables = jax.device_put(
            {"params": unflatten_dict(params), "codebook": jax.device_get(variables["codebook"])}
        )
        device = platforms.current_device()
        self.accelerated = (platforms.forced() or device.platform) != "cpu"
        self.rows = rows_for(config, device) if self.accelerated else ROWS
        """How many clips it codes at a time."""
        self._outer_encoder = Outer(self.config, True, self._variables)

    def encoder(self, codebooks: int | None) -> Pass:
        """From audio to codes, or to latents if `codebooks` is None."""
        if self.accelerated:
            return WholePass(self.config, True, self._variables, self.rows, codebooks)
        return SplitPass(self._outer_encoder, Inner(self.config, True, self._variables, codebooks))

    @cached_property
    def decoder(self) -> Pass:
        if self.accelerated:
            return WholePass(self.config, False, self._variables, self.rows)
        return SplitPass(Inner(self.config, False, self._variables), Outer(self.config, False, self._variables))

    def encoder_stream(self, codebooks: int) -> streams.Stream:
        return streams.encoder_stream(self.config, self._variables, codebooks, self.encoder(codebooks))

    def decoder_stream(self) -> streams.Stream:
        return streams.decoder_stream(self.config, self._variables, self.decoder)

    def quantize(self, frames: np.ndarray, codebooks: int) -> np.ndarray:
        """[frames, codebooks] from [frames, dim], with one compilation for all lengths."""
        pieces = (fit(frames[start:], _QUANTIZED_AT_ONCE) for start in range(0, len(frames) + 1, _QUANTIZED_AT_ONCE))
        book = self._variables["codebook"]["quantizer"]
        return np.concatenate([_quantize(self.config, codebooks, book, piece) for piece in pieces])[: len(frames)]


@partial(jax.jit, static_argnums=(0, 1))
def _quantize(config: ModelConfig, codebooks: int, codebook: Variables, frames: Any) -> Any:
    return quantizer_of(config).apply({"codebook": codebook}, frames, codebooks, method="encode")


def _without_weight_norm(config: ModelConfig) -> ModelConfig:
    def plain(network: Any) -> Any:
        return network.model_copy(update={"norm": "none"}) if network and network.norm == "weight" else network

    return plain(config).model_copy(update={"decoder": plain(config.decoder)})
