"""A codec of short-time spectra. All its layers run at the frame rate, so it learns in minutes on a CPU."""

from collections.abc import Iterator
from functools import partial
from typing import Annotated, Self

from pydantic import Field, model_validator

from codec.config.architecture import ModelConfig
from codec.config.registry import FAMILIES
from codec.families.spectral.frames import Analysis, Synthesis, spectrum_width
from codec.families.spectral.gated import GatedBlock
from codec.families.spectral.source_filter import Bands, SourceFilterAnalysis, SourceFilterSynthesis
from codec.nn.interface import Layer
from codec.nn.layers import Linear


@FAMILIES.register("spectral")
class SpectralConfig(ModelConfig):
    family: str = "spectral"
    sample_rate: int = Field(default=16000, ge=1000, le=384000)
    """The sample rate in Hz at which the model works. Audio files are resampled to it."""
    latent_dim: int = Field(default=64, ge=1, le=8192)
    """The size of the vector that the encoder gives the quantizer for each frame."""
    codebooks: int = Field(default=12, ge=1, le=256)
    """The number of codebooks in the quantizer. Each one that is in use adds one code to every frame."""
    bandwidths: tuple[Annotated[float, Field(gt=0, le=1e7)], ...] = ()
    """The bitrates that the model offers, in kbps and in rising order. Each uses as many codebooks as fit in it. An
    empty list offers only the bitrate of all the codebooks."""
    stride: int = Field(default=320, ge=4, le=8192)
    """The number of samples from the start of one frame to the start of the next. A frame covers two strides, which is
    also the delay of a stream."""
    width: int = Field(default=256, ge=1, le=8192)
    """The size of a frame's vector inside the encoder and the decoder."""
    encoder_blocks: int = Field(default=1, ge=0, le=64)
    """The number of gated blocks in the encoder. Each lets it see one frame further back."""
    decoder_blocks: int = Field(default=1, ge=0, le=64)
    """The number of gated blocks in the decoder. Each lets it see one frame further back."""
    waveform_hz: float | None = Field(default=None, gt=0, le=192000)
    """The frequency up to which the codes carry the waveform. Above it they carry only each band's level, and the
    decoder fills the bands with harmonics and noise, which suits speech. With null, every bin is coded."""

    size_keys = "model.width or model.stride"

    @property
    def hop(self) -> int:
        return self.stride

    @model_validator(mode="after")
    def _check_waveform_hz(self) -> Self:
        lowest, highest = 2 * self.frame_rate, self.sample_rate / 2
        if self.waveform_hz is not None and not lowest <= self.waveform_hz <= highest:
            raise ValueError(
                f"waveform_hz={self.waveform_hz:g} must be from {lowest:g}, which is four bins, to {highest:g}, which "
                "is half the sample rate. Change it, or set it to null"
            )
        return self

    @property
    def bands(self) -> Bands | None:
        return None if self.waveform_hz is None else Bands(self.sample_rate, self.hop, self.waveform_hz)

    def encoder_layers(self) -> list[Layer]:
        analysis = partial(SourceFilterAnalysis, bands=self.bands) if self.bands else Analysis
        return [
            analysis(self.hop, name="analysis"),
            Linear(self.width, name="input"),
            *_blocks(self.encoder_blocks),
            Linear(self.latent_dim, name="output"),
        ]

    def decoder_layers(self) -> list[Layer]:
        synthesis = partial(SourceFilterSynthesis, bands=self.bands) if self.bands else Synthesis
        values = sum(self.bands.decoder_sizes) if self.bands else spectrum_width(self.hop)
        return [
            Linear(self.width, name="input"),
            *_blocks(self.decoder_blocks),
            Linear(self.channels * values, scale=0.1, name="output"),
            synthesis(self.hop, name="synthesis"),
        ]

    def sample_width(self, encoding: bool) -> int:
        return max(3 * self.channels, 2 * self.width // self.hop)

    @property
    def fine_tuning_recipe(self) -> str:
        return "finetune_speech" if self.waveform_hz else "finetune_spectral"

    def traits(self) -> list[str]:
        return [
            "spectral",
            "causal",
            f"frames of {2 * self.hop} samples",
            f"width {self.width}",
            f"{self.encoder_blocks} + {self.decoder_blocks} blocks",
            *([f"waveform up to {self.waveform_hz:g} Hz"] if self.waveform_hz else []),
        ]


def _blocks(count: int) -> Iterator[Layer]:
    return (GatedBlock(name=f"block_{index}") for index in range(count))
