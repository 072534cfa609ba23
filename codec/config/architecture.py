"""What a model is: everything that its weights need in order to code audio."""

import math
from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from codec.config.section import Section
from codec.errors import CodecError

Norm = Literal["weight", "group", "none"]
Kernel = Annotated[int, Field(ge=1, le=255)]


class SEANetConfig(Section):
    causal: bool = True
    """No output depends on later input, so the model can stream."""
    norm: Norm = "weight"
    """Normalisation of the convolutions. `group` spans the whole input."""
    padding: Literal["reflect", "zero"] = "reflect"
    """What convolutions see beyond the ends of the signal."""
    shortcut: Literal["conv", "identity"] = "conv"
    """The path around a residual branch."""
    filters: int = Field(default=32, ge=1, le=1024)
    """Channels at the sample rate. They double at each stride."""
    strides: tuple[Annotated[int, Field(ge=1, le=64)], ...] = Field(default=(2, 4, 5, 8), min_length=1, max_length=8)
    """In the encoder's order, which is the reverse of the PyTorch tools' `ratios`."""
    residual_layers: int = Field(default=1, ge=0, le=8)
    """Residual units at each resolution."""
    dilation_base: int = Field(default=2, ge=1, le=8)
    """Residual unit `j` has dilation `dilation_base ** j`."""
    compress: int = Field(default=2, ge=1)
    """A residual branch is this many times narrower than its input."""
    kernel_size: Kernel = 7
    """Of the first convolution."""
    last_kernel_size: Kernel = 7
    """Of the last convolution."""
    residual_kernel_size: Kernel = 3
    """Of the first convolution in a residual branch."""
    lstm_layers: int = Field(default=2, ge=0, le=8)
    """LSTM layers at the frame rate; 0 for none."""
    plain_outer_blocks: int = Field(default=0, ge=0)
    """Blocks without a norm, counted from the audio (AudioCraft's `disable_norm_outer_blocks`)."""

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


class ModelConfig(SEANetConfig):
    """The defaults are Meta's 24 kHz model."""

    sample_rate: int = Field(default=24000, ge=1000, le=384000)
    """In Hz."""
    channels: Literal[1, 2] = 1
    """Mono or stereo."""
    latent_dim: int = Field(default=128, ge=1, le=8192)
    """Size of a frame's vector."""
    codebooks: int = Field(default=32, ge=1, le=256)
    """Stages of the residual quantizer."""
    codebook_size: int = Field(default=1024, ge=2, le=65536)
    """Codes a stage; a power of two."""
    bandwidths: tuple[Annotated[float, Field(gt=0, le=1e7)], ...] = (1.5, 3.0, 6.0, 12.0, 24.0)
    """In kbps. Each uses as many codebooks as fit in it. Empty means that of all codebooks."""
    loudness_scale: bool = False
    """Divide each segment (or the whole input) by its RMS, and store that beside the codes."""
    segment_seconds: float | None = Field(default=None, ge=0.01, le=60)
    """Code the input in independent segments of this length."""
    overlap: float = Field(default=0.01, ge=0, le=0.5)
    """The share of a segment that the next one overlaps."""
    trim_right: float = Field(default=1.0, ge=0, le=1)
    """The share of a causal upsampling's excess that is cut from its end. Below 1 the decoder looks ahead."""
    output_tanh: bool = False
    """End the decoder with tanh."""
    decoder: SEANetConfig | None = None
    """Keys in which the decoder differs from the encoder."""

    @model_validator(mode="before")
    @classmethod
    def _inherit_decoder(cls, data: Any) -> Any:
        if isinstance(data, dict) and isinstance(data.get("decoder"), dict):
            shared = {key: data[key] for key in SEANetConfig.model_fields if key in data}
            return {**data, "decoder": shared | data["decoder"]}
        return data

    @model_validator(mode="after")
    def _check_model(self) -> Self:
        if self.codebook_size & (self.codebook_size - 1):
            lower = 1 << (self.codebook_size.bit_length() - 1)
            raise ValueError(f"codebook_size={self.codebook_size} is not a power of two. Use {lower} or {2 * lower}")
        if self.decoder_network.hop != self.hop:
            raise ValueError(
                f"the decoder's strides multiply to {self.decoder_network.hop}, the encoder's to {self.hop}"
            )
        if not self.bandwidths:
            object.__setattr__(self, "bandwidths", (self.kbps(self.codebooks),))
        counts = [self._fitting(bandwidth) for bandwidth in self.bandwidths]
        if counts != sorted(set(counts)) or counts[0] < 1 or counts[-1] > self.codebooks:
            step = self.kbps(1)
            raise ValueError(
                f"bandwidths={list(self.bandwidths)} need {counts} codebooks of {step:g} kbps each, and there are "
                f"{self.codebooks}. Use rising multiples of {step:g}, up to {self.kbps(self.codebooks):g}"
            )
        return self

    def with_codebook_counts(self, counts: Iterable[int]) -> Self:
        """The same model, offering the bandwidths of these numbers of codebooks."""
        offered = sorted({min(max(count, 1), self.codebooks) for count in counts})
        return self.model_copy(update={"bandwidths": tuple(map(self.kbps, offered))})

    @property
    def decoder_network(self) -> SEANetConfig:
        return self.decoder or self

    @property
    def bits(self) -> int:
        """Bits a code."""
        return self.codebook_size.bit_length() - 1

    @property
    def frame_rate(self) -> float:
        return self.sample_rate / self.hop

    @property
    def segment_length(self) -> int | None:
        return None if self.segment_seconds is None else int(self.segment_seconds * self.sample_rate)

    @property
    def segment_stride(self) -> int | None:
        return None if self.segment_length is None else int((1 - self.overlap) * self.segment_length)

    @property
    def default_bandwidth(self) -> float:
        return min(self.bandwidths, key=lambda bandwidth: abs(bandwidth - 6))

    def frames(self, samples: int) -> int:
        """Frames of one segment. In integers: floating point is off by one for some lengths."""
        return -(-samples // self.hop)

    def kbps(self, codebooks: int) -> float:
        return codebooks * self.bits * self.frame_rate / 1000

    def codebooks_at(self, bandwidth: float | None) -> int:
        """The number of codebooks at one of the model's bandwidths; by default the one nearest to 6 kbps.

        A bandwidth may also be given as the true rate that `describe_bandwidth` shows for it.
        """
        wanted = self.default_bandwidth if bandwidth is None else bandwidth
        for offered in self.bandwidths:
            if math.isclose(wanted, offered, rel_tol=1e-4):
                return self._fitting(offered)
        for count in map(self._fitting, self.bandwidths):
            if f"{wanted:.3g}" == f"{self.kbps(count):.3g}":
                return count
        raise CodecError(f"This model has no bandwidth of {wanted:g} kbps. Choose from {self.describe_bandwidths()}.")

    def describe_bandwidth(self, bandwidth: float) -> str:
        """The true kbps, and the bandwidth's name if that differs: only whole codebooks can be sent."""
        true = self.kbps(self.codebooks_at(bandwidth))
        return f"{bandwidth:g}" if math.isclose(true, bandwidth, rel_tol=1e-3) else f"{true:.3g} (-b {bandwidth:g})"

    def describe_bandwidths(self) -> str:
        return ", ".join(map(self.describe_bandwidth, self.bandwidths))

    def describe_audio(self) -> str:
        layout = "mono" if self.channels == 1 else "stereo"
        return f"{self.sample_rate} Hz, {layout}, {self.frame_rate:g} frames a second"

    def _fitting(self, bandwidth: float) -> int:
        # The slack admits a bandwidth that was rounded for printing.
        return math.floor(bandwidth / self.kbps(1) * (1 + 1e-4))
