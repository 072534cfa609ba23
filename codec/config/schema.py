"""What a codec's training run is. The defaults are AudioCraft's recipe for the 24 kHz model."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, SerializeAsAny, model_validator

from codec.config.registry import DISCRIMINATORS, LOSSES, Choice
from codec.config.run import BaseOptimizerConfig, BaseTrainConfig, Decay, RunConfig
from codec.config.section import Count, PositiveCount, Section

Window = Annotated[int, Field(ge=16, le=16384, multiple_of=8)]


class QuantizerConfig(Section):
    decay: Decay = 0.99
    """The decay of the moving averages from which the `rvq` and `split` quantizers compute their codebooks."""
    replace_below: float = Field(default=0.1, ge=0, lt=1)
    """A code of the `rvq` or `split` quantizer is replaced when its usage falls below this share of the mean usage.
    With 0, no code is replaced."""
    kmeans_frames: int = Field(default=16384, ge=0, le=10**15)
    """The number of frames to which k-means fits the codebooks before the first step. With `--init`, the usage of the
    imported codes is counted on these frames instead. With 0, or with a frozen quantizer, neither happens."""
    bandwidth_dropout: bool = True
    """If true, each step trains at a random one of `model.bandwidths`, so that one model learns them all. Otherwise
    every step uses the highest."""
    dropout_by_example: bool = False
    """If true, `quantizer.bandwidth_dropout` draws a bandwidth for each clip. Otherwise it draws one for the whole
    batch."""
    dropout_to: Literal["bandwidths", "any_count"] = "bandwidths"
    """The choices from which `quantizer.bandwidth_dropout` draws. `bandwidths` means those in `model.bandwidths`, and
    `any_count` means every number of codebooks from 1 to that of the highest bandwidth."""
    dropout_share: float = Field(default=1.0, ge=0, le=1)
    """The share of the batch, rounded down to whole clips, to which `quantizer.bandwidth_dropout` applies. The other
    clips train at the highest bandwidth."""
    skip_share: float = Field(default=0.0, ge=0, lt=1)
    """The chance that a training clip reaches the decoder without being quantized. The codebooks still learn from that
    clip. Of the built-in quantizers, only `rvq` and `split` allow this."""
    semantic_commitment: NonNegativeFloat = 1.0
    """The factor on the first codebook's part of the `split` quantizer's commitment loss. Without a teacher, a strong
    pull draws that codebook's inputs onto a few codes."""


class DiscriminatorChoice(Choice):
    registry = DISCRIMINATORS
    supplied = ("dtype",)


class LossChoice(Choice):
    weight: PositiveFloat = 1.0

    registry = LOSSES
    supplied = ("sample_rate",)


class DiscriminatorConfig(Section):
    start_step: PositiveCount | None = 1
    """The step at which the discriminators start to train. With null, the run has no discriminator."""
    warmup_steps: Count = 0
    """The number of steps for which the discriminators train before the codec starts to learn from them."""
    update_probability: float = Field(default=1.0, gt=0, le=1)
    """The chance that a step updates the discriminators. The EnCodec paper uses 2/3 at 24 kHz and 1/2 at 48 kHz."""
    windows: tuple[Window, ...] = Field(default=(1024, 2048, 512, 256, 128), max_length=64)
    """The STFT sizes in samples of the spectrogram discriminators. There is one discriminator for each size."""
    filters: int = Field(default=32, ge=1, le=1024)
    """The number of channels in the hidden layers of each discriminator in `discriminator.windows`."""
    leaky_slope: float = Field(default=0.3, ge=0, le=1)
    """The negative slope of the leaky ReLU in each discriminator in `discriminator.windows`. AudioCraft uses 0.3, and
    encodec-pytorch uses 0.2."""
    extra: tuple[SerializeAsAny[DiscriminatorChoice], ...] = Field(default=(), max_length=64)
    """The discriminators to train beside those in `discriminator.windows`. Each is written `{kind: NAME}` with that
    kind's own keys."""

    @property
    def count(self) -> int:
        return len(self.windows) + len(self.extra)

    @model_validator(mode="after")
    def _check_not_empty(self) -> Self:
        if not self.count:
            raise ValueError("windows and extra are both empty. To train without a discriminator, set start_step=null")
        return self


_MEL_KEYS = {
    "mel_excess": "power",
    "mel_contrast": "compressed_spectrum",
    "mel_phase": "compressed_spectrum",
    "mel_phase_hz": "compressed_spectrum",
}
"""The form of the mel loss that reads each of these keys."""


class LossConfig(Section):
    waveform: NonNegativeFloat = 0.1
    """The weight of the L1 loss between the decoded samples and the original ones."""
    mel: NonNegativeFloat = 2.0
    """The weight of the multi-scale mel loss, which compares the spectrograms of the decoded and the original audio."""
    adversarial: NonNegativeFloat = 4.0
    """The weight of the adversarial loss, which rewards the codec when the discriminators take its output for real
    audio."""
    feature: NonNegativeFloat = 4.0
    """The weight of the feature-matching loss, which compares the discriminators' hidden layers on the decoded and the
    original audio."""
    commitment: NonNegativeFloat = 1.0
    """The weight of the commitment loss, which keeps the encoder's output near the codebooks. It is always a plain
    factor, because this loss does not go through the balancer."""
    mel_windows: tuple[Window, ...] = Field(default=(64, 128, 256, 512, 1024), min_length=1)
    """The STFT sizes in samples at which the mel loss compares the audio."""
    mel_form: Literal["power", "log_magnitude", "compressed_spectrum"] = "power"
    """The form of the mel loss. `power` is EnCodec's, on mel power and its logarithm. `log_magnitude` is on log
    magnitudes alone. `compressed_spectrum` adds distances between compressed spectra to a mel distance."""
    mel_excess: PositiveFloat = 1.0
    """The factor on the mel loss's logarithmic part where the decoded audio has more power than the original. Above 1,
    added noise costs more than missing detail. It needs `loss.mel_form=power`."""
    mel_contrast: float = Field(default=0.0, ge=0, le=1)
    """How much sharper than the original's the spectrum is that the decoded audio is compared with: its magnitudes are
    raised to the power of 1 plus this. It needs `loss.mel_form=compressed_spectrum`, which the next two keys do too."""
    mel_phase: NonNegativeFloat = 0.5
    """The weight, within the mel loss, of the error of the compressed bins' real and imaginary parts."""
    mel_phase_hz: PositiveFloat | None = None
    """The frequency up to which `loss.mel_phase` applies, or null for all frequencies."""
    adversarial_form: Literal["hinge", "least_squares"] = "hinge"
    """The form of the discriminators' loss and of the codec's adversarial loss: `hinge`, as in EnCodec, or
    `least_squares`."""
    adversarial_reduction: Literal["mean", "sum"] = "mean"
    """The adversarial and feature-matching losses are combined over the discriminators, and over each one's feature
    maps, by their `mean` or their `sum`."""
    extra: tuple[SerializeAsAny[LossChoice], ...] = Field(default=(), max_length=64)
    """The losses on the decoded audio to add to the built-in ones. Each is written `{kind: NAME, weight: 1}` with that
    kind's own keys."""
    balancer: bool = True
    """If true, the balancer rescales each loss on the decoded audio, so that its weight sets its share of the
    gradient's norm. Otherwise a weight simply multiplies its loss."""
    balancer_decay: Decay = 0.999
    """The decay of the moving average that the balancer keeps of each loss's gradient norm."""
    separate_norms_every: PositiveCount = 10
    """The number of steps between measurements of the adversarial and the feature loss's gradient norms, after the
    first 100. In between, the two share one backward pass through the discriminators. With 1, every step measures
    them, as in AudioCraft."""
    reference_batch: PositiveCount = 8
    """The balancer's gradient has the size that AudioCraft's has with this many clips on each device. That size
    therefore does not depend on the layout."""

    @model_validator(mode="after")
    def _check_mel_keys(self) -> Self:
        for key, form in _MEL_KEYS.items():
            value, default = getattr(self, key), LossConfig.model_fields[key].default
            if value != default and self.mel_form != form:
                unset = "null" if default is None else f"{default:g}"
                raise ValueError(f"mel_form={self.mel_form} does not use {key}={value:g}. Set that to {unset}")
        return self

    @property
    def mel_options(self) -> dict[str, Any]:
        """The keys of the chosen form of the mel loss, under the names that its class has for them."""
        return {
            key.removeprefix("mel_"): getattr(self, key) for key, form in _MEL_KEYS.items() if form == self.mel_form
        }

    @property
    def adversarial_only(self) -> bool:
        """Whether the config has no loss that compares the audio without a discriminator."""
        return self.waveform + self.mel == 0 and not self.extra


class DistillationConfig(Section):
    teacher: str | None = Field(default=None, min_length=1)
    """The hub id or folder of a wav2vec2, HuBERT or WavLM model, whose hidden state the first codebook learns to
    predict. With null there is no distillation."""
    layer: Count | None = None
    """The layer of `distillation.teacher` whose output the first codebook learns, counted from 1. With null it is the
    middle layer."""
    weight: NonNegativeFloat = 200.0
    """The factor on the distillation loss, which is a cosine distance to the teacher's hidden state. This loss does not
    go through the balancer, so the factor must be large to count beside the balanced losses."""
    warmup_steps: Count = 0
    """The number of steps for which the head that predicts the teacher trains before the codec learns from it."""


class OptimizerConfig(BaseOptimizerConfig):
    discriminator_learning_rate: PositiveFloat = 3e-4
    """The discriminators' learning rate at its peak. Their optimiser is always Adam."""
    encoder_rate_share: float = Field(default=1.0, gt=0, le=1)
    """The share of `optimizer.learning_rate` at which the encoder and the quantizer learn. Their gradient is only an
    estimate, since it has passed the quantizer, and a trained encoder easily drifts away from its codebooks."""
    clip_norm: PositiveFloat | None = None
    """The largest norm that the codec's gradient may have. A larger gradient is scaled down to it, and null sets no
    limit."""
    discriminator_clip_norm: PositiveFloat | None = None
    """The largest norm that the discriminators' gradient may have. A larger gradient is scaled down to it, and null
    sets no limit."""
    weight_decay: NonNegativeFloat = 0.0
    """The strength of weight decay. As in AdamW, each step shrinks the trained weights in
    `optimizer.weight_decay_blocks` by this value times the learning rate."""
    weight_decay_blocks: tuple[str, ...] = Field(default=("*",), max_length=256)
    """The blocks to which `optimizer.weight_decay` applies, under the names that `--dry-run` prints. In a name, `*`
    stands for any text."""
    average_decay: Decay = 0.99
    """The decay of the moving average of the codec's weights. Validation and the saved model use these averaged
    weights, and with 0 they are simply the latest ones."""


class TrainConfig(BaseTrainConfig):
    precision: Literal["float32", "bfloat16", "float64"] = "float32"
    """The number type in which convolutions and LSTMs train. If it is not given, a resumed run keeps its own, and a
    new one takes `bfloat16` on a GPU or TPU that has it, and otherwise `float32`. With `bfloat16`, everything else
    stays in `float32`. `float64` is for comparing layouts."""
    freeze: Literal["nothing", "quantizer", "encoder"] = "nothing"
    """The part of an `--init` model that training leaves unchanged. `quantizer` keeps what each code means. `encoder`
    freezes the encoder, the quantizer and any `model.kept_layers`, so the same audio also keeps the same codes."""
    stored_hours: float = Field(default=0, ge=0, le=10_000)
    """With `train.freeze=encoder`, the most hours of audio that go through the frozen part once, before the first step.
    The steps then draw their clips from those, and run only what learns. With 0, every step runs the frozen part."""
    stop_if_worse_by: Annotated[float, Field(gt=1)] | None = 1.5
    """A fine-tune stops when its validation mel distance is this many times that of the `--init` model. With null it
    goes on."""
    keep_every: Count = 0
    """The number of steps between models that the run keeps for good, each of which loads as `RUN@STEP`. With 0, the
    run keeps no such models."""


class Config(RunConfig):
    quantizer: QuantizerConfig = QuantizerConfig()
    discriminator: DiscriminatorConfig = DiscriminatorConfig()
    loss: LossConfig = LossConfig()
    distillation: DistillationConfig = DistillationConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    train: TrainConfig = TrainConfig()

    @property
    def clip_rate(self) -> int:
        """A clip is the decoder's target, and the encoder's input is made from it."""
        return self.model.output_rate

    @property
    def dropout_counts(self) -> list[int]:
        """The numbers of codebooks that a training clip may use, in rising order."""
        offered = [self.model.codebooks_at(bandwidth) for bandwidth in self.model.bandwidths]
        if not self.quantizer.bandwidth_dropout:
            return offered[-1:]
        return offered if self.quantizer.dropout_to == "bandwidths" else list(range(1, offered[-1] + 1))

    @property
    def stores_clips(self) -> bool:
        return self.train.stored_hours > 0

    @model_validator(mode="after")
    def _check_stored(self) -> Self:
        if self.stores_clips and (self.train.freeze != "encoder" or self.distillation.teacher):
            raise ValueError("train.stored_hours needs train.freeze=encoder and no teacher. Otherwise set it to 0")
        return self

    @model_validator(mode="after")
    def _check_reconstruction(self) -> Self:
        if self.loss.adversarial_only and (self.discriminator.start_step != 1 or not self.loss.feature):
            raise ValueError(
                "loss.waveform and loss.mel are both 0, so nothing ties the output to the input. Raise one of them, "
                "or train with adversarial losses only: discriminator.start_step=1, and loss.feature above 0"
            )
        return self

    @model_validator(mode="after")
    def _check_clip(self) -> Self:
        windows = self.loss.mel_windows + (self.discriminator.windows if self.discriminator.start_step else ())
        if self.drawn_samples < max(windows):
            raise ValueError(
                f"data.clip_seconds={self.data.clip_seconds} gives {self.drawn_samples} samples, fewer than the "
                f"longest window in loss.mel_windows or discriminator.windows ({max(windows)}). Use longer clips"
            )
        return self

    @model_validator(mode="after")
    def _check_skipping(self) -> Self:
        if self.quantizer.skip_share and not self.model.build_quantizer().can_skip:
            raise ValueError(
                f"the quantizer {self.model.quantizer.kind} cannot be skipped, so quantizer.skip_share="
                f"{self.quantizer.skip_share:g} would do nothing. Set it to 0"
            )
        return self
