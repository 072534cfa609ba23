"""What a model is: everything that its weights need in order to code audio."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import Field, SerializationInfo, SerializeAsAny, field_serializer, model_serializer, model_validator

from codec.config.registry import FAMILIES, QUANTIZERS, Choice
from codec.config.section import Section, unknown_key
from codec.errors import CodecError

if TYPE_CHECKING:
    from codec.nn.interface import Layer


class QuantizerChoice(Choice):
    kind: str = "rvq"

    registry = QUANTIZERS
    supplied = ("codebooks", "codebook_size", "dim")


KEPT = "kept_"
"""Begins the name of a layer that `model.kept_layers` keeps, since the decoder after it may have one of its name."""
_SHARED_WITH_THE_DECODER = ("family", "sample_rate", "channels", "latent_dim")
_NO_QUANTIZER = {"codebooks": 1, "bandwidths": (), "quantizer": {"kind": "rvq"}}
"""A decoder's config is that of a whole model of its family. Its quantizer is never built, so the simplest serves."""


class ModelConfig(Section):
    """The keys that all families share. A family is a subclass, which adds its own keys and lists its layers.

    Validating this class gives an instance of the subclass that `family` names.
    """

    family: str = "encodec"
    """The kind of encoder and decoder, such as `encodec` or `spectral`, or one that you have registered. It decides
    which other keys `model` has."""
    sample_rate: int = Field(default=24000, ge=1000, le=384000)
    """The sample rate in Hz at which the model works. Audio files are resampled to it."""
    channels: Literal[1, 2] = 1
    """The number of audio channels that the model codes: 1 for mono or 2 for stereo."""
    latent_dim: int = Field(default=128, ge=1, le=8192)
    """The size of the vector that the encoder gives the quantizer for each frame."""
    codebooks: int = Field(default=32, ge=1, le=256)
    """The number of codebooks in the quantizer. Each one that is in use adds one code to every frame."""
    codebook_size: int = Field(default=1024, ge=2, le=65536)
    """The number of values that a code can take. Files spend whole bits on a code, so a power of two wastes none."""
    bandwidths: tuple[Annotated[float, Field(gt=0, le=1e7)], ...] = (1.5, 3.0, 6.0, 12.0, 24.0)
    """The bitrates that the model offers, in kbps and in rising order. Each uses as many codebooks as fit in it. An
    empty list offers only the bitrate of all the codebooks."""
    loudness_scale: bool = False
    """If true, each segment (or the whole input) is divided by its RMS level, which is stored beside the codes. Such a
    model cannot stream."""
    segment_seconds: float | None = Field(default=None, ge=0.01, le=60)
    """The length in seconds of the independent segments in which audio is coded, or null for no segments. A model with
    segments cannot stream."""
    overlap: float = Field(default=0.01, ge=0, le=0.5)
    """The share of each segment that the next one overlaps, if `model.segment_seconds` is set."""
    quantizer: SerializeAsAny[QuantizerChoice] = Field(default_factory=lambda: QuantizerChoice.model_validate({}))
    """The quantizer, which turns each frame's vector into codes. It is written `{kind: NAME}` with that kind's own
    keys, and the built-in kinds are `rvq`, `fsq`, `factorized` and `split`."""
    decoder: "SerializeAsAny[ModelConfig] | None" = None
    """The keys in which the decoder differs from the encoder, such as `{filters: 64}`. With `family` it is another
    family's decoder, and takes that family's keys. With `sample_rate` it gives audio at a higher rate. Its frames must
    last as long as the encoder's. With null, the decoder is the family's own."""
    kept_layers: int = Field(default=0, ge=0, le=1024)
    """The number of first layers of the family's own decoder that come before those of `model.decoder`. A frame of
    `model.decoder` then lasts as long as a step of their output."""

    default_quantizer: ClassVar[str] = "rvq"
    """The kind of quantizer that the family has unless a config names another."""
    size_keys: ClassVar[str] = "the widths under model"
    """The keys that a run which does not fit in memory is told to lower."""

    # A family implements these three.

    @property
    def hop(self) -> int:
        """Samples a frame."""
        raise NotImplementedError(f"{type(self).__name__} must implement the property hop.")

    def encoder_layers(self) -> "list[Layer]":
        """New layers, each with a name, from [batch, samples, channels] to [batch, frames, latent_dim]."""
        raise NotImplementedError(f"{type(self).__name__} must implement encoder_layers().")

    def decoder_layers(self) -> "list[Layer]":
        """New layers, each with a name, from [batch, frames, latent_dim] to [batch, frames * hop, channels]."""
        raise NotImplementedError(f"{type(self).__name__} must implement decoder_layers().")

    # It may override these.

    @property
    def fine_tuning_recipe(self) -> str:
        """The preset that `--init` takes for this model."""
        return "finetune_encodec"

    def finish(self, audio: Any) -> Any:
        """What is done to each sample after the decoder's last layer, in at least float32."""
        return audio

    def sample_width(self, encoding: bool) -> int:
        """About how many values a wide layer of the encoder or the decoder holds for each sample of audio."""
        return max(1, self.latent_dim // self.hop)

    def usual_codebook_counts(self) -> Iterable[int]:
        """The numbers of codebooks on offer when `bandwidths` is empty."""
        return [self.codebooks]

    def layers_worth_keeping(self) -> int:
        """The usual `kept_layers` for a new decoder: up to the last that remembers, which is slow to learn again."""
        return max((count for count, layer in enumerate(self.decoder_layers(), 1) if layer.recurrent), default=0)

    @classmethod
    def keys_for_hop(cls, hop: int, sample_rate: int) -> dict[str, Any]:
        """The keys with which the family's decoder makes `hop` samples of a frame, if they follow from that."""
        return {}

    def traits(self) -> list[str]:
        """A few words on each choice of architecture, for `codec info`."""
        return [f"family {self.family}"]

    def framing(self) -> tuple[Any, ...]:
        """The family's settings that decide what codes mean. Files hold their hash, so they must never change."""
        return (self.family,)

    # The rest is the same for all families.

    @classmethod
    def for_values(cls, values: Any) -> type[Self]:
        if cls is ModelConfig and isinstance(values, Mapping):
            return FAMILIES.find(values.get("family", "encodec"))
        return cls

    @model_validator(mode="wrap")
    @classmethod
    def _as_the_chosen_family(cls, values: Any, validate: Callable[[Any], Self]) -> Self:
        family = cls.for_values(values)
        return validate(values) if family is cls else family.model_validate(values)

    @model_validator(mode="before")
    @classmethod
    def _with_the_default_quantizer(cls, values: Any) -> Any:
        if isinstance(values, Mapping) and isinstance(quantizer := values.get("quantizer", {}), Mapping):
            return {**values, "quantizer": {"kind": cls.for_values(values).default_quantizer, **quantizer}}
        return values

    @model_validator(mode="before")
    @classmethod
    def _with_the_decoders_inherited_keys(cls, values: Any) -> Any:
        if not (isinstance(values, Mapping) and isinstance(given := values.get("decoder"), Mapping)):
            return values
        family = cls.for_values(values)
        inherited = {key: values.get(key, family.model_fields[key].default) for key in _SHARED_WITH_THE_DECODER}
        if given.get("family", inherited["family"]) == inherited["family"]:
            inherited |= {key: values[key] for key in family._network_keys() if key in values}
        allowed = ["family", "sample_rate", *ModelConfig.for_values({**inherited, **given})._network_keys()]
        if unknown := [key for key in given if key not in allowed]:
            raise ValueError(unknown_key("decoder", str(unknown[0]), allowed))
        return {**values, "decoder": {**inherited, **_NO_QUANTIZER, **given}}

    @classmethod
    def _network_keys(cls) -> list[str]:
        """The keys that the family adds."""
        return [key for key in cls.model_fields if key not in ModelConfig.model_fields]

    @field_serializer("decoder")
    def _without_the_decoders_inherited_keys(self, decoder: Self | None, info: SerializationInfo) -> Any:
        if decoder is None:
            return None
        changed = {key: getattr(decoder, key) for key in ("family", "sample_rate")}
        changed = {key: value for key, value in changed.items() if value != getattr(self, key)}
        return changed | decoder.model_dump(mode=info.mode, include=set(decoder._network_keys()))

    @model_serializer(mode="wrap")
    def _without_the_usual_choices(self, serialize: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
        """Files lack the keys that are younger than their family, so that they are the same in all releases."""
        usual: dict[str, Any] = {"family": "encodec"} if self.family == "encodec" else {"decoder": None}
        if self.decoder is None:
            usual["kept_layers"] = 0
        if self.default_quantizer == "rvq":
            usual["quantizer"] = {"kind": "rvq"}
        return {key: value for key, value in serialize(self).items() if key not in usual or value != usual[key]}

    def build_quantizer(self) -> Any:
        """A new instance of the `Quantizer` that `quantizer` names."""
        return self.quantizer.build(codebooks=self.codebooks, codebook_size=self.codebook_size, dim=self.latent_dim)

    @model_validator(mode="after")
    def _check_model(self) -> Self:
        self.build_quantizer().check()
        if not self.bandwidths:
            object.__setattr__(self, "bandwidths", tuple(map(self.kbps, self.usual_codebook_counts())))
        counts = [self._fitting(bandwidth) for bandwidth in self.bandwidths]
        if counts != sorted(set(counts)) or counts[0] < 1 or counts[-1] > self.codebooks:
            step = self.kbps(1)
            raise ValueError(
                f"bandwidths={list(self.bandwidths)} need {counts} codebooks of {step:g} kbps each, and there are "
                f"{self.codebooks}. Use rising multiples of {step:g}, up to {self.kbps(self.codebooks):g}"
            )
        return self

    @model_validator(mode="after")
    def _check_the_decoder(self) -> Self:
        if self.kept_layers and self.decoder is None:
            raise ValueError(f"kept_layers={self.kept_layers} needs a decoder to follow them. Set it to 0")
        if self.kept_layers and self.kept_layers >= (count := len(self.decoder_layers())):
            raise ValueError(f"kept_layers={self.kept_layers} must be below the {count} layers of the family's decoder")
        if self.output_rate < self.sample_rate:
            raise ValueError(f"decoder.sample_rate={self.output_rate} must be at least sample_rate={self.sample_rate}")
        if self.output_rate != self.sample_rate and self.segment_seconds:
            raise ValueError("a model with segment_seconds cannot have a decoder at another sample rate")
        made = self.steps_after(self.kept_layers) * self.decoder_config.hop
        if made * self.sample_rate != self.hop * self.output_rate:
            raise ValueError(
                f"the decoder makes {made} samples a frame, and at {self.output_rate} Hz the encoder's "
                f"frames have {self.output_rate / self.frame_rate:g}. Change the decoder's strides to match"
            )
        return self

    def steps_after(self, layers: int) -> int:
        """The steps in each frame after so many layers of the family's own decoder."""
        steps = 1
        for layer in self.decoder_layers()[:layers] if layers else ():
            steps = int(layer.output_length(steps))
        return steps

    @property
    def decoder_config(self) -> "ModelConfig":
        """The config whose `decoder_layers` and `finish` make this model's audio, after any kept layers."""
        return self.decoder or self

    def whole_decoder(self) -> "list[Layer]":
        """New layers from the quantizer to the audio: the kept ones, and then those of `decoder_config`."""
        from codec.nn.interface import renamed  # Reading a config does not import Flax.

        kept = renamed(lambda: self.decoder_layers()[: self.kept_layers], KEPT) if self.kept_layers else []
        return [*kept, *self.decoder_config.decoder_layers()]

    @property
    def output_rate(self) -> int:
        """The sample rate of the decoder's audio. `sample_rate` is the encoder's."""
        return self.decoder_config.sample_rate

    @property
    def output_hop(self) -> int:
        """Samples a frame at `output_rate`."""
        return self.hop * self.output_rate // self.sample_rate

    def widest_layer(self, encoding: bool) -> int:
        """The `sample_width` of the encoder or of the chosen decoder, for each sample that is encoded."""
        return self.sample_width(True) if encoding else self.output_samples(self.decoder_config.sample_width(False))

    def output_samples(self, samples: int) -> int:
        """The length of the decoded audio, for `samples` that were encoded."""
        return -(-samples * self.output_hop // self.hop)

    def with_codebook_counts(self, counts: Iterable[int]) -> Self:
        """The same model, offering the bandwidths of these numbers of codebooks."""
        offered = sorted({min(max(count, 1), self.codebooks) for count in counts})
        return self.model_copy(update={"bandwidths": tuple(map(self.kbps, offered))})

    @property
    def bits(self) -> int:
        """The whole bits that a code takes in a file."""
        return (self.codebook_size - 1).bit_length()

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
        """The number of codebooks at one of the model's bandwidths; by default at `default_bandwidth`.

        A bandwidth may also be given as the true rate that `describe_bandwidth` shows for it.
        """
        wanted = self.default_bandwidth if bandwidth is None else bandwidth
        if np.ndim(wanted) or np.asarray(wanted).dtype.kind not in "iuf":
            raise CodecError(
                f"The bandwidth must be a number, not {wanted!r}. Choose from {self.describe_bandwidths()}."
            )
        wanted = float(wanted)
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
        name, rounded = f"{bandwidth:g}", f"{true:.3g}"
        return name if rounded == name or math.isclose(true, bandwidth, rel_tol=1e-3) else f"{rounded} (-b {name})"

    def describe_bandwidths(self) -> str:
        return ", ".join(map(self.describe_bandwidth, self.bandwidths))

    def describe_audio(self) -> str:
        layout = "mono" if self.channels == 1 else "stereo"
        output = "" if self.output_rate == self.sample_rate else f" in and {self.output_rate} Hz out"
        return f"{self.sample_rate} Hz{output}, {layout}, {self.frame_rate:g} frames a second"

    def _fitting(self, bandwidth: float) -> int:
        # The slack admits a bandwidth that was rounded for printing.
        return math.floor(bandwidth / self.kbps(1) * (1 + 1e-4))
