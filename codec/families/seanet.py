"""SEANet: an encoder and a decoder of strided convolutions and residual units, which several families share."""

import math
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from codec.config.section import Section
from codec.nn.interface import Layer
from codec.nn.layers import Conv, Norm, Residual, Upsample
from codec.nn.lstm import LSTM

Kernel = Annotated[int, Field(ge=1, le=255)]


class SEANetConfig(Section):
    """The keys of one SEANet. An EnCodec's decoder may set them differently from its encoder."""

    causal: bool = True
    """If true, no output depends on later input. A model must be causal to stream."""
    norm: Norm = "weight"
    """The normalisation of the convolutions, which is `weight`, `group` or `none`. Group norm spans the whole input, so
    it needs `model.causal=false`."""
    padding: Literal["reflect", "zero"] = "reflect"
    """The padding that convolutions see beyond the ends of the signal, which is its mirror image (`reflect`) or zeros
    (`zero`). With zeros, a stream gives its first output sooner."""
    shortcut: Literal["conv", "identity"] = "conv"
    """The path around each residual branch, which is a convolution (`conv`) or the unchanged input (`identity`)."""
    filters: int = Field(default=32, ge=1, le=1024)
    """The number of channels in the layers that run at the sample rate. It doubles with each downsampling."""
    strides: tuple[Annotated[int, Field(ge=1, le=64)], ...] = Field(default=(2, 4, 5, 8), min_length=1, max_length=8)
    """The encoder's downsampling factors, whose product is the number of samples in a frame. They are in the encoder's
    order, which is the reverse of the PyTorch tools' `ratios`."""
    residual_layers: int = Field(default=1, ge=0, le=8)
    """The number of residual units at each resolution of the encoder and the decoder."""
    dilation_base: int = Field(default=2, ge=1, le=8)
    """The factor by which the dilation grows from one residual unit to the next at the same resolution. The first has
    dilation 1."""
    compress: int = Field(default=2, ge=1)
    """The factor by which a residual branch has fewer channels than its input."""
    kernel_size: Kernel = 7
    """The kernel size of the first convolution in the encoder and in the decoder."""
    last_kernel_size: Kernel = 7
    """The kernel size of the last convolution in the encoder and in the decoder."""
    residual_kernel_size: Kernel = 3
    """The kernel size of the first convolution in each residual branch."""
    lstm_layers: int = Field(default=2, ge=0, le=8)
    """The number of LSTM layers in the encoder, and again in the decoder. They run at the frame rate, and 0 leaves them
    out."""
    plain_outer_blocks: int = Field(default=0, ge=0)
    """The number of blocks that have no normalisation, counted inwards from the audio. AudioCraft calls this
    `disable_norm_outer_blocks`."""

    @property
    def hop(self) -> int:
        """Samples a frame."""
        return math.prod(self.strides)

    @model_validator(mode="after")
    def _check_network(self) -> Self:
        if self.causal and self.norm == "group":
            raise ValueError("norm=group looks at the whole input, so it needs causal=false")
        if self.compress > self.filters:
            raise ValueError(f"compress={self.compress} leaves no channel of filters={self.filters}")
        if self.plain_outer_blocks > len(self.strides) + 2:
            raise ValueError(f"plain_outer_blocks={self.plain_outer_blocks} exceeds the {len(self.strides) + 2} blocks")
        return self


def encoder_layers(network: SEANetConfig, latent_dim: int) -> list[Layer]:
    """From the audio to `latent_dim` values for each `network.hop` samples."""
    levels = len(network.strides)
    layers: list[Layer] = [_conv(network, 0, network.filters, network.kernel_size, activate=False, name="input")]
    for level, stride in enumerate(network.strides):
        layers += _residuals(network, level)
        width = network.filters << (level + 1)
        layers.append(_conv(network, level + 1, width, 2 * stride, stride=stride, name=f"down_{level}"))
    if network.lstm_layers:
        layers.append(LSTM(network.lstm_layers, name="lstm"))
    return [*layers, _conv(network, levels + 1, latent_dim, network.last_kernel_size, name="output")]


def decoder_layers(network: SEANetConfig, channels: int, trim_right: float = 1.0) -> list[Layer]:
    """From latents to audio of `channels` channels."""
    levels = len(network.strides)
    width = network.filters << levels
    layers: list[Layer] = [_conv(network, levels + 1, width, network.kernel_size, activate=False, name="input")]
    if network.lstm_layers:
        layers.append(LSTM(network.lstm_layers, name="lstm"))
    for level, stride in reversed(list(enumerate(network.strides))):
        width, norm = network.filters << level, _norm(network, level + 1)
        layers.append(Upsample(width, stride, norm, network.causal, trim_right, name=f"up_{level}"))
        layers += _residuals(network, level)
    return [*layers, _conv(network, 0, channels, network.last_kernel_size, name="output")]


def _norm(network: SEANetConfig, depth: int) -> Norm:
    """`depth` counts blocks from the audio: the outermost convolution, each stride, the innermost convolution."""
    return "none" if depth < network.plain_outer_blocks else network.norm


def _style(network: SEANetConfig, depth: int) -> dict[str, Any]:
    return {"norm": _norm(network, depth), "causal": network.causal, "reflect": network.padding == "reflect"}


def _conv(network: SEANetConfig, depth: int, features: int, taps: int, **options: Any) -> Conv:
    return Conv(features, taps, **_style(network, depth), **options)


def _residuals(network: SEANetConfig, level: int) -> Iterator[Layer]:
    for index in range(network.residual_layers):
        yield Residual(
            narrow_features=(network.filters << level) // network.compress,
            taps=network.residual_kernel_size,
            dilation=network.dilation_base**index,
            convolve_shortcut=network.shortcut == "conv",
            name=f"residual_{level}_{index}",
            **_style(network, level + 1),
        )
