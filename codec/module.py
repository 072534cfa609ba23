"""A codec of any family as one Flax module."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from codec import traces
from codec.config.architecture import ModelConfig
from codec.nn import loudness
from codec.nn.interface import Layer, Variables
from codec.nn.kernels import platforms
from codec.nn.layers import AnyArray, upcast
from codec.nn.padding import Lengths, Signal
from codec.nn.sharding import with_automatic_axes

Audio = Float[Array, "batch samples channels"]
GivenAudio = Float[AnyArray, "batch samples channels"]
DecodedAudio = Float[Array, "batch output_samples channels"]
Codes = Int[AnyArray, "batch frames codebooks"]
Scale = Float[Array, "batch"] | None


class Encoder(nn.Module):
    config: ModelConfig

    @nn.compact
    def __call__(self, audio: Signal, lengths: Lengths = None) -> Signal:
        return _in_turn(self.config.encoder_layers(), audio, lengths)


class Decoder(nn.Module):
    config: ModelConfig

    @nn.compact
    def __call__(self, latents: Signal, lengths: Lengths = None) -> Signal:
        return self.config.decoder_config.finish(_in_turn(self.config.whole_decoder(), latents, lengths))


def _in_turn(layers: list[Layer], x: Signal, lengths: Lengths) -> Signal:
    for layer in layers:
        x = layer(x, lengths)
        lengths = None if lengths is None else jnp.asarray(layer.output_length(lengths))
    return x


class CodecModule(nn.Module):
    """Codes its input in one piece; `codec.Model` adds segments and long recordings.

    It multiplies in true float32, so that an accelerator gives a CPU's codes, unless the caller has set
    `jax.default_matmul_precision`.
    """

    config: ModelConfig

    def setup(self) -> None:
        self.encoder = Encoder(self.config)
        self.quantizer = self.config.build_quantizer()
        self.decoder = Decoder(self.config)

    def __call__(self, audio: GivenAudio, bandwidth: float | None = None) -> DecodedAudio:
        """The round trip, with gradients that pass straight through the quantizer."""
        with _as_a_library():
            x, scale = normalise(self.config, jnp.asarray(audio))
            active = jnp.full(len(x), self.config.codebooks_at(bandwidth), jnp.int32)
            quantized = self.quantizer.quantize(self.encoder(x), active)
            return rescale(self.decoder(quantized.values)[:, : self.config.output_samples(audio.shape[1])], scale)

    def latents(self, audio: GivenAudio) -> Float[Array, "batch frames latent_dim"]:
        """The encoder's output for the audio at its loudness scale, before quantization. It is differentiable."""
        with _as_a_library():
            return self.encoder(normalise(self.config, jnp.asarray(audio))[0])

    def encode(self, audio: GivenAudio, bandwidth: float | None = None) -> tuple[Codes, Scale]:
        """The codes, and each example's loudness scale if the model has one."""
        with _as_a_library():
            x, scale = normalise(self.config, jnp.asarray(audio))
            return self.quantizer.encode(upcast(self.encoder(x)), self.config.codebooks_at(bandwidth)), scale

    def decode(self, codes: Codes, scale: Float[AnyArray, "batch"] | None = None) -> DecodedAudio:
        """Gives whole frames: cut the result to the length that was encoded."""
        with _as_a_library():
            audio = self.decoder(self.quantizer.decode(jnp.asarray(codes)))
            return rescale(audio, None if scale is None else jnp.asarray(scale))

    @nn.nowrap
    def apply(self, variables: Any, *arguments: Any, **options: Any) -> Any:
        """Flax's `apply`, which here also takes a batch that is sharded over a mesh with explicit axes."""
        return with_automatic_axes(partial(nn.Module.apply, self), variables, *arguments, **options)


@contextmanager
def _as_a_library() -> Iterator[None]:
    """Training's hand-written gradients would rule out `jax.jvp`."""
    with jax.default_matmul_precision(platforms.current_precision() or "highest"), platforms.plain_gradients():
        yield


def normalise(config: ModelConfig, audio: Audio) -> tuple[Audio, Scale]:
    """The audio divided by its loudness scale, and that scale, if the model has one."""
    if not config.loudness_scale:
        return audio, None
    scale = loudness.scale_of(audio)
    return audio / scale[:, None, None], scale


def rescale(audio: Audio, scale: Scale) -> Audio:
    return audio if scale is None else audio * scale[:, None, None]


def initial_variables(config: ModelConfig, key: Array) -> Variables:
    return dict(CodecModule(config).init(key, jnp.zeros((1, config.hop, config.channels), jnp.float32)))


def variable_shapes(config: ModelConfig) -> Variables:
    def describe() -> bytes:
        shapes = jax.eval_shape(lambda: initial_variables(config, jax.random.key(0)))
        return json.dumps(jax.tree.map(lambda leaf: [leaf.shape, leaf.dtype.name], shapes)).encode()

    described = json.loads(traces.kept(config, "variable shapes", describe))
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(*leaf), described, is_leaf=lambda node: type(node) is list)


def quantizer_variables(variables: Variables) -> Variables:
    """The quantizer's part of each collection, as its own `apply` takes them."""
    return {name: parts["quantizer"] for name, parts in variables.items() if "quantizer" in parts}


def with_quantizer_variables(variables: Variables, own: Variables) -> Variables:
    """The codec's variables with these collections of the quantizer put in."""
    return variables | {name: variables.get(name, {}) | {"quantizer": part} for name, part in own.items()}


def for_coding(config: ModelConfig, variables: Variables) -> Variables:
    """The collections that encoding and decoding need."""
    unread = config.build_quantizer().unread_collections
    return {name: part for name, part in variables.items() if name not in unread}


def apply_quantizer(config: ModelConfig, variables: Variables, method: str, *arguments: Any) -> Any:
    """Call one of the quantizer's methods, given the whole codec's variables."""
    return config.build_quantizer().apply(quantizer_variables(variables), *arguments, method=method)
