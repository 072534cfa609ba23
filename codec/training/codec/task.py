"""Training a codec, as a task for the loop."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field

import jax
from jax.sharding import Mesh

from codec.config import Config
from codec.errors import CodecError
from codec.formats import transformers
from codec.losses.objective import OwnLosses, objective_of
from codec.runs import models
from codec.runs.folder import MODEL, SAMPLES, Run
from codec.training import optimizers, validation
from codec.training.codec import contracts, distillation, new_decoder
from codec.training.codec import state as states
from codec.training.codec.local_steps import LocalSteps
from codec.training.codec.phases import Phase
from codec.training.codec.staged_step import StagedStep
from codec.training.codec.state import Start, TrainState
from codec.training.codec.step import Step
from codec.training.codec.stored import StoredClips
from codec.training.inputs import Inputs
from codec.training.layout import memory, meshes
from codec.training.layout.mesh_step import Clips, MeshStep
from codec.training.report import comparison, empty_band
from codec.training.report.display import Display
from codec.training.report.health import CodecHealth, FineTuneHealth
from codec.training.task import Task, Watch
from codec.training.validation import Occasion
from parallel.mesh import DATA, STAGE
from parallel.pipeline.packing import bytes_of
from parallel.replicas import mesh_of_replicas

_KMEANS_FRAMES_A_CODE = 4
_LEARNING = {
    "nothing": "all parts, which changes the tokens (train.freeze=encoder keeps them)",
    "quantizer": "the encoder and the decoder",
    "encoder": "the decoder alone",
}


def build_step(config: Config, mesh: Mesh, phase: Phase, losses: OwnLosses | None = None) -> MeshStep:
    """The step of this phase for the config's layout. One data shard has no other to sync with."""
    kind = StagedStep if mesh.shape[STAGE] > 1 else Step
    if config.mesh.sync_every > 1 and mesh.shape[DATA] > 1:
        return LocalSteps(mesh, kind(config, mesh_of_replicas(mesh), phase, losses))
    return kind(config, mesh, phase, losses)


@dataclass(frozen=True)
class CodecTask(Task[TrainState]):
    config: Config
    start: Start | None = None
    losses: OwnLosses = field(default_factory=dict)
    _baseline: validation.Baseline = field(default_factory=validation.Baseline, init=False, compare=False)
    fixed_keys = (
        "model.",
        "discriminator.windows",
        "discriminator.filters",
        "discriminator.extra",
        "optimizer.name",
        "distillation.teacher",
    )

    def __post_init__(self) -> None:
        objective_of(self.config, self.losses)  # A loss that cannot work is refused before anything is written.

    @property
    def float64(self) -> bool:
        return self.config.train.precision == "float64"

    @property
    def phases(self) -> dict[int, str]:
        return {first: phase.value for phase, first in Phase.starts(self.config).items()}

    @property
    def _starts_trained(self) -> bool:
        """Whether step 0 is a usable model, which later steps are compared with."""
        return self.start is not None and not self.start.replaced

    @property
    def _adversarial_only(self) -> bool:
        return not objective_of(self.config, self.losses).in_use(adversarial=False)

    @property
    def _discriminator_in_words(self) -> str:
        settings = self.config.discriminator
        if settings.start_step is None:
            return "no discriminator"
        if settings.start_step > self.config.train.steps:
            return f"no discriminator before step {settings.start_step:,}"
        if self.start and self.start.discriminator:
            return "the imported discriminator"
        alone = f"{settings.warmup_steps:,} steps, from step {settings.start_step:,}"
        return f"a new discriminator that first learns alone for {alone}"

    def introduce(self, display: Display) -> None:
        contracts.check(self.config, objective_of(self.config, self.losses), display.warn)
        optimizers.check_decayed_blocks(self.config, self.shapes().generator, self.shapes().discriminator)
        model, frames = self.config.model, self.config.quantizer.kmeans_frames
        weights = sum(leaf.size for leaf in jax.tree.leaves(self.shapes().generator))
        codes = sum(leaf.size for leaf in jax.tree.leaves(self.shapes().average.codebook))
        display.say(f"Audio: {model.describe_audio()}, at {model.describe_bandwidths()} kbps.")
        # Codebooks that the optimiser trains are among the parameters.
        sizes = f"{weights:,} parameters" + (f" and {codes:,} codebook values" if codes else "")
        display.say(f"Model: {sizes} ({4 * (weights + codes) / 1e6:.1f} MB).")
        if self.config.train.precision == "bfloat16":
            display.say("Convolutions and LSTMs train in bfloat16 (train.precision).")
        if obstacle := transformers.obstacle(model):
            display.say(f"If you later export it with `codec convert`: {obstacle}")
        if teacher := distillation.teacher(self.config):
            display.say(f"The first codebook learns layer {teacher.layers} of {self.config.distillation.teacher}.")
        if self._adversarial_only:
            display.say(
                "The losses are adversarial only, so validation's scores may worsen while the sound improves. "
                "Choose a model by listening; train.keep_every keeps some."
            )
        if (used := model.codebooks_at(model.bandwidths[-1])) < model.codebooks:
            # With --init the number of codebooks is the model's.
            fewer = f", or set model.codebooks={used}" if self.start is None else ""
            display.warn(
                f"the highest bandwidth uses {used} of the {model.codebooks} codebooks, so the others are never "
                f"trained or used. Add {model.kbps(model.codebooks):g} to model.bandwidths{fewer}."
            )
        if (
            self.start is None
            and states.fits_quantizer(self.config)
            and frames < _KMEANS_FRAMES_A_CODE * model.codebook_size
        ):
            display.warn(
                f"quantizer.kmeans_frames={frames} is too few for {model.codebook_size:,} codes: many will start as "
                f"copies of one another. Use at least {_KMEANS_FRAMES_A_CODE * model.codebook_size}."
            )

    def needs(self) -> list[memory.Need]:
        model, frames = self.config.model, self.config.quantizer.kmeans_frames
        latents, distances = frames * model.latent_dim * 4, frames * model.codebook_size * 4
        kmeans = memory.Need(f"k-means on {frames:,} frames", "quantizer.kmeans_frames", 2 * latents + distances)
        shapes, keys = self.shapes(), model.size_keys
        if bytes_of(shapes.discriminator) > bytes_of(shapes.generator):
            keys = "discriminator.filters, or the sizes in discriminator.extra"
        needs = memory.of_state_and_batch(self.config, shapes, keys, self.config.mesh.stages)
        return [*needs, kmeans] if states.fits_quantizer(self.config) else needs

    def mesh(self) -> Mesh:
        return meshes.mesh_for(self.config)

    def shapes(self) -> TrainState:
        return states.shapes(self.config, tuple(self.losses))

    def begin(self, inputs: Inputs, display: Display) -> TrainState:
        config, start = self.config, self.start
        if start is None:
            if config.train.freeze != "nothing":
                raise CodecError(f"train.freeze={config.train.freeze} needs trained weights. Give them with --init.")
            fitting = " and fitting the codebooks" if states.fits_quantizer(config) else ""
            display.say(f"Drawing the first weights{fitting}.")
        elif start.replaced:
            display.say(f"Training a new decoder, with {self._discriminator_in_words}.")
            display.say(new_decoder.comparison(start.replaced, config.model))
        else:
            display.say(f"Fine-tuning {_LEARNING[config.train.freeze]}, with {self._discriminator_in_words}.")
        if config.model.output_rate > config.model.sample_rate or (start and start.replaced):
            empty_band.check(config.model, inputs.training, display.warn)
        return states.initial(config, inputs.sampler, start, tuple(self.losses))

    def batches(
        self, state: TrainState, inputs: Inputs, steps: range, examples: Sequence[int], watch: Watch
    ) -> AbstractContextManager[Iterator[Clips]]:
        if not self.config.stores_clips:
            return super().batches(state, inputs, steps, examples, watch)
        model = states.averaged_model(self.config, state)
        return nullcontext(StoredClips(self.config, model, inputs, examples, watch.say, watch.alive).batches(steps))

    def for_checkpoint(self, state: TrainState) -> TrainState:
        unused = self.config.discriminator.start_step is None and state.discriminator_optimizer[0].count == 0
        return state._replace(discriminator={}, discriminator_optimizer=()) if unused else state

    def from_checkpoint(self, state: TrainState) -> TrainState:
        state = states.frozen_at_the_average(self.config, state)
        left_out = not any(leaf.any() for leaf in jax.tree.leaves(state.discriminator))
        if left_out and self.config.discriminator.start_step is not None:
            return states.with_first_discriminator(self.config, state)
        return state

    def step(self, mesh: Mesh, number: int) -> MeshStep:
        return build_step(self.config, mesh, Phase.at(self.config, number), self.losses)

    def health(self, run: Run, skipped: int, warn: Callable[[str], None]) -> CodecHealth:
        fine_tuning = self._starts_trained or (run.steps() and models.kept_start(run))
        return (FineTuneHealth if fine_tuning else CodecHealth)(self.config, skipped, warn)

    def validate(self, state: TrainState, occasion: Occasion) -> Callable[[], None]:
        limit = self.config.train.stop_if_worse_by if occasion.step < self.config.train.steps else None
        return validation.validate(states.averaged_model(self.config, state), occasion, self._baseline, limit)

    def keep_start(self, state: TrainState, run: Run) -> None:
        if self._starts_trained and self.config.train.validate_every:
            models.keep_start(run, states.averaged_model(self.config, state))

    def keeps(self, number: int) -> bool:
        return self.config.train.keep_every > 0 and number % self.config.train.keep_every == 0

    def export(self, state: TrainState, number: int, run: Run) -> None:
        model = states.averaged_model(self.config, state)
        if self.keeps(number):
            models.keep(run, model, number)
        models.save(model, number, run / MODEL)
        models.write_cards(run, model, number)

    def is_exported(self, state: TrainState, number: int, run: Run) -> bool:
        newest = models.saved_in(run / MODEL)
        return newest.step >= number if newest else (run / MODEL).exists()

    def summarise(self, run: Run, display: Display) -> None:
        model = self.config.model
        scores = {"si_snr": "SI-SNR in dB (higher is better)", "mel_distance": "mel distance (lower is better)"}
        if verdict := comparison.verdict(run):
            scores["same_tokens"] = "tokens unchanged"
        if validation.show(run, model, scores, display):
            display.say(f"Original:       {run / SAMPLES / '0_original.wav'}")
            display.say(f"Reconstruction: {run / SAMPLES / f'0_{model.bandwidths[-1]:g}kbps.wav'}")
        display.say(f'The model:      codec.load("{run}")')
        # `RUN@best` has the lowest mel distance, which is no reason to prefer it if no loss asks for that.
        if (best := models.best_step(run)) not in (None, *run.steps()[-1:]) and not self._adversarial_only:
            display.say(f'The best:       codec.load("{run}@best"), which is step {best}')
        if verdict:
            display.say(verdict)
