"""What must hold before the first step, and the state that the run starts from."""

import hashlib
import platform
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
import numpy as np

import codec
import parallel
from codec.config.resolve import flatten
from codec.config.run import RunConfig
from codec.training import run_folder
from codec.training.checkpoints import Checkpoints
from codec.training.display import Display
from codec.training.inputs import Inputs
from codec.training.mesh_step import State
from codec.training.task import Task
from parallel.job import Job

_PACKAGES = ("jax", "jaxlib", "flax", "optax", "numpy", "soxr", "soundfile", "av")
_LOCAL_KEYS = ("data.sources", "data.valid", "data.threads")
"""Each machine may keep the data in a place of its own. What is found there is compared instead."""


def setup_facts(config: RunConfig) -> dict[str, Any]:
    """What all processes must have in common. Programs that differ hang, or give wrong numbers in silence."""
    sources = sorted(path for package in (codec, parallel) for path in Path(package.__path__[0]).rglob("*.py"))
    return {
        **{key: value for key, value in flatten(config.model_dump(mode="json")).items() if key not in _LOCAL_KEYS},
        **{f"the version of {name}": metadata.version(name) for name in _PACKAGES},
        "the version of Python": ".".join(platform.python_version_tuple()[:2]),
        "the hash of encodec-jax's code": hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()[:12],
        "the kind of device": jax.local_devices()[0].device_kind,
    }


def first_state(job: Job, task: Task, folder: Path, inputs: Inputs, display: Display) -> tuple[int, State]:
    """The steps done so far, and the state after them. Process 0 reads or makes it, and the others get a copy."""
    job.doing("preparing the first state", long=True)
    found = None
    if job.leads:
        done, state = _resume(task, folder, display) or (0, task.begin(inputs, display))
        found = np.int32(done), state
    done, state = job.from_first(found, (np.int32(0), task.shapes()))
    return int(done), state


def _resume(task: Task, folder: Path, display: Display) -> tuple[int, State] | None:
    changed, checkpoints = run_folder.adopt(folder, task.config, task.fixed_keys), Checkpoints(folder / "checkpoints")
    if restored := checkpoints.read_newest(task.shapes(), display.warn):
        checkpoints.set_aside_after(restored[0])
        changes = "".join(f"; {key} was {old}" for key, (old, _) in changed.items())
        display.say(f"Resuming from step {restored[0]}{changes}.")
    return restored
