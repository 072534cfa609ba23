"""Mimi: a causal SEANet with a transformer on each side of the quantizer, which run at twice the frame rate."""

import math
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from codec.config.architecture import ModelConfig
from codec.config.registry import FAMILIES
from codec.families import seanet
from codec.families.seanet import Kernel, SEANetConfig
from codec.nn.attention import TransformerLayer
from codec.nn.frames import WholeFrames
from codec.nn.interface import Layer
from codec.nn.rate_change import DepthwiseUpsample, Downsample

STEPS_PER_FRAME = 2
"""The transformers' steps in each frame of codes."""


@FAMILIES.register("mimi")
class MimiConfig(ModelConfig):
    """The defaults are Kyutai's released model."""

    family: str = "mimi"
    latent_dim: int = Field(default=512, ge=2, le=8192)
    codebook_size: int = Field(default=2048, ge=2, le=65536)
    bandwidths: tuple[Annotated[float, Field(gt=0, le=1e7)], ...] = (0.1375, 0.275, 0.55, 1.1, 2.2, 4.4)

    norm: Literal["weight", "none"] = "none"
    """The normalisation of the SEANet's convolutions, which is `weight` or `none`. The released model has its weight
    norm folded into the kernels."""
    shortcut: Literal["conv", "identity"] = "identity"
    """The path around each residual branch, which is a convolution (`conv`) or the unchanged input (`identity`)."""
    filters: int = Field(default=64, ge=1, le=1024)
    """The number of channels in the layers that run at the sample rate. It doubles with each downsampling."""
    strides: tuple[Annotated[int, Field(ge=1, le=64)], ...] = Field(default=(4, 5, 6, 8), min_length=1, max_length=8)
    """The SEANet's downsampling factors, in the encoder's order. The number of samples in a frame is twice their
    product."""
    residual_layers: int = Field(default=1, ge=0, le=8)
    """The number of residual units at each resolution of the encoder and the decoder."""
    dilation_base: int = Field(default=2, ge=1, le=8)
    """The factor by which the dilation grows from one residual unit to the next at the same resolution. The first has
    dilation 1."""
    compress: int = Field(default=2, ge=1)
    """The factor by which a residual branch has fewer channels than its input."""
    kernel_size: Kernel = 7
    """The kernel size of the first convolution in the SEANet encoder and in its decoder."""
    last_kernel_size: Kernel = 3
    """The kernel size of the last convolution in the SEANet encoder and in its decoder."""
    residual_kernel_size: Kernel = 3
    """The kernel size of the first convolution in each residual branch."""
    transformer_layers: int = Field(default=8, ge=0, le=64)
    """The number of layers in the encoder's transformer, and again in the decoder's. Both are `model.latent_dim`
    wide."""
    heads: int = Field(default=8, ge=1, le=256)
    """The number of attention heads in each transformer layer."""
    mlp_dim: int = Field(default=2048, ge=1, le=65536)
    """The hidden width of the MLP in each transformer layer."""
    attention_window: int = Field(default=250, ge=1, le=8192)
    """The number of time steps that each transformer step attends to, itself included. A frame has two steps."""
    rope_base: float = Field(default=10000.0, ge=1, le=1e12)
    """The base of the wavelengths of the transformers' rotary position embedding."""
    layer_scale: float = Field(default=0.01, gt=0, le=1)
    """The first value of the learned scales on each transformer layer's attention and MLP branches."""

    default_quantizer: ClassVar[str] = "split"
    size_keys: ClassVar[str] = "model.filters, model.latent_dim or model.transformer_layers"

    @model_validator(mode="after")
    def _check_network(self) -> Self:
        if self.compress > self.filters:
            raise ValueError(f"compress={self.compress} leaves no channel of filters={self.filters}")
        if self.latent_dim % (2 * self.heads):
            raise ValueError(
                f"latent_dim={self.latent_dim} does not give each of heads={self.heads} an even number of values, "
                f"which rotary positions need. Use a multiple of {2 * self.heads}"
            )
        return self

    @property
    def hop(self) -> int:
        return STEPS_PER_FRAME * math.prod(self.strides)

    @property
    def seanet(self) -> SEANetConfig:
        """The convolutional part of the encoder and of the decoder."""
        shared = {key: value for key, value in self if key in SEANetConfig.model_fields}
        return SEANetConfig(causal=True, padding="zero", lstm_layers=0, **shared)

    def encoder_layers(self) -> list[Layer]:
        return [
            WholeFrames(self.hop, name="whole_frames"),
            *seanet.encoder_layers(self.seanet, self.latent_dim),
            *self._transformer(),
            Downsample(STEPS_PER_FRAME, name="downsample"),
        ]

    def decoder_layers(self) -> list[Layer]:
        return [
            DepthwiseUpsample(STEPS_PER_FRAME, name="upsample"),
            *self._transformer(),
            *seanet.decoder_layers(self.seanet, self.channels),
        ]

    def _transformer(self) -> list[Layer]:
        settings = self.heads, self.mlp_dim, self.attention_window, self.rope_base, self.layer_scale
        return [TransformerLayer(*settings, name=f"transformer_{index}") for index in range(self.transformer_layers)]

    def layers_worth_keeping(self) -> int:
        """Half of the transformer. With more, no decoder streams twice as fast as the released one on a CPU."""
        return 1 + self.transformer_layers // 2

    def sample_width(self, encoding: bool) -> int:
        return self.filters

    @property
    def fine_tuning_recipe(self) -> str:
        return "finetune_mimi"

    def traits(self) -> list[str]:
        return [
            "family mimi",
            "causal",
            f"{self.filters} filters",
            f"strides {list(self.strides)}",
            f"2 transformers of {self.transformer_layers} layers and {self.heads} heads",
            f"attention over {self.attention_window / (STEPS_PER_FRAME * self.frame_rate):g} s",
            f"norm {self.norm}",
        ]
