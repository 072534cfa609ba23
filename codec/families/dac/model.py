"""The Descript Audio Codec (Kumar et al., arXiv 2306.06546): centred convolutions with Snake, and no recurrence."""

import math
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Self

import jax.numpy as jnp
from pydantic import Field, model_validator

from codec.config.architecture import ModelConfig
from codec.config.registry import FAMILIES
from codec.nn.frames import WholeFrames
from codec.nn.interface import Layer
from codec.nn.snake import SnakeConv, SnakeResidual, SnakeUpsample

Strides = Annotated[tuple[Annotated[int, Field(ge=2, le=64)], ...], Field(min_length=1, max_length=8)]
DILATIONS = (1, 3, 9)
"""The dilations of the residual units at each resolution."""
_TAPS = 7


@FAMILIES.register("dac")
class DacConfig(ModelConfig):
    """The defaults are Descript's 44.1 kHz model."""

    family: str = "dac"
    sample_rate: int = Field(default=44100, ge=1000, le=384000)
    """The sample rate in Hz at which the model works. Audio files are resampled to it."""
    latent_dim: int = Field(default=1024, ge=1, le=8192)
    """The size of the vector that the encoder gives the quantizer for each frame."""
    codebooks: int = Field(default=9, ge=1, le=256)
    """The number of codebooks in the quantizer. Each one that is in use adds one code to every frame."""
    bandwidths: tuple[Annotated[float, Field(gt=0, le=1e7)], ...] = ()
    """The bitrates that the model offers, in kbps and in rising order. An empty list offers one for each number of
    codebooks."""
    filters: int = Field(default=64, ge=1, le=1024)
    """The number of channels in the encoder's layers that run at the sample rate. It doubles with each downsampling."""
    strides: Strides = (2, 4, 8, 8)
    """The encoder's downsampling factors, in its order. Their product is the number of samples in a frame."""
    decoder_width: int = Field(default=1536, ge=2, le=16384)
    """The number of channels in the decoder's layers that run at the frame rate. It halves with each upsampling."""
    decoder_strides: Strides | None = None
    """The decoder's upsampling factors, in its order. With null they are `model.strides` in reverse."""

    default_quantizer = "factorized"
    size_keys = "model.filters or model.decoder_width"

    @model_validator(mode="after")
    def _check_decoder(self) -> Self:
        if (hop := math.prod(self.upsampling)) != self.hop:
            raise ValueError(f"the decoder's strides multiply to {hop}, the encoder's to {self.hop}")
        if self.decoder_width < (least := 1 << len(self.upsampling)):
            raise ValueError(f"decoder_width={self.decoder_width} halves at each stride. Use at least {least}")
        return self

    @property
    def hop(self) -> int:
        return math.prod(self.strides)

    @property
    def upsampling(self) -> tuple[int, ...]:
        """The decoder's strides, in its order."""
        return self.decoder_strides or self.strides[::-1]

    def encoder_layers(self) -> list[Layer]:
        layers: list[Layer] = [
            WholeFrames(self.hop, name="whole_frames"),
            SnakeConv(self.filters, _TAPS, activate=False, name="input"),
        ]
        for level, stride in enumerate(self.strides):
            layers += _residuals(level, ignored=0)
            layers.append(SnakeConv(self.filters << (level + 1), 2 * stride, stride, name=f"down_{level}"))
        return [*layers, SnakeConv(self.latent_dim, 3, name="output")]

    def decoder_layers(self) -> list[Layer]:
        """Descript's decoder loses its last step at each odd stride, and its later layers pad with zeros from there.

        Ours keeps those steps, so that the audio has its whole length, but its convolutions ignore them. All the
        samples that Descript's decoder gives are therefore the same here.
        """
        width, lost = self.decoder_width, 0
        layers: list[Layer] = [SnakeConv(width, _TAPS, activate=False, name="input")]
        for index, stride in enumerate(self.upsampling):
            level, width = len(self.upsampling) - 1 - index, width // 2
            layers.append(SnakeUpsample(width, stride, ignored=lost, name=f"up_{level}"))
            lost = lost * stride + stride % 2
            layers += _residuals(level, ignored=lost)
        return [*layers, SnakeConv(self.channels, _TAPS, ignored=lost, name="output")]

    def finish(self, audio: Any) -> Any:
        return jnp.tanh(audio)

    def sample_width(self, encoding: bool) -> int:
        return self.filters if encoding else self.decoder_width >> len(self.upsampling)

    def usual_codebook_counts(self) -> Iterable[int]:
        return range(1, self.codebooks + 1)

    @property
    def default_bandwidth(self) -> float:
        """All codebooks, which is what the models that use DAC's tokens expect."""
        return self.bandwidths[-1]

    @property
    def fine_tuning_recipe(self) -> str:
        return "finetune_dac"

    def traits(self) -> list[str]:
        return [
            "DAC",
            "non-causal",
            f"{self.filters} filters",
            f"strides {list(self.strides)}",
            f"decoder width {self.decoder_width}",
            *([f"decoder strides {list(self.decoder_strides)}"] if self.decoder_strides else []),
        ]


def _residuals(level: int, ignored: int) -> Iterator[Layer]:
    for index, dilation in enumerate(DILATIONS):
        yield SnakeResidual(_TAPS, dilation, ignored, name=f"residual_{level}_{index}")
