"""What must hold before the first step, and the state that the run starts from."""

import hashlib
import platform
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

import parallel
from codec import files
from codec.config import differences
from codec.config.resolve import flatten
from codec.config.run import RunConfig
from codec.nn.kernels import platforms
from codec.runs import file_system, history
from codec.runs.checkpoints import Checkpoints
from codec.runs.folder import CHECKPOINTS, Run
from codec.runs.history import Command
from codec.runs.used_recordings import EarlierData
from codec.training.inputs import Inputs
from codec.training.layout import memory, meshes
from codec.training.layout.mesh_step import State
from codec.training.report.display import Display
from codec.training.report.forecast import describe_work
from codec.training.task import Task
from parallel.runtime.job import Job

_PACKAGES = ("jax", "jaxlib", "flax", "optax", "numpy", "soxr", "soundfile", "av")
_LOCAL_KEYS = ("data.sources", "data.valid", "data.workers", "data.threads")
"""Each machine may keep the data in a place of its own. What is found there is compared instead."""


def software() -> dict[str, str]:
    """The versions of all that decides a step's result."""
    packages = Path(__file__).parents[1], Path(parallel.__path__[0])
    sources = sorted(path for package in packages for path in package.rglob("*.py"))
    return {
        "Python": ".".join(platform.python_version_tuple()[:2]),
        **{name: metadata.version(name) for name in _PACKAGES},
        "encodec-jax's code": hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()[:12],
    }


@dataclass
class Setup:
    """What one command trains with, and the point that it starts from: a new state, or the newest checkpoint."""

    job: Job
    task: Task
    mesh: Mesh
    display: Display
    lock: Callable[[], None]
    """Makes this process the run's only writer until training ends. Further calls do nothing."""
    run: Run
    command: Command
    earlier: RunConfig | None
    """The config of the steps so far. None if the run has no checkpoint."""
    loss_changes: dict[str, tuple[float | None, float | None]]
    """The old and the new weight of each of a program's own losses that changes."""
    inputs: Inputs
    done: int
    """The number of steps that the run has taken already."""
    state: State
    """The state after step `done`, on the host. It is large, so the loop deletes it after the first step."""


def prepare(job: Job, task: Task, run: Run, command: Command, display: Display, cleanup: ExitStack) -> Setup:
    """Check the command against the machine and the run, index the data, and restore or make the state.

    It writes nothing in the run. If steps are left, process 0 holds the run's lock until `cleanup` closes.
    """
    config, lock = task.config, cache(lambda: cleanup.enter_context(files.locked(run.path)))
    job.agree(_common_facts(config) | {"the added losses": str(dict(command.losses or {}))})
    task.introduce(display)
    memory.check([*task.needs(), memory.of_activations(config)])
    mesh = task.mesh()
    meshes.explain_settings(config, mesh, display)
    if advice := meshes.idle_gpu_advice():
        display.warn(advice)

    if job.leads and max(run.steps(), default=0) < config.train.steps:
        lock()
        file_system.check(run.path)
    if doubt := history.check_init(run, command):
        display.warn(doubt)
    earlier = history.check(run, config, task.fixed_keys)
    loss_changes = history.check_losses(run, command)

    job.doing("indexing the data", long=True)
    earlier_data = EarlierData.of(run, earlier.data) if earlier else None
    inputs = Inputs(config, display, earlier_data, job.progress, command.arrays)
    job.agree({"the training data": inputs.fingerprint()})
    display.say(describe_work(config, sum(recording.seconds for recording in inputs.training)))

    # Process 0 reads or makes the state, and the others get a copy.
    job.doing("preparing the first state", long=True)
    found = None
    if job.leads:
        restored = Checkpoints(run / CHECKPOINTS).read_newest(task.shapes(), display.warn)
        done, state = (restored[0], task.from_checkpoint(restored[1])) if restored else (0, task.begin(inputs, display))
        found = np.int32(done), state
    done, state = job.from_first(found, (np.int32(0), task.shapes()))
    if job.leads and done < config.train.steps:
        lock()  # The last checkpoint of a run that seemed finished may have been damaged.
    if earlier and done < config.train.steps:
        before = {key: "null" if old is None else old for key, (old, _) in differences(earlier, config).items()}
        changes = "".join(f"; {key} was {old}" for key, old in before.items())
        display.say(f"Resuming from step {done}{changes}.")
        for name, (old, new) in loss_changes.items():
            display.warn(f"from step {done + 1} on: {history.describe_loss_change(name, old, new)}.")
    return Setup(job, task, mesh, display, lock, run, command, earlier, loss_changes, inputs, int(done), state)


def _common_facts(config: RunConfig) -> dict[str, Any]:
    """What all processes must have in common. Programs that differ hang, or give wrong numbers in silence."""
    return {
        **{key: value for key, value in flatten(config.model_dump(mode="json")).items() if key not in _LOCAL_KEYS},
        **{f"the version of {name}": version for name, version in software().items()},
        platforms.VARIABLE: platforms.forced() or "unset",
        "the kind of device": jax.local_devices()[0].device_kind,
    }
