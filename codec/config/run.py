"""What every training run has, whether it trains a codec or a language model."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, SerializeAsAny, model_validator

from codec.config.architecture import ModelConfig
from codec.config.section import Count, PositiveCount, Section

Decay = Annotated[float, Field(ge=0, lt=1)]
Decibels = Annotated[float, Field(ge=-200, le=200)]
Speed = Annotated[float, Field(ge=0.25, le=4)]


class DataConfig(Section):
    sources: tuple[str, ...] = ()
    """Audio to train on (`--data`). Empty means the bundled sample."""
    weights: tuple[Annotated[float, Field(gt=0, le=1e30)], ...] = ()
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
    loudness_lufs: float | None = Field(default=None, ge=-60, le=0)
    """Bring each training clip to this loudness before its gain, and avoid quiet ones; null to leave them."""
    rotate_phase: bool = False
    """Turn the phase of all frequencies of each training clip by one random angle."""
    speed: tuple[Speed, Speed] = (1.0, 1.0)
    """Each training clip is played at a random speed in this range, which also moves its pitch."""
    flip_sign: bool = False
    """Negate half of the training clips."""
    gain_db: tuple[Decibels, Decibels] = (0.0, 0.0)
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
        for key, (lowest, highest) in {"speed": self.speed, "gain_db": self.gain_db}.items():
            if lowest > highest:
                raise ValueError(f"{key}={[lowest, highest]} must be [lowest, highest]")
        return self


class BaseOptimizerConfig(Section):
    name: Literal["adam", "muon"] = "adam"
    """Muon learns faster in short runs."""
    learning_rate: PositiveFloat = 3e-4
    """The peak rate."""
    betas: tuple[Decay, Decay] = (0.5, 0.9)
    """Adam's decay rates for the first and second moments."""
    warmup_steps: Count = 0
    """Steps of linear warm-up, counted from each network's first."""
    final_share: float = Field(default=1.0, ge=0, le=1)
    """Cosine decay ends, at `train.steps`, on this share of the peak rate; 1 for no decay."""
    rate_decay: float = Field(default=1.0, gt=0, le=1)
    """Each step multiplies the rate by this; 1 for no exponential decay."""


class BaseTrainConfig(Section):
    steps: PositiveCount = 400_000
    """The run ends after this step."""
    batch_size: PositiveCount = 64
    """Clips a step, over all devices and processes."""
    seed: int = Field(default=0, ge=0, lt=2**31)
    """The seed of the first weights, the clips and every other random draw."""
    true_float32: bool = False
    """Multiply float32 at full precision. Otherwise a GPU uses TF32 and a TPU bfloat16, which are faster."""
    log_every: PositiveCount = 100
    """Steps between lines of `metrics.jsonl`."""
    checkpoint_every: PositiveCount = 2000
    """Steps between checkpoints."""
    validate_every: Count = 2000
    """Steps between validations; 0 for none."""
    keep_checkpoints: int = Field(default=3, ge=2)
    """How many of the newest checkpoints stay."""


class MeshConfig(Section):
    data: PositiveCount | None = None
    """Data shards; by default all the devices left."""
    stages: PositiveCount = 1
    """Pipeline stages."""
    microbatches: int = Field(default=1, ge=1, le=65536)
    """Pieces in which a data shard works through its clips."""
    cuts: tuple[str, ...] | None = None
    """The first block of each chunk but the first, as `--dry-run` names them; by default, cut by cost."""
    schedule: Literal["1f1b", "gpipe", "interleaved"] = "1f1b"
    """`interleaved` gives each stage several chunks. `gpipe` holds every microbatch's input, and is for comparison."""
    chunks: PositiveCount | None = None
    """Separate runs of blocks on each stage: by default 2 with the interleaved schedule, and always 1 otherwise."""
    shard_optimizer: bool = False
    """Give each data shard one slice of the optimisers' moments, and of their update."""
    sync_every: int = Field(default=1, ge=1, le=10_000)
    """Data shards take this many steps on their own before they average, for slow links. Above 1 the result changes."""
    timeout_seconds: float = Field(default=600, ge=1, le=1e6)
    """The job ends if joining, a batch or a step takes longer. Compiling, saving and validating get ten times this."""

    @model_validator(mode="after")
    def _check_local_steps(self) -> Self:
        if self.sync_every > 1 and self.shard_optimizer:
            raise ValueError("with sync_every above 1 each data shard needs all its moments, so drop shard_optimizer")
        return self


class RunConfig(Section):
    model: SerializeAsAny[ModelConfig] = Field(default_factory=lambda: ModelConfig.model_validate({}))
    data: DataConfig = DataConfig()
    optimizer: BaseOptimizerConfig = BaseOptimizerConfig()
    train: BaseTrainConfig = BaseTrainConfig()
    mesh: MeshConfig = MeshConfig()

    @property
    def clip_samples(self) -> int:
        return round(self.data.clip_seconds * self.model.sample_rate)

    @model_validator(mode="after")
    def _check_segment(self) -> Self:
        segment = self.model.segment_length
        if segment is not None and self.clip_samples > segment:
            raise ValueError(
                f"data.clip_seconds={self.data.clip_seconds} exceeds model.segment_seconds="
                f"{self.model.segment_seconds}, the most that this model ever sees at once"
            )
        return self
