"""Compiling a step, in more microbatches if it would not fit in memory otherwise."""

import math
from collections.abc import Callable
from dataclasses import replace

from jax.sharding import Mesh

from codec.errors import CodecError
from codec.training.layout import memory, meshes, microbatches
from codec.training.layout.mesh_step import DoesNotFit, MeshStep
from codec.training.task import Task

_LARGEST_SHARE = 0.9
"""The rest of the memory is for the next batch, for validation, and for the gaps between arrays."""


def compiled_step(
    task: Task, mesh: Mesh, number: int, say: Callable[[str], None], accelerator: memory.Accelerator | None = None
) -> MeshStep:
    """The program for the phase that step `number` is in. Raises if even one clip at a time does not fit.

    `accelerator` stands in for this machine's devices.
    """
    config, accelerator = task.config, accelerator or memory.local_accelerator()
    phase = task.phases[max(first for first in task.phases if first <= number)]
    count = microbatches.fewest_that_may_fit(config, mesh, accelerator.limit if accelerator else math.inf)
    while True:
        step = replace(task, config=microbatches.fixed(config, count)).step(mesh, number)
        say(f"Compiling step {number} for {meshes.describe(config, mesh, count=step.microbatches)}: {phase}.")
        try:
            need = memory.of_step(step.compile(), len(mesh.local_devices))
            memory.return_freed()
            problem, excess = memory.shortage([need], accelerator), memory.share(need, accelerator) / _LARGEST_SHARE
        except DoesNotFit as error:
            problem, excess = str(error), 2
        more = microbatches.more(config, mesh, count, excess) if excess > 1 else None
        if more is None and problem:
            raise CodecError(problem)
        if more is None:
            return step
        say("That does not fit in memory." if problem else "That leaves too little memory free.")
        count = more
