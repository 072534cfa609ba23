"""The training loop. Every process runs it; process 0 alone writes."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

import jax
import numpy as np
from jax.sharding import Mesh

from codec import files
from codec.training import layout, startup
from codec.training.display import Display
from codec.training.health import Health
from codec.training.inputs import Inputs
from codec.training.mesh_step import MeshStep, Metrics, State
from codec.training.recorder import Recorder, due
from codec.training.task import Task
from parallel.job import Job
from parallel.mesh import global_batch, local_examples, to_host
from parallel.signals import stop_requests


def train(job: Job, task: Task, folder: Path) -> int:
    """Train or resume. Returns the signal that stopped the run early, or 0."""
    config = task.config
    with ExitStack() as stack:
        enter = stack.enter_context
        enter(jax.enable_x64(task.float64))
        display = Display(quiet=not job.leads)
        job.agree(startup.setup_facts(config))
        mesh = task.mesh()
        if advice := layout.idle_gpu_advice():
            display.warn(advice)

        job.doing("indexing the data", long=True)
        inputs = Inputs(config, display)
        job.agree({"the training data": inputs.fingerprint()})
        if job.leads:
            enter(files.locked(folder))
        done, state = startup.first_state(job, task, folder, inputs, display)

        job.doing("validating", done, long=True)
        recorder = enter(closing(Recorder(task, folder, inputs, done, state))) if job.leads else None
        job.meet(done)
        steps = range(done + 1, config.train.steps + 1)
        if not steps:
            display.say(f"The run is already at step {done}. Raise train.steps to go on.")
        batches = enter(inputs.sampler.batches(steps, local_examples(mesh, config.train.batch_size)))
        health = task.health(int(state.skipped), display.warn)
        signal = _Loop(task, mesh, job, display, health, recorder).run(state, steps, batches)
        if job.leads and not signal:
            task.summarise(folder, display)
    return signal


@dataclass
class _Loop:
    task: Task
    mesh: Mesh
    job: Job
    display: Display
    health: Health
    recorder: Recorder | None

    def run(self, state: State, steps: range, batches: Iterator[np.ndarray]) -> int:
        config, job, settings = self.task.config, self.job, self.task.config.train
        phases = self.task.phases
        step: MeshStep | None = None
        pending: tuple[int, Metrics, float] | None = None
        with stop_requests() as stop, self.display.steps(steps.start - 1, settings.steps):
            for number in steps:
                job.doing("loading data", number)
                asked = time.monotonic()
                audio = global_batch(self.mesh, next(batches), settings.batch_size)
                waited = time.monotonic() - asked
                if step is None or number in phases:
                    step, state = self._prepare(state, audio, number)
                job.doing("computing", number)
                state, metrics = step(state, audio, number, stop.signal)
                # Reading the step before, and not this one, keeps the devices busy while the host works.
                signal = self._record(*pending) if pending else 0
                pending = number, metrics, waited
                # Several processes act only on the signal that a step has told them all about.
                signal = stop.signal if job.alone else signal
                saving = bool(signal) or due(config, number, settings.checkpoint_every)
                if saving or due(config, number, settings.validate_every):
                    signal, pending = self._record(*pending) or signal, None
                    self._keep(step, state, number, saving or bool(signal))
                if signal and number < settings.steps:
                    self.display.say(f"Saved step {number}. The same command goes on from there.")
                    return signal
        return 0

    def _prepare(self, state: State, audio: jax.Array, number: int) -> tuple[MeshStep, State]:
        self.job.doing("compiling", number, long=True)
        step, phases = self.task.step(self.mesh, number), self.task.phases
        phase = phases[max(first for first in phases if first <= number)]
        self.display.say(f"Compiling step {number} for {layout.describe(self.task.config, self.mesh)}: {phase}.")
        state = step.place(state)
        step.compiled  # noqa: B018
        # A first collective fails if a peer is 30 s late, so everybody has a batch and a program before it.
        self.job.meet(number)
        self.job.doing("computing", number, long=True)
        if step.needs_priming(state):
            state, _ = jax.block_until_ready(step(state, audio, number))
        return step, state

    def _record(self, number: int, metrics: Metrics, waited: float) -> int:
        """Returns the signal that any process had received before that step."""
        values = {key: float(value) for key, value in jax.device_get(metrics).items()}
        signal = int(values.pop("signal"))
        self.health.check(number, values)
        self.display.advance(number, values)
        if self.recorder:
            self.recorder.step(number, values, waited)
        return signal

    def _keep(self, step: MeshStep, state: State, number: int, saving: bool) -> None:
        self.job.doing("gathering the state", number, long=True)
        whole = step.gather(state)
        host = to_host(whole) if self.recorder else whole
        self.job.doing("validating", number, long=True)
        if self.recorder and due(self.task.config, number, self.task.config.train.validate_every):
            self.recorder.validate(number, host)
        self.job.doing("saving", number, long=True)
        if self.recorder and saving:
            self.recorder.save(number, host)
        self.job.meet(number)
