"""A codec of short-time spectra. All its layers run at the frame rate, so it learns in minutes on a CPU."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from codec.config.architecture import ModelConfig
from codec.config.registry import FAMILIES
from codec.families.spectral.frames import Analysis, Synthesis, spectrum_width
from codec.families.spectral.gated import GatedBlock
from codec.families.spectral.source_filter import Bands, SourceFilterAnalysis, SourceFilterSynthesis
from codec.nn.interface import Layer
from codec.nn.layers import Linear
from codec.nn.rate_change import Unfold

_SUBFRAME_SECONDS = 0.01
"""A new decoder for another model's tokens learnt best with frames this far apart."""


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
    subframes: int = Field(default=1, ge=1, le=256)
    """The number of short frames into which the decoder divides each frame, and at whose rate its layers run. It must
    divide `model.stride`."""
    waveform_hz: float | None = Field(default=None, gt=0, le=192000)
    """The frequency up to which the codes carry the waveform. Above it they carry only each band's level, and the
    decoder fills the bands with harmonics and noise, which suits speech. With null, every bin is coded."""

    size_keys = "model.width or model.stride"

    @property
    def hop(self) -> int:
        return self.stride

    @model_validator(mode="after")
    def _check_frames(self) -> Self:
        if self.stride % self.subframes or self.stride < 4 * self.subframes:
            raise ValueError(f"subframes={self.subframes} must divide stride={self.stride} into 4 samples or more")
        lowest, highest = 2 * self.frame_rate * self.subframes, self.sample_rate / 2
        if self.waveform_hz is not None and not lowest <= self.waveform_hz <= highest:
            raise ValueError(
                f"waveform_hz={self.waveform_hz:g} must be from {lowest:g}, which is four bins, to {highest:g}, which "
                "is half the sample rate. Change it, or set it to null"
            )
        return self

    @classmethod
    def keys_for_hop(cls, hop: int, sample_rate: int) -> dict[str, Any]:
        wanted = hop / sample_rate / _SUBFRAME_SECONDS
        counts = (count for count in range(1, hop + 1) if hop % count == 0)
        return {"stride": hop, "subframes": min(counts, key=lambda count: abs(math.log(count / wanted)))}

    def _bands(self, hop: int) -> Bands | None:
        return None if self.waveform_hz is None else Bands(self.sample_rate, hop, self.waveform_hz)

    def encoder_layers(self) -> list[Layer]:
        bands = self._bands(self.hop)
        analysis = partial(SourceFilterAnalysis, bands=bands) if bands else Analysis
        return [
            analysis(self.hop, name="analysis"),
            Linear(self.width, name="input"),
            *_blocks(self.encoder_blocks),
            Linear(self.latent_dim, name="output"),
        ]

    def decoder_layers(self) -> list[Layer]:
        hop = self.hop // self.subframes
        bands = self._bands(hop)
        synthesis = partial(SourceFilterSynthesis, bands=bands) if bands else Synthesis
        values = sum(bands.decoder_sizes) if bands else spectrum_width(hop)
        return [
            Linear(self.subframes * self.width, name="input"),
            *([Unfold(self.subframes, name="subframes")] if self.subframes > 1 else []),
            *_blocks(self.decoder_blocks),
            Linear(self.channels * values, scale=0.1, name="output"),
            synthesis(hop, name="synthesis"),
        ]

    def sample_width(self, encoding: bool) -> int:
        return max(3 * self.channels, 2 * self.width * self.subframes // self.hop)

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
