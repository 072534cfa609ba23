"""Training a codec, as a task for the loop."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from jax.sharding import Mesh

from codec.config import Config
from codec.convert import native
from codec.errors import CodecError
from codec.training import layout, validation
from codec.training import state as states
from codec.training.chain import Phase
from codec.training.display import Display
from codec.training.health import CodecHealth
from codec.training.inputs import Inputs
from codec.training.logs import Logs
from codec.training.state import Start, TrainState
from codec.training.step import Step


@dataclass(frozen=True)
class CodecTask:
    config: Config
    start: Start | None = None
    fixed_keys = ("model.", "discriminator.windows", "discriminator.filters", "optimizer.name")

    @property
    def float64(self) -> bool:
        return self.config.train.precision == "float64"

    @property
    def phases(self) -> dict[int, str]:
        return {first: phase.value for phase, first in Phase.starts(self.config).items()}

    def mesh(self) -> Mesh:
        return layout.mesh_for(self.config)

    def shapes(self) -> TrainState:
        return states.shapes(self.config)

    def begin(self, inputs: Inputs, display: Display) -> TrainState:
        config, start, settings = self.config, self.start, self.config.discriminator
        if start is None:
            if config.train.freeze != "nothing":
                raise CodecError(f"train.freeze={config.train.freeze} needs trained weights. Give them with --init.")
            display.say("Drawing the first weights and fitting the codebooks.")
        elif start.discriminator or settings.start_step is None:
            display.say(f"Fine-tuning, with {'the imported' if start.discriminator else 'no'} discriminator.")
        else:
            display.say(
                f"Fine-tuning, with a new discriminator that first learns alone for {settings.warmup_steps} steps."
            )
        return states.initial(config, inputs.sampler, start)

    def step(self, mesh: Mesh, number: int) -> Step:
        return Step(self.config, mesh, Phase.at(self.config, number))

    def health(self, skipped: int, warn: Callable[[str], None]) -> CodecHealth:
        return CodecHealth(self.config, skipped, warn)

    def validate(self, state: TrainState, clips: Sequence[np.ndarray], logs: Logs, number: int) -> None:
        validation.validate(states.averaged_model(self.config, state), clips, logs, number)

    def export(self, state: TrainState, number: int, folder: Path) -> None:
        native.save(states.averaged_model(self.config, state), folder / "model")

    def summarise(self, folder: Path, display: Display) -> None:
        bandwidths = self.config.model.bandwidths
        scores = {"si_snr": "SI-SNR in dB (higher is better)", "mel_distance": "mel distance (lower is better)"}
        if validation.show(folder, bandwidths, scores, display):
            display.say(f"Original:       {folder / 'samples' / '0_original.wav'}")
            display.say(f"Reconstruction: {folder / 'samples' / f'0_{bandwidths[-1]:g}kbps.wav'}")
        display.say(f'The model:      codec.load("{folder}")')
