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
    """The audio to train on, as `--data` gives it. An empty list means the bundled sample."""
    weights: tuple[Annotated[float, Field(gt=0, le=1e30)], ...] = ()
    """Each source's relative share of the training clips, in the order of `data.sources`. With an empty list, a
    source's share follows its duration."""
    valid: str | None = None
    """The audio to validate on, as `--valid` gives it. With null, some files are held out of the training sources."""
    valid_share: float = Field(default=0.02, ge=0, le=0.5)
    """The share of each source's files that is held out for validation when `data.valid` is null. At least one file is
    held out, unless the share is 0 or there is only one file."""
    valid_clips: int = Field(default=64, ge=1, le=4096)
    """The largest number of clips that a validation scores. They are spread evenly over the validation files."""
    valid_clip_seconds: float = Field(default=4.0, ge=0.1, le=60)
    """The length of a validation clip in seconds."""
    clip_seconds: float = Field(default=1.0, gt=0, le=60)
    """The length of a training clip in seconds."""
    loudness_lufs: float | None = Field(default=None, ge=-60, le=0)
    """The loudness in LUFS to which each training clip is brought before its random gain. Very quiet clips are then
    drawn again. With null, clips keep their own level."""
    rotate_phase: bool = False
    """If true, the phase of all frequencies in each training clip is turned by one random angle."""
    speed: tuple[Speed, Speed] = (1.0, 1.0)
    """The lowest and the highest speed at which a training clip is played. Each clip gets a random speed in this range,
    which also moves its pitch."""
    flip_sign: bool = False
    """If true, a random half of the training clips have their samples negated."""
    gain_db: tuple[Decibels, Decibels] = (0.0, 0.0)
    """The lowest and the highest gain in dB for a training clip. Each clip gets a random gain in this range, which is
    lowered if the audio would clip."""
    mix: tuple[NonNegativeFloat, NonNegativeFloat] = (0.0, 0.0)
    """The chance that a training clip is the sum of two random clips, and the chance that it is the sum of three."""
    workers: int | None = Field(default=None, ge=0, le=256)
    """The number of worker processes that read clips for each training process. With null it is 4 for each GPU or TPU,
    but no more than the process's share of the cores, and 0 when training on CPUs."""
    threads: int = Field(default=4, ge=1, le=256)
    """The number of threads that read clips in the training process itself, when `data.workers` is 0 or the audio is a
    Python program's arrays."""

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
    """The optimiser, which is `adam` or `muon`. Muon learns faster in short runs."""
    learning_rate: PositiveFloat = 3e-4
    """The learning rate at its peak, before warm-up and decay are applied to it."""
    betas: tuple[Decay, Decay] = (0.5, 0.9)
    """Adam's decay rates for the first and second moments. With Muon they apply to the weights that it leaves to
    Adam."""
    warmup_steps: Count = 0
    """The number of steps over which the learning rate rises linearly to its peak. Each network counts them from its
    own first step."""
    final_share: float = Field(default=1.0, ge=0, le=1)
    """The share of the peak learning rate that a cosine decay reaches at `train.steps`. With 1 there is no cosine
    decay."""
    rate_decay: float = Field(default=1.0, gt=0, le=1)
    """The factor by which each step multiplies the learning rate. With 1 there is no exponential decay."""


class BaseTrainConfig(Section):
    steps: PositiveCount = 400_000
    """The number of steps after which the run ends. Raise it to extend a finished run."""
    batch_size: PositiveCount = 64
    """The number of clips in one step, counted over all devices and processes."""
    seed: int = Field(default=0, ge=0, lt=2**31)
    """The seed for the first weights, the choice of clips and every other random draw."""
    true_float32: bool = False
    """If true, float32 values are multiplied at full precision. Otherwise a GPU uses TF32 and a TPU uses bfloat16,
    which are faster. A new codec's `train.precision` is then `float32` unless it is given."""
    log_every: PositiveCount = 100
    """The number of steps between lines of the run's `metrics.jsonl`."""
    checkpoint_every: PositiveCount = 2000
    """The number of steps between checkpoints."""
    validate_every: Count = 2000
    """The number of steps between validations. With 0 the run never validates."""
    keep_checkpoints: int = Field(default=3, ge=2)
    """The number of checkpoints that a run keeps. The oldest are deleted first."""


class MeshConfig(Section):
    data: PositiveCount | None = None
    """The number of data shards, each of which works on an equal part of the batch. With null it is the number of
    devices divided by `mesh.stages`."""
    stages: PositiveCount = 1
    """The number of pipeline stages, which is the number of devices over which each data shard spreads the model."""
    microbatches: int | None = Field(default=None, ge=1, le=65536)
    """The number of pieces in which a data shard works through its part of the batch. More pieces need less memory, and
    give the same step up to rounding. With null, the number is chosen for the kind of device and its memory."""
    cuts: tuple[str, ...] | None = None
    """The blocks at which the pipeline is cut, under the names that `--dry-run` prints. Each one begins a new stage, or
    a new chunk with the interleaved schedule. With null, the cuts are chosen to balance the work."""
    schedule: Literal["1f1b", "gpipe", "interleaved"] = "1f1b"
    """The order in which pipeline stages work through the microbatches. `1f1b` alternates forward and backward passes,
    and `interleaved` also gives each stage several chunks of the model. `gpipe` holds every microbatch's input, and is
    there for comparison."""
    chunks: PositiveCount | None = None
    """The number of chunks, or separate runs of blocks, on each pipeline stage. With the interleaved schedule, null
    means 2. The other schedules always have 1."""
    shard_optimizer: bool = False
    """If true, each data shard holds and updates only one slice of the optimisers' moments, which saves memory."""
    sync_every: int = Field(default=1, ge=1, le=10_000)
    """The number of steps that data shards take on their own before they average their weights. A value above 1 is for
    slow links between devices, and is the one layout setting that changes the result by more than rounding."""
    timeout_seconds: float = Field(default=600, ge=1, le=1e6)
    """The seconds that a job waits for its processes to join, for a batch or for a step, before it ends. Compiling,
    saving and validating may take ten times as long."""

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
        """A training clip's length as the encoder takes it."""
        return round(self.data.clip_seconds * self.model.sample_rate)

    @property
    def clip_rate(self) -> int:
        """The sample rate at which clips are drawn."""
        return self.model.sample_rate

    @property
    def drawn_samples(self) -> int:
        """A training clip's length at `clip_rate`."""
        return -(-self.clip_samples * self.clip_rate // self.model.sample_rate)

    @model_validator(mode="after")
    def _check_segment(self) -> Self:
        segment = self.model.segment_length
        if segment is not None and self.clip_samples > segment:
            raise ValueError(
                f"data.clip_seconds={self.data.clip_seconds} exceeds model.segment_seconds="
                f"{self.model.segment_seconds}, the most that this model ever sees at once. "
                f"Set data.clip_seconds={self.model.segment_seconds}"
            )
        return self
