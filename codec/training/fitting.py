"""Compiling a step, in more microbatches if it would not fit in memory otherwise."""

from collections.abc import Callable
from dataclasses import replace

from jax.sharding import Mesh

from codec.errors import CodecError
from codec.training import layout, memory, microbatches
from codec.training.mesh_step import DoesNotFit, MeshStep
from codec.training.task import Task


def compiled_step(task: Task, mesh: Mesh, number: int, say: Callable[[str], None]) -> MeshStep:
    """The program for the phase that step `number` is in. Raises if even one clip at a time does not fit."""
    config, step = task.config, task.step(mesh, number)
    phase = task.phases[max(first for first in task.phases if first <= number)]
    while True:
        say(f"Compiling step {number} for {layout.describe(config, mesh, count=step.microbatches)}: {phase}.")
        try:
            need = memory.of_step(step.compiled, len(mesh.local_devices))
            problem, excess = memory.shortage([need]), memory.share(need)
        except DoesNotFit as error:  # A TPU's compiler refuses such a step itself.
            problem, excess = str(error), 2
        if problem is None:
            return step
        count = microbatches.more(config, mesh, step.microbatches, excess)
        if count is None:
            raise CodecError(problem)
        say("That does not fit in memory.")
        step = replace(task, config=microbatches.fixed(config, count)).step(mesh, number)  # type: ignore[type-var]
