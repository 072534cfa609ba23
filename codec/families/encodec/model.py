"""EnCodec: a SEANet encoder and decoder, each of strided convolutions, residual units and an LSTM."""

import math
from typing import Any

import jax.numpy as jnp
from pydantic import Field

from codec.config.architecture import ModelConfig
from codec.config.registry import FAMILIES
from codec.families import seanet
from codec.families.seanet import SEANetConfig
from codec.nn.interface import Layer


@FAMILIES.register("encodec")
class EncodecConfig(ModelConfig, SEANetConfig):
    """The defaults are Meta's 24 kHz model."""

    trim_right: float = Field(default=1.0, ge=0, le=1)
    """Each upsampling in a causal decoder makes surplus samples, and this share of them is cut from the end. Below 1
    the rest is cut from the start, so the decoder looks ahead."""
    output_tanh: bool = False
    """If true, the decoder ends with tanh, which keeps its samples between -1 and 1."""

    size_keys = "model.filters or model.lstm_layers"

    @property
    def hop(self) -> int:
        return math.prod(self.strides)

    def encoder_layers(self) -> list[Layer]:
        return seanet.encoder_layers(self, self.latent_dim)

    def decoder_layers(self) -> list[Layer]:
        return seanet.decoder_layers(self, self.channels, self.trim_right)

    def finish(self, audio: Any) -> Any:
        return jnp.tanh(audio) if self.output_tanh else audio

    def sample_width(self, encoding: bool) -> int:
        return self.filters

    def traits(self) -> list[str]:
        return [
            "causal" if self.causal else "non-causal",
            f"{self.filters} filters",
            f"strides {list(self.strides)}",
            f"{self.lstm_layers} LSTM layers",
            f"norm {self.norm}",
            f"{self.padding} padding",
            f"{self.shortcut} shortcuts",
        ]

    def framing(self) -> tuple[Any, ...]:
        return self.causal, self.padding
