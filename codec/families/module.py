"""The whole codec as one module."""

from contextlib import AbstractContextManager
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from codec.config.architecture import ModelConfig
from codec.families.encodec import Decoder, Encoder
from codec.nn import loudness
from codec.nn.kernels import platforms
from codec.nn.layers import AnyArray
from codec.quantizers.residual import ResidualQuantizer, Variables

Audio = Float[Array, "batch samples channels"]
GivenAudio = Float[AnyArray, "batch samples channels"]
Codes = Int[AnyArray, "batch frames codebooks"]
Scale = Float[Array, "batch"] | None


def quantizer_of(config: ModelConfig, decay: float = 0.99) -> ResidualQuantizer:
    return ResidualQuantizer(config.codebooks, config.codebook_size, config.latent_dim, decay)


def normalise(config: ModelConfig, audio: Audio) -> tuple[Audio, Scale]:
    if not config.loudness_scale:
        return audio, None
    scale = loudness.scale_of(audio)
    return audio / scale[:, None, None], scale


def rescale(audio: Audio, scale: Scale) -> Audio:
    return audio if scale is None else audio * scale[:, None, None]


class EnCodec(nn.Module):
    """Codes its input in one piece; `codec.Model` adds segments and long recordings.

    It multiplies in true float32, so that an accelerator gives a CPU's codes, unless the caller has set
    `jax.default_matmul_precision`.
    """

    config: ModelConfig

    def setup(self) -> None:
        self.encoder = Encoder(self.config)
        self.quantizer = quantizer_of(self.config)
        self.decoder = Decoder(self.config)

    def __call__(self, audio: GivenAudio, bandwidth: float | None = None) -> Audio:
        """The round trip, with gradients that pass straight through the quantizer."""
        with _full_precision():
            x, scale = normalise(self.config, jnp.asarray(audio))
            quantized = self.quantizer(self.encoder(x), self.config.codebooks_at(bandwidth))
            return rescale(self.decoder(quantized.values)[:, : audio.shape[1]], scale)

    def encode(self, audio: GivenAudio, bandwidth: float | None = None) -> tuple[Codes, Scale]:
        with _full_precision():
            x, scale = normalise(self.config, jnp.asarray(audio))
            return self.quantizer.encode(self.encoder(x), self.config.codebooks_at(bandwidth)), scale

    def decode(self, codes: Codes, scale: Float[AnyArray, "batch"] | None = None) -> Audio:
        """Gives whole frames: cut the result to the length that was encoded."""
        with _full_precision():
            return rescale(self.decoder(self.quantizer.decode(codes)), None if scale is None else jnp.asarray(scale))


def _full_precision() -> AbstractContextManager[Any]:
    return jax.default_matmul_precision(platforms.current_precision() or "highest")


def initial_variables(config: ModelConfig, key: Array) -> Variables:
    return dict(EnCodec(config).init(key, jnp.zeros((1, config.hop, config.channels), jnp.float32)))


def variable_shapes(config: ModelConfig) -> Variables:
    return jax.eval_shape(lambda: initial_variables(config, jax.random.key(0)))
