"""A model's encoder and decoder, each with its side of the quantizer, as parts of a graph."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from codec.config import ModelConfig
from codec.errors import CodecError
from codec.families.spectral import frames, gated, onnx_frames, source_filter
from codec.families.spectral import onnx_source_filter as source_filter_forms
from codec.formats.onnx import convolutions, recurrent
from codec.formats.onnx.graph import Value
from codec.formats.onnx.quantizers import CODERS
from codec.formats.onnx.stream_state import Scope, State
from codec.inference.model import Model
from codec.inference.network import Network
from codec.module import quantizer_variables
from codec.nn import attention, layers, lstm, rate_change, snake
from codec.nn.frames import WholeFrames

_LAYERS: dict[type, Callable[[Any, Scope, Value], Value]] = {
    WholeFrames: convolutions.whole_frames,
    layers.Conv: convolutions.conv,
    layers.Upsample: convolutions.upsample,
    layers.Residual: convolutions.residual,
    snake.SnakeConv: convolutions.snake_conv,
    snake.SnakeUpsample: convolutions.snake_upsample,
    snake.SnakeResidual: convolutions.snake_residual,
    rate_change.Downsample: convolutions.downsample,
    rate_change.DepthwiseUpsample: convolutions.depthwise_upsample,
    lstm.LSTM: recurrent.lstm,
    attention.TransformerLayer: recurrent.transformer,
    gated.Linear: onnx_frames.linear,
    gated.GatedBlock: onnx_frames.gated_block,
    frames.Analysis: onnx_frames.analysis,
    frames.Synthesis: onnx_frames.synthesis,
    source_filter.SourceFilterAnalysis: source_filter_forms.analysis,
    source_filter.SourceFilterSynthesis: source_filter_forms.synthesis,
}
"""By exact class, since a subclass may compute anything."""


class Networks:
    """Making one refuses a model that has a part with no ONNX form."""

    def __init__(self, model: Model) -> None:
        self.config = config = model.config
        self.codebooks = config.codebooks_at(config.bandwidths[-1])
        """How many the encoder gives."""
        self._encoder, self._decoder = Network(config, True), Network(config, False)
        self._quantizer = config.build_quantizer()
        for network in (self._encoder, self._decoder):
            network.check()
            for layer in network.layers:
                if type(layer) not in _LAYERS:
                    raise _no_form(f"the {network.name}'s layer {layer.name} ({type(layer).__name__})")
        if type(self._quantizer) not in CODERS:
            raise _no_form(f"the quantizer {config.quantizer.kind}")
        self._coder, self._ends_with_tanh = CODERS[type(self._quantizer)], _ends_with_tanh(config)
        self._variables = jax.device_get(model.variables)

    def encode(self, audio: Value, state: State | None = None) -> Value:
        """From [batch, channels, samples] to [batch, codebooks, frames]."""
        latents = self._run(self._encoder, audio, state).swapped().reshape(-1, self.config.latent_dim)
        codes = self._coder.encode(self._quantizer, quantizer_variables(self._variables), latents, self.codebooks)
        return codes.reshape(audio.size(0), -1, self.codebooks).swapped()

    def decode(self, codes: Value, state: State | None = None) -> Value:
        """From [batch, codebooks, frames] to [batch, channels, frames * hop]."""
        latents = self._coder.decode(self._quantizer, quantizer_variables(self._variables), codes.swapped())
        audio = self._run(self._decoder, latents.swapped(), state)
        return audio.op("Tanh") if self._ends_with_tanh else audio

    def _run(self, network: Network, x: Value, state: State | None) -> Value:
        params = self._variables["params"].get(network.name, {})
        for layer, steps in zip(network.layers, network.steps, strict=False):
            scope = Scope(str(layer.name), params.get(layer.name, {}), state, self.config.channels, steps)
            x = _LAYERS[type(layer)](layer, scope, x)
        return x


def _ends_with_tanh(config: ModelConfig) -> bool:
    """Whether `finish` is tanh, and not nothing. Anything else is refused."""

    def program(function: Callable) -> str:
        return str(jax.make_jaxpr(lambda audio: function(audio))(np.zeros((1, 2, config.channels), np.float32)))

    finish = program(config.finish)
    if finish not in (program(jnp.tanh), program(lambda audio: audio)):
        raise _no_form(f"the `finish` of the family {config.family}")
    return finish == program(jnp.tanh)


def _no_form(part: str) -> CodecError:
    return CodecError(
        f"This model cannot be written as ONNX: {part} is not built in, and only the built-in parts have an ONNX form. "
        "Use --to native."
    )
