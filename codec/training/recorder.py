"""What is kept of each step, and when: metrics, validation, checkpoints and the exported model."""

import time
from pathlib import Path

import jax

from codec.config import Config
from codec.convert import native
from codec.training.checkpoints import Checkpoints
from codec.training.display import Display
from codec.training.health import Health
from codec.training.inputs import Inputs
from codec.training.logs import METRICS, Logs
from codec.training.state import TrainState, averaged_model
from codec.training.step import Metrics
from codec.training.validation import validate


class Recorder:
    def __init__(
        self,
        config: Config,
        folder: Path,
        checkpoints: Checkpoints,
        inputs: Inputs,
        display: Display,
        done: int,
        state: TrainState,
    ) -> None:
        self._config, self._folder, self._checkpoints, self._display = config, folder, checkpoints, display
        self._logs, self._health = Logs(folder, done), Health(config, int(state.skipped), display.warn)
        self._clips = inputs.validation_clips() if config.train.validate_every else []
        if done:
            # The last command may have died between the checkpoint and the model.
            self._export(state)
        else:
            self._validate(0, state)
        self._logged_step, self._logged_time, self._waited = done, time.monotonic(), 0.0

    def waited(self, seconds: float) -> None:
        self._waited += seconds

    def step(self, number: int, metrics: Metrics) -> None:
        values = {key: float(value) for key, value in jax.device_get(metrics).items()}
        self._health.check(number, values)
        self._display.advance(number, values)
        if self._due(number, self._config.train.log_every):
            seconds = time.monotonic() - self._logged_time
            values |= {
                "train/steps_per_second": (number - self._logged_step) / seconds,
                "train/data_wait": self._waited / seconds,
            }
            self._logs.scalars(METRICS, number, values)
            self._logged_step, self._logged_time, self._waited = number, self._logged_time + seconds, 0.0

    def wants_state(self, number: int) -> bool:
        settings = self._config.train
        return self._due(number, settings.checkpoint_every) or self._due(number, settings.validate_every)

    def state(self, number: int, state: TrainState, stopping: bool) -> None:
        settings = self._config.train
        if self._due(number, settings.validate_every):
            self._validate(number, state)
        if stopping or self._due(number, settings.checkpoint_every):
            self._checkpoints.save(number, state, settings.keep_checkpoints)
            self._export(state)

    def close(self) -> None:
        self._logs.close()

    def _due(self, number: int, every: int) -> bool:
        return every > 0 and (number % every == 0 or number == self._config.train.steps)

    def _validate(self, number: int, state: TrainState) -> None:
        if self._clips:
            validate(averaged_model(self._config, state), self._clips, self._logs, number)

    def _export(self, state: TrainState) -> None:
        native.save(averaged_model(self._config, state), self._folder / "model")
