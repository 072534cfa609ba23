"""What a training run is. The defaults are AudioCraft's recipe for the 24 kHz model."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from codec.config.architecture import ModelConfig, Section

Decay = Annotated[float, Field(ge=0, lt=1)]
Window = Annotated[int, Field(ge=16, le=16384, multiple_of=8)]


class DataConfig(Section):
    sources: tuple[str, ...] = ()
    """Audio to train on (`--data`). Empty means the bundled sample."""
    weights: tuple[PositiveFloat, ...] = ()
    """Each source's relative share of the clips. Empty means by duration."""
    valid: str | None = None
    """Audio to validate on (`--valid`). Without it, files are held out of the sources."""
    valid_share: float = Field(default=0.02, ge=0, le=0.5)
    """The share of each source's files held out: at least one, unless this is 0 or there is only one file."""
    valid_clips: int = Field(default=64, ge=1, le=4096)
    """Validation uses at most this many clips, spread evenly over its files."""
    valid_clip_seconds: float = Field(default=4.0, ge=0.1, le=60)
    """Length of a validation clip."""
    clip_seconds: float = Field(default=1.0, gt=0, le=60)
    """Length of a training clip."""
    gain_db: tuple[float, float] = (0.0, 0.0)
    """Each clip gets a random gain in this range, lowered where it would clip."""
    mix: tuple[NonNegativeFloat, NonNegativeFloat] = (0.0, 0.0)
    """The chances that a clip is the sum of two draws, and of three."""
    threads: int = Field(default=4, ge=1, le=256)
    """Threads that read clips, in each process."""

    @model_validator(mode="after")
    def _check_data(self) -> Self:
        if self.weights and len(self.weights) != len(self.sources):
            raise ValueError(
                f"weights={list(self.weights)} needs one weight for each of the {len(self.sources)} sources"
            )
        if sum(self.mix) > 1:
            raise ValueError(f"the chances in mix={list(self.mix)} add up to more than 1")
        if self.gain_db[0] > self.gain_db[1]:
            raise ValueError(f"gain_db={list(self.gain_db)} must be [lowest, highest]")
        return self


class QuantizerConfig(Section):
    decay: Decay = 0.99
    """Of the codebooks' moving averages."""
    replace_below: float = Field(default=0.1, ge=0, lt=1)
    """Replace a code whose usage falls below this share of the mean usage; 0 for never."""
    kmeans_frames: NonNegativeInt = 16384
    """Frames that k-means fits the first codebooks to, or on which imported ones are counted; 0 for neither."""
    bandwidth_dropout: bool = True
    """Train each step at a random one of `model.bandwidths`, not always the highest."""


class DiscriminatorConfig(Section):
    start_step: PositiveInt | None = 1
    """The first step with a discriminator; null for never."""
    warmup_steps: NonNegativeInt = 0
    """Steps for which it trains before the generator listens to it."""
    update_probability: float = Field(default=1.0, gt=0, le=1)
    """The chance that a step updates it. The paper uses 2/3 at 24 kHz and 1/2 at 48 kHz."""
    windows: tuple[Window, ...] = Field(default=(1024, 2048, 512, 256, 128), min_length=1)
    """STFT sizes, one a scale."""
    filters: int = Field(default=32, ge=1, le=1024)
    """Channels of each layer."""
    leaky_slope: float = Field(default=0.3, ge=0, le=1)
    """Of its activation. AudioCraft uses 0.3, encodec-pytorch 0.2."""


class LossConfig(Section):
    waveform: NonNegativeFloat = 0.1
    """Balancer weight of the L1 loss on samples."""
    mel: NonNegativeFloat = 2.0
    """Balancer weight of the multi-scale mel loss."""
    adversarial: NonNegativeFloat = 4.0
    """Balancer weight of the adversarial loss."""
    feature: NonNegativeFloat = 4.0
    """Balancer weight of the feature-matching loss."""
    commitment: NonNegativeFloat = 1.0
    """Plain weight of the commitment loss, which is outside the balancer."""
    mel_windows: tuple[Window, ...] = Field(default=(64, 128, 256, 512, 1024), min_length=1)
    """STFT sizes of the mel loss."""
    balancer_decay: Decay = 0.999
    """Of the running gradient norms."""
    reference_batch: PositiveInt = 8
    """The balanced gradient has the size that AudioCraft's has with this batch on each device."""

    @model_validator(mode="after")
    def _check_reconstruction(self) -> Self:
        if self.waveform + self.mel == 0:
            raise ValueError("waveform and mel are both 0, so nothing ties the output to the input")
        return self


class OptimizerConfig(Section):
    name: Literal["adam", "muon"] = "adam"
    """The generator's optimiser. Muon learns faster in short runs. The discriminator always has Adam."""
    learning_rate: PositiveFloat = 3e-4
    """The generator's peak rate."""
    discriminator_learning_rate: PositiveFloat = 3e-4
    """The discriminator's peak rate."""
    betas: tuple[Decay, Decay] = (0.5, 0.9)
    """Adam's."""
    warmup_steps: NonNegativeInt = 0
    """Steps of linear warm-up, counted from each network's first."""
    final_share: float = Field(default=1.0, ge=0, le=1)
    """Cosine decay ends, at `train.steps`, on this share of the peak rate; 1 for no decay."""
    average_decay: Decay = 0.99
    """Of the averaged weights, which are the ones validated and exported; 0 for the latest weights."""


class TrainConfig(Section):
    steps: PositiveInt = 400_000
    """The run ends after this step."""
    batch_size: PositiveInt = 64
    """Clips a step, over all devices and processes."""
    seed: int = Field(default=0, ge=0, lt=2**31)
    """Of the weights, the clips and every other draw."""
    precision: Literal["float32", "bfloat16", "float64"] = "float32"
    """Of convolutions and LSTMs. With bfloat16 everything else stays float32. float64 is for comparing layouts."""
    freeze: Literal["nothing", "quantizer", "encoder"] = "nothing"
    """With `--init`: `quantizer` keeps what codes mean; `encoder` freezes both, so audio also keeps its codes."""
    log_every: PositiveInt = 100
    """Steps between lines of `metrics.jsonl`."""
    checkpoint_every: PositiveInt = 2000
    """Steps between checkpoints."""
    validate_every: NonNegativeInt = 2000
    """Steps between validations; 0 for none."""
    keep_checkpoints: int = Field(default=3, ge=2)
    """How many of the newest checkpoints stay."""


class MeshConfig(Section):
    data: PositiveInt | None = None
    """Data shards; by default all the devices left."""
    stages: PositiveInt = 1
    """Pipeline stages."""
    microbatches: int = Field(default=1, ge=1, le=65536)
    """Pieces in which a data shard works through its clips."""
    cuts: tuple[str, ...] | None = None
    """The first block of each stage but the first, as `--dry-run` names them; by default, cut by cost."""
    schedule: Literal["1f1b", "gpipe"] = "1f1b"
    """GPipe holds every microbatch's input, and is here for comparison."""
    shard_optimizer: bool = False
    """Give each data shard one slice of the optimisers' moments, and of their update."""
    timeout_seconds: float = Field(default=600, ge=1, le=1e6)
    """The job ends if joining, a batch or a step takes longer. Compiling, saving and validating get ten times this."""


class Config(Section):
    model: ModelConfig = ModelConfig()
    data: DataConfig = DataConfig()
    quantizer: QuantizerConfig = QuantizerConfig()
    discriminator: DiscriminatorConfig = DiscriminatorConfig()
    loss: LossConfig = LossConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    train: TrainConfig = TrainConfig()
    mesh: MeshConfig = MeshConfig()

    @property
    def clip_samples(self) -> int:
        return round(self.data.clip_seconds * self.model.sample_rate)

    @model_validator(mode="after")
    def _check_clip(self) -> Self:
        windows = self.loss.mel_windows + (self.discriminator.windows if self.discriminator.start_step else ())
        if self.clip_samples < max(windows):
            raise ValueError(
                f"data.clip_seconds={self.data.clip_seconds} gives {self.clip_samples} samples, fewer than the "
                f"longest window in loss.mel_windows or discriminator.windows ({max(windows)}). Use longer clips"
            )
        segment = self.model.segment_length
        if segment is not None and self.clip_samples > segment:
            raise ValueError(
                f"data.clip_seconds={self.data.clip_seconds} exceeds model.segment_seconds="
                f"{self.model.segment_seconds}, the most that this model ever sees at once"
            )
        return self
