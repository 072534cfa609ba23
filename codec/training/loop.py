"""The training loop."""

import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import jax
import numpy as np
from jax.sharding import Mesh

from codec.config import Config
from codec.errors import CodecError
from codec.training import layout, run_folder
from codec.training import state as states
from codec.training.chain import Phase
from codec.training.checkpoints import Checkpoints
from codec.training.display import Display
from codec.training.inputs import Inputs
from codec.training.recorder import Recorder
from codec.training.state import TrainState
from codec.training.step import Metrics, Step
from parallel.mesh import global_batch, local_examples, to_host
from parallel.signals import stop_requests


def train(config: Config, folder: Path, start: states.Start | None = None) -> int:
    """Train or resume. Returns the signal that stopped the run early, or 0."""
    display = Display()
    mesh = layout.mesh_for(config)
    if advice := layout.idle_gpu_advice():
        display.warn(advice)
    inputs = Inputs(config, display)
    changed = run_folder.adopt(folder, config)
    checkpoints = Checkpoints(folder / "checkpoints")
    with jax.enable_x64(config.train.precision == "float64"):
        if restored := checkpoints.read_newest(states.shapes(config), display.warn):
            done, state = restored
            checkpoints.set_aside_after(done)
            display.say(
                f"Resuming from step {done}" + "".join(f"; {key} was {old}" for key, (old, _) in changed.items()) + "."
            )
        else:
            if start is None and config.train.freeze != "nothing":
                raise CodecError(f"train.freeze={config.train.freeze} needs trained weights. Give them with --init.")
            display.say(_describe_start(config, start))
            done, state = 0, states.initial(config, inputs.sampler, start)
        with closing(Recorder(config, folder, checkpoints, inputs, display, done, state)) as recorder:
            steps = range(done + 1, config.train.steps + 1)
            if not steps:
                display.say(f"The run is already at step {done}. Raise train.steps to go on.")
            with inputs.sampler.batches(steps, local_examples(mesh, config.train.batch_size)) as batches:
                signal = _run_steps(config, mesh, state, steps, batches, recorder, display)
    if not signal:
        display.summary(config, folder)
    return signal


def _describe_start(config: Config, start: states.Start | None) -> str:
    if start is None:
        return "Drawing the first weights and fitting the codebooks."
    if start.discriminator or config.discriminator.start_step is None:
        return f"Fine-tuning, with {'the imported' if start.discriminator else 'no'} discriminator."
    return (
        f"Fine-tuning, with a new discriminator that first learns alone for {config.discriminator.warmup_steps} steps."
    )


def _run_steps(
    config: Config,
    mesh: Mesh,
    state: TrainState,
    steps: range,
    batches: Iterator[np.ndarray],
    recorder: Recorder,
    display: Display,
) -> int:
    step: Step | None = None
    pending: tuple[int, Metrics] | None = None
    with stop_requests() as stop, display.steps(steps.start - 1, config.train.steps):
        for number in steps:
            asked = time.monotonic()
            audio = global_batch(mesh, next(batches), config.train.batch_size)
            recorder.waited(time.monotonic() - asked)
            if step is None or step.phase is not Phase.at(config, number):
                step = Step(config, mesh, Phase.at(config, number))
                display.say(f"Compiling step {number} for {layout.describe(config, mesh)}: {step.phase.value}.")
                state = step.place(state)
                if step.needs_priming(state):
                    state, _ = step(state, audio, number)
            state, metrics = step(state, audio, number)
            # Reading the step before, and not this one, keeps the devices busy while the host works.
            if pending:
                recorder.step(*pending)
            pending, signal = (number, metrics), stop.signal
            if signal or recorder.wants_state(number):
                recorder.step(*pending)
                recorder.state(number, to_host(state), stopping=bool(signal))
                pending = None
            if signal:
                display.say(f"Saved step {number}. The same command goes on from there.")
                return signal
    return 0
