"""The training loop. Every process runs it; process 0 alone writes."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import dataclass
from functools import cache
from itertools import count
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from codec import files
from codec.config import differences
from codec.errors import CodecError
from codec.runs.folder import TENSORBOARD, Run
from codec.runs.history import Command, describe_loss_change
from codec.training import startup
from codec.training.layout import compiling, memory, meshes, notes
from codec.training.layout.mesh_step import MeshStep, Metrics, State, without_moments
from codec.training.recorder import OnLog, Recorder, due
from codec.training.report import waiting
from codec.training.report.display import Display
from codec.training.report.forecast import Forecast
from codec.training.report.health import DataHealth, Health, PaceHealth
from codec.training.report.logs import Logs
from codec.training.report.profiling import Profiler
from codec.training.startup import Beginning
from codec.training.task import Task
from codec.training.validator import Validator, missed_step
from parallel.mesh import global_batch, local_examples, to_host
from parallel.runtime.job import Job
from parallel.runtime.signals import StopRequest, stop_requests

_SAME_MODEL_KEYS = (
    *("train.steps", "train.log_every", "train.checkpoint_every", "train.validate_every", "train.keep_"),
    "train.stop_if_worse_by",
    *("data.sources", "data.valid", "data.workers", "data.threads", "mesh."),
)
"""How the keys start that do not change the steps so far. The data may have moved, so its recordings are compared."""


@dataclass(frozen=True)
class Options:
    """How the caller watches a run and stops it. None of these changes a step."""

    profile: bool = False
    on_log: OnLog | None = None
    stop_requests: Callable[[], AbstractContextManager[StopRequest]] = stop_requests
    """Entered around the steps. Once its request holds a signal, the run saves and stops."""


def train(job: Job, task: Task, run: Run, command: Command, options: Options) -> int:
    """Train or resume. Returns the signal that stopped the run early, or 0."""
    config = task.config
    with ExitStack() as cleanup:

        @cache
        def lock() -> None:
            """Make this process the run's only writer until training ends. Further calls do nothing."""
            cleanup.enter_context(files.locked(run.path))

        cleanup.enter_context(jax.enable_x64(task.float64))
        display = Display(quiet=not job.leads)
        cleanup.enter_context(waiting.told(job, display.say))
        job.agree(startup.setup_facts(config) | {"the added losses": str(dict(command.losses or {}))})
        task.introduce(display)
        memory.check([*task.needs(), memory.of_activations(config)])
        mesh = task.mesh()
        notes.show(config, mesh, display)
        if advice := meshes.idle_gpu_advice():
            display.warn(advice)

        beginning = startup.begin(job, task, run, command, display, lock)
        steps = range(beginning.done + 1, config.train.steps + 1)
        signal = 0
        if steps:
            if job.leads:
                lock()
            sampler = beginning.inputs.sampler
            health = task.health(run, int(beginning.state.skipped), display.warn)
            # Each process reads other clips, so each warns of its own unreadable files.
            own_display = display if job.leads else Display()
            data_health = cleanup.enter_context(closing(DataHealth(sampler.unreadable, own_display.warn)))
            pace = PaceHealth(sampler, own_display.warn)
            examples = local_examples(mesh, config.train.batch_size)
            can_always_save = job.alone and config.mesh.sync_every == 1
            batches = cleanup.enter_context(
                sampler.batches(steps, examples, lambda: can_always_save and job.signal > 0)
            )
            profiler = None
            if options.profile and job.leads:
                profiler = cleanup.enter_context(closing(Profiler(run / TENSORBOARD, steps, display)))
            forecast = Forecast(config, mesh.devices.flat[0].platform == "cpu", display.say)
            loop = _Loop(task, mesh, job, display, health, data_health, pace, forecast, profiler, options, cleanup)
            signal = loop.run(beginning, steps, pace.watch(batches))
        else:
            _refuse_changes(task, beginning)
            if job.leads:
                _leave_finished(job, task, beginning, display, lock)
        if job.leads and not signal:
            task.summarise(run, display)
    return signal


def _refuse_changes(task: Task, beginning: Beginning) -> None:
    """With no step left, a command that asks for another model would be given the old one."""
    changed = differences(beginning.earlier or task.config, task.config)
    changes = [
        f"{key} {old} -> {new}"
        for key, (old, new) in changed.items()
        if key == "mesh.sync_every" or not key.startswith(_SAME_MODEL_KEYS)
    ]
    changes += [describe_loss_change(name, *weights) for name, weights in beginning.loss_changes.items()]
    changes += [
        f"{count:,} recordings {kind.replace('_', ' ')}" for kind, count in beginning.inputs.changes.items() if count
    ]
    if changes:
        raise CodecError(
            f"{beginning.run} is already at step {beginning.done}, so no step is left to take with these changes: "
            f"{'; '.join(changes)}. Choose another --out for a new run, or raise train.steps to go on with them."
        )


def _leave_finished(job: Job, task: Task, beginning: Beginning, display: Display, lock: Callable[[], None]) -> None:
    """Say that no step is left, and export or validate the model if the last command ended before it could."""
    ignored = [*differences(beginning.earlier or task.config, task.config)]
    unapplied = f", so nothing was changed ({', '.join(ignored)})" if ignored else ""
    display.say(f"The run is already at step {beginning.done}{unapplied}. Raise train.steps to go on.")
    if not task.is_exported(beginning.state, beginning.done, beginning.run):
        lock()
        task.export(beginning.state, beginning.done, beginning.run)
    earlier = beginning.earlier or task.config
    same_clips = not beginning.inputs.changes and earlier.data == task.config.data
    if same_clips and missed_step(beginning.run, earlier, beginning.done) is not None:
        lock()
        job.doing("validating", beginning.done, long=True)
        with (
            closing(Logs(beginning.run.path, beginning.done)) as logs,
            closing(Validator(task, beginning, logs, job, display)) as validator,
        ):
            validator.make_up(beginning)
            validator.wait()


class _TakenStep(NamedTuple):
    number: int
    metrics: Metrics
    """Still on the devices, where they may not be computed yet."""
    seconds_waited: float
    """The time spent waiting for the step's batch."""


@dataclass
class _Loop:
    task: Task
    mesh: Mesh
    job: Job
    display: Display
    health: Health
    data_health: DataHealth
    pace: PaceHealth
    forecast: Forecast
    profiler: Profiler | None
    options: Options
    cleanup: ExitStack
    recorder: Recorder | None = None
    """Only process 0 has one, from its first step on."""
    stop_announced: bool = False

    def run(self, beginning: Beginning, steps: range, batches: Iterator[np.ndarray]) -> int:
        """Take `steps`. Returns the signal that stopped the run before their end or their last validation's, or 0."""
        config, job = self.task.config, self.job
        settings = config.train
        phases = self.task.phases
        state, beginning.state = beginning.state, without_moments(beginning.state)
        tight = memory.is_tight(state)
        unrecorded: _TakenStep | None = None
        with self.options.stop_requests() as stop, self.display.steps(steps.start - 1, settings.steps):
            job.share(stop)
            step = self._compile(steps.start)
            for number in steps:
                job.doing("loading data", number)
                asked_at = time.monotonic()
                try:
                    clips = next(batches, None)
                except CodecError:
                    self._save_without_clips(step, state, number - 1, unrecorded)
                    raise
                if clips is None:  # The source hangs, and the run has been asked to stop.
                    number, signal = number - 1, stop.signal
                    self._save_without_clips(step, state, number, unrecorded)
                    break
                audio = global_batch(self.mesh, clips, settings.batch_size)
                waited = time.monotonic() - asked_at

                if number > steps.start and number in phases:  # The next program may keep the state on other stages.
                    job.doing("gathering the state", number, long=True)
                    state = step.gather(state)
                    step = self._compile(number)
                if number == steps.start or number in phases:
                    state = self._prime(step, state, audio, number)
                    memory.return_freed()
                    self.forecast.begin(number, phases)

                job.doing("computing", number)
                started_at = time.monotonic()
                state, metrics = self._take(step, state, audio, number, stop.signal)
                self.pace.check(metrics)
                if number == steps.start or tight:
                    jax.block_until_ready((state, metrics))
                if number == steps.start:
                    self._start_recording(beginning, waited + time.monotonic() - started_at)

                # Reading the metrics of the step before, and not this one's, keeps the devices busy meanwhile.
                shared_signal = self._record(unrecorded)
                unrecorded = _TakenStep(number, metrics, waited)
                # Several processes act only on the signal that a step has told them all about.
                signal = stop.signal if job.alone else shared_signal
                if not step.meets_after(number):
                    if stop.signal:
                        self._announce_stop(step, number)
                    continue  # There is no one state to save, so even a signal waits.
                if step.is_local:
                    signal = self._record(unrecorded) or signal
                    unrecorded = None

                saving = bool(signal) or due(config, number, settings.checkpoint_every) or self.task.keeps(number)
                validating = self._validates_after(step, number)
                if saving or validating:
                    signal = self._record(unrecorded) or signal
                    unrecorded = None
                    if tight:
                        memory.return_freed()
                    signal = self._save_and_validate(step, state, number, saving, validating, signal)
                if signal:
                    break
            signal = self._finish(number, signal)
            if signal:
                self.display.say(f"Saved step {number}. The same command goes on from there.")
        return signal

    def _validates_after(self, step: MeshStep, number: int) -> bool:
        """An alarm counts only if all processes raise it alike. With local steps, each has metrics of its own."""
        every = self.task.config.train.validate_every
        alarmed, self.health.alarmed = self.health.alarmed and every > 0 and not step.is_local, False
        if alarmed:
            self.display.say(f"The mel loss has risen or fewer codes are in use, so step {number} is validated.")
        return alarmed or due(self.task.config, number, every)

    def _announce_stop(self, step: MeshStep, number: int) -> None:
        """The next meeting may be minutes away, and a run that goes on in silence seems to have missed the signal."""
        if not self.stop_announced:
            meeting = next(filter(step.meets_after, count(number)))
            self.display.say(
                f"Stopping at step {meeting}, when the data shards next meet. Ctrl-C now ends the run without saving."
            )
            self.stop_announced = True

    def _take(self, step: MeshStep, state: State, audio: jax.Array, number: int, signal: int) -> tuple[State, Metrics]:
        if self.profiler is None:
            return step(state, audio, number, signal)
        self.profiler.before(number)
        with jax.profiler.StepTraceAnnotation("train", step_num=number):
            result = step(state, audio, number, signal)
        self.profiler.after(number, result)
        return result

    def _compile(self, number: int) -> MeshStep:
        self.job.doing("compiling", number, long=True)
        step = compiling.compiled_step(self.task, self.mesh, number, self.display.say)
        self.job.agree({f"the number of microbatches from step {number} on": step.microbatches})
        self.job.meet(number)
        return step

    def _prime(self, step: MeshStep, state: State, audio: jax.Array, number: int) -> State:
        """Place the state for a new program. If the program has to measure something first, run it once for that."""
        # A first collective fails if a peer is 30 s late, so everybody has a batch and a program before it.
        self.job.doing("placing the state", number, long=True)
        state = step.place(state)
        self.job.meet(number)
        self.job.doing("computing", number, long=True)
        return jax.block_until_ready(step.prime(state, audio, number))

    def _start_recording(self, beginning: Beginning, first_step_seconds: float) -> None:
        self.job.doing("starting the logs and validating", beginning.done, long=True)
        if self.job.leads:
            recorder = Recorder(self.task, beginning, self.job, self.display, first_step_seconds, self.options.on_log)
            self.recorder = self.cleanup.enter_context(closing(recorder))
        beginning.state = None
        self.job.meet(beginning.done)

    def _record(self, taken: _TakenStep | None) -> int:
        """Check, show and log a step's metrics. Returns the signal that any process had received before that step."""
        if taken is None:
            return 0
        number, metrics, waited = taken
        values = {key: float(value.item()) for key, value in jax.device_get(metrics).items()}
        signal = int(values.pop("signal"))
        self.health.check(number, values)
        self.data_health.check()
        self.display.advance(number, values)
        self.forecast.after(number)
        if self.recorder:
            self.recorder.step(number, values, waited)
        return signal

    def _save_and_validate(
        self, step: MeshStep, state: State, number: int, saving: bool, validating: bool, signal: int
    ) -> int:
        """Every process helps to gather the state. The others then wait on their hosts while process 0 hands it on.

        Returns `signal`, or one that any process has received meanwhile. The step is then being saved.
        """
        job, recorder = self.job, self.recorder
        if recorder and signal:
            recorder.validator.abandon()
        job.doing("gathering the state", number, long=True)
        whole = step.gather(state)
        host = to_host(whole) if recorder else None
        del whole  # Validation may need its place on the device.
        job.doing("saving", number, long=True)
        if recorder and (saving or signal):
            recorder.save(number, host)
        job.doing("validating", number, long=True)
        if recorder and validating:
            recorder.validate(number, host)
        signal = max(job.exchange(signal or job.signal))
        if recorder and signal:
            recorder.validator.abandon()
            recorder.save(number, host)
        return signal

    def _save_without_clips(self, step: MeshStep, state: State, number: int, unrecorded: _TakenStep | None) -> None:
        """Keep the steps taken when the next one gets no batch. Other processes would be in that step already."""
        if self.recorder and self.job.alone and step.meets_after(number):
            self.recorder.validator.abandon()
            self._record(unrecorded)
            self.job.doing("saving", number, long=True)
            self.recorder.save(number, to_host(step.gather(state)))
            self.recorder.wait()

    def _finish(self, number: int, signal: int) -> int:
        """Wait for the background work. Returns the signal that has left work for the next command, or 0."""
        self.job.doing("saving and validating", number, long=True)
        work_is_left = False
        if self.recorder:
            work_is_left = not self.recorder.wait() or number < self.task.config.train.steps
        return max(self.job.exchange((signal or self.job.signal) if work_is_left else 0))
