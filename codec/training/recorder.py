"""What is kept of a run: its history, metrics, validation scores, checkpoints and models."""

import time
from collections.abc import Callable, Mapping
from typing import Any

from codec import files
from codec.config import differences
from codec.config.run import RunConfig
from codec.runs import history, recordings
from codec.runs.checkpoints import Checkpoints
from codec.runs.folder import CHECKPOINTS, METRICS, VALIDATION
from codec.training.background import Background
from codec.training.logs import Logs
from codec.training.mesh_step import State
from codec.training.startup import Beginning
from codec.training.task import Task

OnLog = Callable[[int, dict[str, float]], object]
"""Takes a step and the metrics that were just logged for it."""


def due(config: RunConfig, number: int, every: int) -> bool:
    return every > 0 and (number % every == 0 or number == config.train.steps)


class Recorder:
    """It is made once the command's first step has been taken, so that a command which takes none writes nothing."""

    def __init__(self, task: Task, beginning: Beginning, first_step_seconds: float, on_log: OnLog | None) -> None:
        run, inputs, done, config = beginning.run, beginning.inputs, beginning.done, task.config
        self._task, self._config, self._run, self._inputs = task, config, run, inputs
        self._on_log = on_log
        self._checkpoints = Checkpoints(run / CHECKPOINTS)

        record = history.prepare(run, config, beginning.command, done)
        counts = {"training": len(inputs.training), "validation": len(inputs.held_out)}
        changes: dict[str, Any] = {
            "from_version": 1 if done and not run.is_marked() else None,
            "config": differences(beginning.earlier, config) if beginning.earlier else None,
            "losses": beginning.loss_changes,
            "data": inputs.changes | counts if inputs.changes or not done else None,
            "damaged_checkpoints": self._checkpoints.set_aside_after(done),
        }
        history.log(run, record, done, {key: value for key, value in changes.items() if value})
        recordings.write(run, inputs.training, inputs.held_out, inputs.earlier)
        history.commit(run, record, config)

        self._logs = Logs(run.path, done)
        self._clips = inputs.validation_clips() if config.train.validate_every else []
        # Apart, so that a checkpoint does not queue behind a validation.
        self._saving, self._validating = Background("saving"), Background("validating")
        if done:
            self._saving.start(task.export, beginning.state, done, run)
        # The last command may have died between this step's checkpoint and its scores.
        scored = any(row["step"] == done for row in files.read_rows(run / VALIDATION))
        if not scored and (done == 0 or due(beginning.earlier or config, done, config.train.validate_every)):
            self.validate(done, beginning.state)
        self._logged_step, self._logged_time, self._waited = done, time.monotonic() - first_step_seconds, 0.0

    def step(self, number: int, values: Mapping[str, float], waited: float) -> None:
        self._saving.check()
        self._validating.check()
        self._waited += waited
        if due(self._config, number, self._config.train.log_every):
            seconds = time.monotonic() - self._logged_time
            pace = {
                "train/steps_per_second": (number - self._logged_step) / seconds,
                "train/data_wait": self._waited / seconds,
                "train/unreadable_files": len(self._inputs.sampler.unreadable),
            }
            metrics = {key: float(value) for key, value in {**values, **pace}.items()}
            self._logs.scalars(METRICS, number, metrics)
            self._logged_step, self._logged_time, self._waited = number, self._logged_time + seconds, 0.0
            if self._on_log is not None:
                self._on_log(number, metrics)

    def validate(self, number: int, state: State) -> None:
        """This and `save` return at once, unless the one before is still under way."""
        if self._clips:
            self._validating.start(self._task.validate, state, self._clips, self._logs, number, self._run)

    def save(self, number: int, state: State) -> None:
        self._saving.start(self._save, number, state)

    def wait(self) -> None:
        self._saving.wait()
        self._validating.wait()

    def close(self) -> None:
        self._saving.close()
        self._validating.close()
        self._logs.close()

    def _save(self, number: int, state: State) -> None:
        self._checkpoints.save(number, state, self._config.train.keep_checkpoints)
        self._task.export(state, number, self._run)
