"""What is kept of a run: its history, metrics, validation scores, checkpoints and models."""

import math
import time
from collections.abc import Callable, Mapping
from typing import Any

from codec import files
from codec.config import differences
from codec.config.run import RunConfig
from codec.runs import history, used_recordings
from codec.runs.checkpoints import Checkpoints
from codec.runs.folder import CHECKPOINTS, METRICS, VALIDATION
from codec.training.background import Background
from codec.training.layout import memory
from codec.training.layout.mesh_step import State
from codec.training.report.logs import Logs
from codec.training.startup import Setup
from codec.training.validator import Validator

OnLog = Callable[[int, dict[str, float]], object]
"""Takes a step and the metrics that were just logged for it, with its validation scores if it has any."""


def due(config: RunConfig, number: int, every: int) -> bool:
    """Whether work that is done `every` so many steps, and after the last, follows step `number`. 0 means never."""
    return every > 0 and (number % every == 0 or number == config.train.steps)


class Recorder:
    """Writes a run's folder as training goes on.

    It is made once the command's first step has been taken, so that a command which takes none writes nothing.
    """

    def __init__(self, setup: Setup, first_step_seconds: float, on_log: OnLog | None) -> None:
        task, run, done = setup.task, setup.run, setup.done
        self._task, self._config, self._run, self._on_log = task, task.config, run, on_log
        self._unreadable = setup.inputs.sampler.unreadable
        self._checkpoints = Checkpoints(run / CHECKPOINTS)
        self._write_history(setup)

        self._logs = Logs(run.path, done)
        self.validator = Validator(setup, self._logs)
        self._saving = Background("saving")
        self._saved_step = done
        self._low_on_memory = memory.is_tight(task.shapes())
        if done:
            self._saving.start(task.export, setup.state, done, run)
        else:
            task.keep_start(setup.state, run)
        self._wait_if_low_on_memory()
        self.validator.start_missed()
        self._wait_if_low_on_memory()

        self._logged_step = done
        self._logged_at = time.monotonic() - first_step_seconds
        self._seconds_waited = 0.0
        self._metrics: dict[str, float] = {}
        """The latest step's metrics."""

    def step(self, number: int, values: Mapping[str, float], seconds_waited: float) -> None:
        """Take a step's metrics and its wait for data, and log them if that is due. Raises a background job's error."""
        self._saving.check()
        self.validator.check()
        self._seconds_waited += seconds_waited
        self._metrics = dict(values)
        if due(self._config, number, self._config.train.log_every):
            self._log(number)
            if self._on_log and not due(self._config, number, self._config.train.validate_every):
                self._on_log(number, self._metrics)

    def validate(self, number: int, state: State) -> None:
        """Start validating the latest step. `on_log` gets the scores with that step's metrics, so it waits for them."""
        if number > self._logged_step:
            self._log(number)
        self.validator.start(number, state)
        self._wait_if_low_on_memory()
        if self._on_log:
            self.validator.wait()
            row = next((row for row in files.read_rows(self._run / VALIDATION) if row["step"] == number), {})
            scores = {key: math.nan if value is None else value for key, value in row.items() if key != "step"}
            self._on_log(number, self._metrics | scores)

    def _log(self, number: int) -> None:
        now = time.monotonic()
        seconds = now - self._logged_at
        self._metrics |= {
            "train/steps_per_second": (number - self._logged_step) / seconds,
            "train/data_wait": self._seconds_waited / seconds,
            "train/unreadable_files": float(len(self._unreadable)),
        }
        self._logs.scalars(METRICS, number, self._metrics)
        self._logged_step = number
        self._logged_at = now
        self._seconds_waited = 0.0

    def save(self, number: int, state: State) -> None:
        """Start writing a step's checkpoint and model in the background, once, after waiting for the save before."""
        if number > self._saved_step:
            self._saved_step = number
            self._saving.start(self._save, number, state)
            self._wait_if_low_on_memory()

    def wait(self) -> bool:
        """Wait for the background work. Returns whether the last validation ran to its end."""
        self._saving.wait()
        return self.validator.wait()

    def close(self) -> None:
        self.validator.close()
        self._saving.close()
        self._logs.close()

    def _wait_if_low_on_memory(self) -> None:
        if self._low_on_memory:
            self.wait()
            memory.return_freed()

    def _write_history(self, setup: Setup) -> None:
        """Log what this command changes in the run, and store its config and its recordings."""
        run, inputs, done = setup.run, setup.inputs, setup.done
        record = history.prepare(run, self._config, setup.command, done)
        counts = {"training": len(inputs.training), "validation": len(inputs.held_out)}
        changes: dict[str, Any] = {
            "from_version": 1 if done and not run.is_marked() else None,
            "config": differences(setup.earlier, self._config) if setup.earlier else None,
            "losses": setup.loss_changes,
            "data": inputs.changes | counts if inputs.changes or not done else None,
            "damaged_checkpoints": self._checkpoints.set_aside_after(done),
        }
        history.log(run, record, done, {key: value for key, value in changes.items() if value})
        used_recordings.write(run, inputs.training, inputs.held_out, inputs.earlier)
        history.commit(run, record, self._config)

    def _save(self, number: int, state: State) -> None:
        self._checkpoints.save(number, self._task.for_checkpoint(state), self._config.train.keep_checkpoints)
        self._task.export(state, number, self._run)
