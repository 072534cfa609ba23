"""The training loop. Every process runs it; process 0 alone writes.

`train` prepares a run, and `_Loop.run` takes its steps. What one step computes is in the task's step, which for a codec
is `training/codec/step.py`.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple

import jax

from codec.errors import CodecError
from codec.runs.folder import TENSORBOARD, Run
from codec.runs.history import Command
from codec.training import finished, startup
from codec.training.layout import compiling, memory
from codec.training.layout.mesh_step import Clips, MeshStep, Metrics, Placed, without_moments
from codec.training.recorder import OnLog, Recorder, due
from codec.training.report import waiting
from codec.training.report.display import Display
from codec.training.report.forecast import Forecast
from codec.training.report.health import DataHealth, PaceHealth
from codec.training.report.profiling import Profiler
from codec.training.startup import Setup
from codec.training.task import Task, Watch
from parallel.mesh import global_batch, local_examples, to_host
from parallel.runtime.job import Job
from parallel.runtime.signals import StopRequest, stop_requests


@dataclass(frozen=True)
class Options:
    """How the caller watches a run and stops it. None of these changes a step."""

    profile: bool = False
    on_log: OnLog | None = None
    stop_requests: Callable[[], AbstractContextManager[StopRequest]] = stop_requests
    """Entered around the steps. Once its request holds a signal, the run saves and stops."""


def train(job: Job, task: Task, run: Run, command: Command, options: Options) -> int:
    """Train or resume. Returns the signal that stopped the run early, or 0."""
    display = Display(quiet=not job.leads)
    with jax.enable_x64(task.float64), waiting.reported(job, display.say), ExitStack() as cleanup:
        setup = startup.prepare(job, task, run, command, display, cleanup)
        if setup.done >= task.config.train.steps:
            finished.revisit(setup)
        elif signal := _Loop(setup, options, cleanup).run():
            return signal
        if job.leads:
            task.summarise(run, display)
    return 0


class _LaunchedStep(NamedTuple):
    number: int
    metrics: Metrics
    """Still on the devices, where they may not be computed yet."""
    seconds_waited: float
    """The time spent waiting for the step's batch."""


class _Loop:
    """The steps of one command. What it opens is closed by `cleanup`."""

    def __init__(self, setup: Setup, options: Options, cleanup: ExitStack) -> None:
        self.setup, self.options, self.cleanup = setup, options, cleanup
        self.job, self.task, self.config, self.display = setup.job, setup.task, setup.task.config, setup.display
        self.steps = range(setup.done + 1, self.config.train.steps + 1)
        self.health = self.task.health(setup.run, int(setup.state.skipped), self.display.warn)
        # Each process reads other clips, so each warns of its own unreadable files.
        sampler, warn = setup.inputs.sampler, (self.display if self.job.leads else Display()).warn
        self.data_health = cleanup.enter_context(closing(DataHealth(sampler.unreadable, warn)))
        self.pace = PaceHealth(sampler, warn)
        self.forecast = Forecast(self.config, setup.mesh.devices.flat[0].platform == "cpu", self.display.say)
        profiled = self.steps if options.profile and self.job.leads else range(0)
        self.profiler = cleanup.enter_context(closing(Profiler(setup.run / TENSORBOARD, profiled, self.display)))
        self.recorder: Recorder | None = None
        """Only process 0 has one, from its first step on."""
        self.unrecorded: _LaunchedStep | None = None
        self.shared_signal = 0
        """The signal that any process had received before the last recorded step."""
        self.stop_announced = False

    def run(self) -> int:
        """Returns the signal that stopped the run before the end of its steps or of their last validation, or 0."""
        job, settings, first, phases = self.job, self.config.train, self.steps.start, self.task.phases
        batches = self._start_loading()
        state: Placed = self.setup.state
        self.setup.state = without_moments(state)
        low_on_memory = memory.is_tight(state)
        with self.options.stop_requests() as stop, self.display.steps(first - 1, settings.steps):
            job.share(stop)
            step = self._compile(first)
            for number in self.steps:
                # Get the batch.
                job.doing("loading data", number)
                asked_at = time.monotonic()
                try:
                    rows = next(batches, None)
                except CodecError:
                    self._save_without_clips(step, state, number - 1)
                    raise
                if rows is None:  # The source hangs, and the run has been asked to stop.
                    self._save_without_clips(step, state, number - 1)
                    return self._finish(number - 1, stop.signal)
                clips = jax.tree.map(lambda x: global_batch(self.setup.mesh, x, settings.batch_size), rows)
                waited = time.monotonic() - asked_at

                # Each phase has a program of its own, which may keep the state on other stages.
                if number > first and number in phases:
                    job.doing("gathering the state", number, long=True)
                    state = step.gather(state)
                    step = self._compile(number)
                if number == first or number in phases:
                    state = self._place_and_prime(step, state, clips, number)
                    memory.return_freed()
                    self.forecast.begin(number, phases)

                # Take the step. The call returns before the devices are done.
                job.doing("computing", number)
                started_at = time.monotonic()
                with self.profiler.step(number):
                    state, metrics = step(state, clips, number, stop.signal)
                self.profiler.after(number, metrics)
                self.pace.check(metrics)
                if number == first or low_on_memory:
                    jax.block_until_ready((state, metrics))
                if number == first:
                    self._start_recording(waited + time.monotonic() - started_at)

                # Log the step before, which keeps the devices busy with this one meanwhile.
                self._record()
                self.unrecorded = _LaunchedStep(number, metrics, waited)

                # Save, validate or stop. Between local steps' syncs there is no one state, so even a signal waits.
                if not step.syncs_after(number):
                    self._announce_stop(step, number, stop)
                    continue
                if step.is_local:
                    self._record()
                # Several processes act only on a signal that a step has told them all about.
                signal = stop.signal if job.alone else self.shared_signal
                saving = due(self.config, number, settings.checkpoint_every) or self.task.keeps(number)
                validating = self._validates_after(step, number)
                if saving or validating or signal:
                    self._record()
                    signal = self.shared_signal or signal
                    if low_on_memory:
                        memory.return_freed()
                    signal = self._save_and_validate(step, state, number, saving, validating, signal)
                if signal:
                    break
            return self._finish(number, signal)

    def _start_loading(self) -> Iterator[Clips]:
        """This process's rows of each step's batch. If a source hangs, a signal ends them in a run that can save."""
        job, examples = self.job, local_examples(self.setup.mesh, self.config.train.batch_size)
        can_always_save = job.alone and self.config.mesh.sync_every == 1
        job.doing(waiting.PREPARING_CLIPS, long=True)
        watch = Watch(self.display.say, job.progress, impatient=lambda: can_always_save and job.signal > 0)
        loading = self.task.batches(self.setup.state, self.setup.inputs, self.steps, examples, watch)
        return self.pace.watch(self.cleanup.enter_context(loading))

    def _compile(self, number: int) -> MeshStep:
        self.job.doing("compiling", number, long=True)
        step = compiling.compiled_step(self.task, self.setup.mesh, number, self.display.say)
        self.job.agree({f"the number of microbatches from step {number} on": step.microbatches})
        self.job.sync(number)
        return step

    def _place_and_prime(self, step: MeshStep, state: Placed, clips: Clips, number: int) -> Placed:
        """Place the state for a new program. If the program has to measure something first, run it once for that."""
        # A first collective fails if a peer is 30 s late, so everybody has a batch and a program before it.
        self.job.doing("placing the state", number, long=True)
        state = step.place(state)
        self.job.sync(number)
        self.job.doing("computing", number, long=True)
        return jax.block_until_ready(step.prime(state, clips, number))

    def _start_recording(self, first_step_seconds: float) -> None:
        self.job.doing("starting the logs and validating", self.setup.done, long=True)
        if self.job.leads:
            recorder = Recorder(self.setup, first_step_seconds, self.options.on_log)
            self.recorder = self.cleanup.enter_context(closing(recorder))
        del self.setup.state
        self.job.sync(self.setup.done)

    def _record(self) -> None:
        """Wait for the metrics of the step that is still unrecorded, if any, and check, show and log them."""
        if self.unrecorded is None:
            return
        (number, metrics, waited), self.unrecorded = self.unrecorded, None
        values = {key: float(value.item()) for key, value in jax.device_get(metrics).items()}
        self.shared_signal = int(values.pop("signal"))
        self.health.check(number, values)
        self.data_health.check()
        self.display.advance(number, values)
        self.forecast.after(number)
        if self.recorder:
            self.recorder.step(number, values, waited)

    def _announce_stop(self, step: MeshStep, number: int, stop: StopRequest) -> None:
        """The next sync may be minutes away, and a run that goes on in silence seems to have missed the signal."""
        if stop.signal and not self.stop_announced:
            sync = next(filter(step.syncs_after, count(number)))
            self.display.say(
                f"Stopping at step {sync}, when the data shards next sync. Ctrl-C now ends the run without saving."
            )
            self.stop_announced = True

    def _validates_after(self, step: MeshStep, number: int) -> bool:
        """Whether a validation is due, or the health checks ask for one. With local steps, processes would disagree."""
        every = self.config.train.validate_every
        alarmed = self.health.alarmed and every > 0 and not step.is_local
        self.health.alarmed = False
        if alarmed:
            self.display.say(f"The mel loss has risen or fewer codes are in use, so step {number} is validated.")
        return alarmed or due(self.config, number, every)

    def _save_and_validate(
        self, step: MeshStep, state: Placed, number: int, saving: bool, validating: bool, signal: int
    ) -> int:
        """Every process helps to gather the state. The others then wait on their hosts while process 0 hands it on.

        Returns `signal`, or one that any process has received meanwhile. The step is then being saved.
        """
        job, recorder = self.job, self.recorder
        if recorder and signal:
            recorder.validator.abandon()
        job.doing("gathering the state", number, long=True)
        whole = step.gather(state)
        on_host: Any = to_host(whole) if recorder else None
        del whole  # Validation may need its place on the device.
        job.doing("saving", number, long=True)
        if recorder and (saving or signal):
            recorder.save(number, on_host)
        job.doing("validating", number, long=True)
        if recorder and validating:
            recorder.validate(number, on_host)
        signal = max(job.exchange(signal or job.signal))
        if recorder and signal:
            recorder.validator.abandon()
            recorder.save(number, on_host)
        return signal

    def _save_without_clips(self, step: MeshStep, state: Placed, number: int) -> None:
        """Keep the steps taken when the next one gets no batch. Other processes would be in that step already."""
        if self.recorder and self.job.alone and step.syncs_after(number):
            self.recorder.validator.abandon()
            self._record()
            self.job.doing("saving", number, long=True)
            self.recorder.save(number, to_host(step.gather(state)))
            self.recorder.wait()

    def _finish(self, number: int, signal: int) -> int:
        """Wait for the background work. Returns the signal that has left work for the next command, or 0."""
        self.job.doing("saving and validating", number, long=True)
        work_is_left = self.recorder and (not self.recorder.wait() or number < self.config.train.steps)
        signal = max(self.job.exchange((signal or self.job.signal) if work_is_left else 0))
        if signal:
            self.display.say(f"Saved step {number}. The same command goes on from there.")
        return signal
