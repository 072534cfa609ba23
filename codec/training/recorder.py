"""What is kept of a run: metrics, validation scores, checkpoints and the exported model."""

import time
from collections.abc import Mapping
from pathlib import Path

from codec.config.run import RunConfig
from codec.training.checkpoints import Checkpoints
from codec.training.inputs import Inputs
from codec.training.logs import METRICS, Logs
from codec.training.mesh_step import State
from codec.training.task import Task


def due(config: RunConfig, number: int, every: int) -> bool:
    return every > 0 and (number % every == 0 or number == config.train.steps)


class Recorder:
    def __init__(self, task: Task, folder: Path, inputs: Inputs, done: int, state: State) -> None:
        self._task, self._config, self._folder, self._logs = task, task.config, folder, Logs(folder, done)
        self._clips = inputs.validation_clips() if task.config.train.validate_every else []
        if done:
            # The last command may have died between the checkpoint and the model.
            task.export(state, done, folder)
        else:
            self.validate(0, state)
        self._logged_step, self._logged_time, self._waited = done, time.monotonic(), 0.0

    def step(self, number: int, values: Mapping[str, float], waited: float) -> None:
        self._waited += waited
        if due(self._config, number, self._config.train.log_every):
            seconds = time.monotonic() - self._logged_time
            pace = {
                "train/steps_per_second": (number - self._logged_step) / seconds,
                "train/data_wait": self._waited / seconds,
            }
            self._logs.scalars(METRICS, number, {**values, **pace})
            self._logged_step, self._logged_time, self._waited = number, self._logged_time + seconds, 0.0

    def validate(self, number: int, state: State) -> None:
        if self._clips:
            self._task.validate(state, self._clips, self._logs, number)

    def save(self, number: int, state: State) -> None:
        Checkpoints(self._folder / "checkpoints").save(number, state, self._config.train.keep_checkpoints)
        self._task.export(state, number, self._folder)

    def close(self) -> None:
        self._logs.close()
