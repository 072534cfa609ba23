"""When and where a validation runs, and how it gives way to a request to stop.

A validation has two parts: running the networks, and scoring what they gave. The second goes on beside the steps. On a
CPU the first does too. On an accelerator it runs between two steps, in the thread that launches them, so that it has
the memory of a step's activations to itself and no collective is under way.
"""

import threading
from collections.abc import Callable
from contextlib import suppress

import jax

from codec import files
from codec.config.run import RunConfig
from codec.inference.engine import is_accelerated
from codec.runs.checkpoints import Checkpoints, Damaged
from codec.runs.folder import CHECKPOINTS, VALIDATION, Run
from codec.training.background import Background
from codec.training.layout.mesh_step import State, without_moments
from codec.training.report.logs import Logs
from codec.training.startup import Setup
from codec.training.validation import Occasion


class _Abandoned(Exception):
    pass


def missed_step(run: Run, config: RunConfig, done: int) -> int | None:
    """The last step up to `done` after which a validation was due, unless it or a later step has scores."""
    every = config.train.validate_every
    if not every:
        return None
    latest = done if done == config.train.steps else done - done % every
    scored = (row["step"] for row in files.read_rows(run / VALIDATION, ["step"]))
    return None if any(latest <= step <= done for step in scored) else latest


class Validator:
    """Runs process 0's validations, one at a time."""

    def __init__(self, setup: Setup, logs: Logs) -> None:
        self._setup, self._logs = setup, logs
        self._clips = setup.inputs.validation_clips() if setup.task.config.train.validate_every else []
        self._background = Background("validating")
        self._abandoning = threading.Event()
        self._complete = True

    def start(self, number: int, state: State) -> None:
        """Validate a state that is on the host, after waiting for the validation before."""
        if not self._clips:
            return
        state = without_moments(state)
        self._background.wait()
        self._complete = False
        occasion = Occasion(number, self._clips, self._setup.run, self._logs, self._check_stop, self._setup.display.say)

        def run_networks() -> Callable[[], None]:
            self._check_stop()
            with jax.enable_x64(False):  # Users' models compute in float32, whatever the steps do.
                return self._setup.task.validate(state, occasion)

        if is_accelerated():
            with suppress(_Abandoned):
                score = run_networks()
                self._background.start(self._finish, score)
        else:
            self._background.start(self._finish, lambda: run_networks()())

    def start_missed(self) -> None:
        """Start the validation that the last command did not finish, or a new run's first.

        If the step in question has no checkpoint, the step that the run resumes from takes its place.
        """
        setup = self._setup
        missed = missed_step(setup.run, setup.earlier or setup.task.config, setup.done)
        if missed is None:
            return
        if missed < setup.done and missed in setup.run.steps():
            with suppress(Damaged):
                restored = Checkpoints(setup.run / CHECKPOINTS).read_newest(setup.task.shapes(), up_to=missed)
                if restored and restored[0] == missed:
                    return self.start(*restored)
        self.start(setup.done, setup.state)

    def check(self) -> None:
        """Raise the error of a validation that has failed."""
        self._background.check()

    def abandon(self) -> None:
        """End the present validation at its next batch of clips, and start no other."""
        self._abandoning.set()

    def wait(self) -> bool:
        """Returns whether the last validation ran to its end."""
        self._background.wait()
        return self._complete

    def close(self) -> None:
        self.abandon()
        self._background.close()

    def _check_stop(self) -> None:
        if self._abandoning.is_set() or self._setup.job.signal:
            raise _Abandoned
        self._setup.job.progress()

    def _finish(self, work: Callable[[], None]) -> None:
        with suppress(_Abandoned):
            work()
            self._complete = True
