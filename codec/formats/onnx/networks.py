"""A model's encoder and decoder, each with its side of the quantizer, as parts of a graph."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from codec.config import ModelConfig
from codec.errors import CodecError
from codec.formats.interface import declared
from codec.formats.onnx import convolutions, quantizers, recurrent
from codec.formats.onnx.forms import LayerForm, QuantizerForm
from codec.formats.onnx.graph import Value
from codec.formats.onnx.stream_state import Scope, State
from codec.module import quantizer_variables
from codec.nn.interface import Variables


class Networks:
    """Making one refuses a model that has a part with no ONNX form."""

    def __init__(self, config: ModelConfig, variables: Variables) -> None:
        self.config, self._variables = config, jax.device_get(variables)
        self.codebooks = config.codebooks_at(config.bandwidths[-1])
        """How many the encoder gives."""
        self._layers = {"encoder": config.encoder_layers(), "decoder": config.whole_decoder()}
        self._forms = {form.of: form for form in (*convolutions.FORMATS, *recurrent.FORMATS, *declared(LayerForm))}
        for network, layers in self._layers.items():
            for layer in layers:
                if type(layer) not in self._forms:
                    raise _no_form(f"the {network}'s layer {layer.name} ({type(layer).__name__})")
        self._quantizer = config.build_quantizer()
        coders = {form.of: form for form in (*quantizers.FORMATS, *declared(QuantizerForm))}
        if type(self._quantizer) not in coders:
            raise _no_form(f"the quantizer {config.quantizer.kind}")
        self._coder, self._ends_with_tanh = coders[type(self._quantizer)], _ends_with_tanh(config.decoder_config)

    def encode(self, audio: Value, state: State | None = None) -> Value:
        """From [batch, channels, samples] to [batch, codebooks, frames]."""
        latents = self._run("encoder", audio, self.config.hop, state).swapped().reshape(-1, self.config.latent_dim)
        codes = self._coder.encode(self._quantizer, quantizer_variables(self._variables), latents, self.codebooks)
        return codes.reshape(audio.size(0), -1, self.codebooks).swapped()

    def decode(self, codes: Value, state: State | None = None) -> Value:
        """From [batch, codebooks, frames] to [batch, channels, frames * output_hop]."""
        latents = self._coder.decode(self._quantizer, quantizer_variables(self._variables), codes.swapped())
        audio = self._run("decoder", latents.swapped(), 1, state)
        return audio.op("Tanh") if self._ends_with_tanh else audio

    def _run(self, network: str, x: Value, steps: int, state: State | None) -> Value:
        """`x` has `steps` steps in each frame."""
        params = self._variables["params"].get(network, {})
        for layer in self._layers[network]:
            scope = Scope(str(layer.name), params.get(layer.name, {}), state, self.config.channels, steps)
            x, steps = self._forms[type(layer)].apply(layer, scope, x), int(layer.output_length(steps))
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
