"""What a codec's training run is. The defaults are AudioCraft's recipe for the 24 kHz model."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, SerializeAsAny, model_validator

from codec.config.registry import DISCRIMINATORS, LOSSES, Choice
from codec.config.run import BaseOptimizerConfig, BaseTrainConfig, Decay, RunConfig
from codec.config.section import Count, PositiveCount, Section

Window = Annotated[int, Field(ge=16, le=16384, multiple_of=8)]


class QuantizerConfig(Section):
    decay: Decay = 0.99
    """The decay of the residual quantizer's moving averages."""
    replace_below: float = Field(default=0.1, ge=0, lt=1)
    """Replace a code whose usage falls below this share of the mean usage; 0 for never."""
    kmeans_frames: int = Field(default=16384, ge=0, le=10**15)
    """Frames that k-means fits the first codebooks to, or on which imported ones are counted; 0 for neither."""
    bandwidth_dropout: bool = True
    """Train each step at a random one of `model.bandwidths`, not always the highest."""
    dropout_by_example: bool = False
    """With `bandwidth_dropout`, draw a bandwidth for each clip, and not one for the whole batch."""
    dropout_to: Literal["bandwidths", "any_count"] = "bandwidths"
    """What `bandwidth_dropout` draws from: `model.bandwidths`, or each number of codebooks from 1 to the highest's."""
    dropout_share: float = Field(default=1.0, ge=0, le=1)
    """The share of the batch, rounded down, that `bandwidth_dropout` applies to. The rest use the most codebooks."""
    skip_share: float = Field(default=0.0, ge=0, lt=1)
    """The chance that a clip reaches the decoder unquantized (rvq and split only). The codebooks still learn it."""


class DiscriminatorChoice(Choice):
    registry = DISCRIMINATORS
    supplied = ("dtype",)


class LossChoice(Choice):
    weight: PositiveFloat = 1.0

    registry = LOSSES
    supplied = ("sample_rate",)


class DiscriminatorConfig(Section):
    start_step: PositiveCount | None = 1
    """The first step with a discriminator; null for never."""
    warmup_steps: Count = 0
    """Steps for which it trains before the generator listens to it."""
    update_probability: float = Field(default=1.0, gt=0, le=1)
    """The chance that a step updates it. The paper uses 2/3 at 24 kHz and 1/2 at 48 kHz."""
    windows: tuple[Window, ...] = Field(default=(1024, 2048, 512, 256, 128), max_length=64)
    """The STFT size of each spectrogram discriminator."""
    filters: int = Field(default=32, ge=1, le=1024)
    """Channels of each layer."""
    leaky_slope: float = Field(default=0.3, ge=0, le=1)
    """The negative slope of the discriminator's leaky ReLU. AudioCraft uses 0.3, encodec-pytorch 0.2."""
    extra: tuple[SerializeAsAny[DiscriminatorChoice], ...] = Field(default=(), max_length=64)
    """Further discriminators, each as `{kind: NAME}` with that kind's own keys."""

    @model_validator(mode="after")
    def _check_not_empty(self) -> Self:
        if not self.windows and not self.extra:
            raise ValueError("windows and extra are both empty. To train without a discriminator, set start_step=null")
        return self


class LossConfig(Section):
    waveform: NonNegativeFloat = 0.1
    """Weight of the L1 loss on samples."""
    mel: NonNegativeFloat = 2.0
    """Weight of the multi-scale mel loss."""
    adversarial: NonNegativeFloat = 4.0
    """Weight of the adversarial loss."""
    feature: NonNegativeFloat = 4.0
    """Weight of the feature-matching loss."""
    commitment: NonNegativeFloat = 1.0
    """Plain weight of the commitment loss, which is outside the balancer."""
    mel_windows: tuple[Window, ...] = Field(default=(64, 128, 256, 512, 1024), min_length=1)
    """STFT sizes of the mel loss."""
    mel_form: Literal["power", "log_magnitude", "compressed_spectrum"] = "power"
    """EnCodec's mel loss on power and its logarithm, DAC's on log magnitudes, or one that adds compressed spectra."""
    adversarial_form: Literal["hinge", "least_squares"] = "hinge"
    """The loss of the discriminators, and the generator's that goes with it. DAC uses least squares."""
    adversarial_reduction: Literal["mean", "sum"] = "mean"
    """How losses are joined over the discriminators, and over each one's feature maps. DAC sums them."""
    extra: tuple[SerializeAsAny[LossChoice], ...] = Field(default=(), max_length=64)
    """Further losses on the decoded audio, each as `{kind: NAME, weight: 1}` with that kind's own keys."""
    balancer: bool = True
    """Make each weight a loss's share of the gradient's norm. If false, a weight just multiplies its loss."""
    balancer_decay: Decay = 0.999
    """The decay of the balancer's running gradient norms."""
    reference_batch: PositiveCount = 8
    """The balanced gradient has the size that AudioCraft's has with this batch on each device."""

    @property
    def adversarial_only(self) -> bool:
        """Whether the config has no loss that compares the audio without a discriminator."""
        return self.waveform + self.mel == 0 and not self.extra


class DistillationConfig(Section):
    teacher: str | None = Field(default=None, min_length=1)
    """The hub id or folder of a wav2vec2, HuBERT or WavLM model, whose hidden state the first codebook learns."""
    layer: Count | None = None
    """The teacher's layer whose output is learnt, counted from 1; by default the middle one."""
    weight: NonNegativeFloat = 200.0
    """Plain weight of the cosine distance to the teacher. It must be large to count beside the balancer's gradient."""


class OptimizerConfig(BaseOptimizerConfig):
    discriminator_learning_rate: PositiveFloat = 3e-4
    """The discriminator's peak rate. Its optimiser is always Adam."""
    clip_norm: PositiveFloat | None = None
    """Scale the codec's gradient down to this norm when it is larger; null for never."""
    discriminator_clip_norm: PositiveFloat | None = None
    """Scale the discriminators' gradient down to this norm when it is larger; null for never."""
    weight_decay: NonNegativeFloat = 0.0
    """Each step shrinks every trained weight by this times the learning rate, as AdamW does."""
    weight_decay_blocks: tuple[str, ...] = Field(default=("*",), max_length=256)
    """The blocks whose weights decay, as `--dry-run` names them. `*` stands for any text."""
    average_decay: Decay = 0.99
    """The decay of the averaged weights, which are the ones validated and exported; 0 for the latest weights."""


class TrainConfig(BaseTrainConfig):
    precision: Literal["float32", "bfloat16", "float64"] = "float32"
    """The dtype of convolutions and LSTMs. With bfloat16 all else stays float32. float64 is for comparing layouts."""
    freeze: Literal["nothing", "quantizer", "encoder"] = "nothing"
    """With `--init`: `quantizer` keeps what codes mean; `encoder` freezes both, so audio also keeps its codes."""
    keep_every: Count = 0
    """Keep the model of every Nth step for good, as `RUN@STEP`; 0 for none."""


class Config(RunConfig):
    quantizer: QuantizerConfig = QuantizerConfig()
    discriminator: DiscriminatorConfig = DiscriminatorConfig()
    loss: LossConfig = LossConfig()
    distillation: DistillationConfig = DistillationConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    train: TrainConfig = TrainConfig()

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
        if self.clip_samples < max(windows):
            raise ValueError(
                f"data.clip_seconds={self.data.clip_seconds} gives {self.clip_samples} samples, fewer than the "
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
