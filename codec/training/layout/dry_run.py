"""`codec train --dry-run`: the plan of each phase, and the memory that its compiled step needs."""

import math
from typing import NamedTuple

import jax

from codec.training.codec.phases import Phase
from codec.training.codec.task import CodecTask
from codec.training.layout import census, compiling, memory, meshes, microbatches
from codec.training.layout.mesh_step import MeshStep
from codec.training.report.display import Display
from parallel.pipeline.packing import bytes_of
from parallel.runtime import topology

_JAXS_SHARE = 0.75
"""The part of a GPU's memory that JAX takes by default."""


class Target(NamedTuple):
    devices: list[jax.Device]
    absent: memory.Accelerator | None = None
    """Describes the devices if they are not this machine's."""


def target(gpu: str | None, tpu: str | None) -> Target:
    """The devices that `--gpu` or `--tpu` names, or else this machine's."""
    if gpu:
        card, count = topology.parse_gpus(gpu)
        return Target(topology.gpu_devices(card, count), memory.Accelerator(card.name, _JAXS_SHARE * card.memory))
    if tpu:  # A TPU's compiler itself refuses a step that is too large.
        return Target(topology.tpu_devices(tpu), memory.Accelerator(tpu, math.inf))
    return Target(jax.devices())


def report(task: CodecTask, display: Display, target: Target) -> None:
    config, say, (devices, absent) = task.config, display.say, target
    task.introduce(display)
    memory.check(task.needs(), absent)
    mesh, state = meshes.mesh_for(config, devices), task.shapes()
    say(f"Layout: {meshes.describe(config, mesh, len(devices))}.")
    meshes.explain_settings(config, mesh, display)
    with jax.enable_x64(task.float64):
        for phase, first in Phase.starts(config).items():
            step = compiling.compiled_step(task, mesh, first, say, absent) if absent else task.step(mesh, first)
            plan = step.pipeline.plan
            say(f"\nFrom step {first}: {phase.value}.\n{plan}")
            work = step.microbatches * max(stage.forward + stage.backward for stage in plan.stages)
            waiting = f" (as long as {plan.duration / 1e9:,.3f} with its waiting)" if len(plan.stages) > 1 else ""
            discriminator = None if phase is Phase.RECONSTRUCTION else state.discriminator
            averaged = bytes_of((state.generator, discriminator, state.quantizer))
            exchange = f"averages {averaged / 1e6:,.1f} MB of gradients and codebook statistics over the data shards"
            if step.is_local:
                exchange = "exchanges nothing with the other data shards until they sync"
            say(f"A step is {work / 1e9:,.3f} GFLOP on the busiest device{waiting}, and {exchange}.")
            say(_memory(step))
            if absent and math.isfinite(absent.limit):
                say(f"That fits in the {absent.limit / 1e6:,.0f} MB that JAX takes of such a card by default.")
            if absent and len(plan.stages) == 1:  # A pipeline's one program has a branch for every stage.
                say(_traffic(step))
            if not absent and (shortage := memory.shortage([memory.of_step(step.compile(), mesh.size)])):
                can_divide = microbatches.more(config, mesh, step.microbatches, 1) is not None
                outcome = "would try more microbatches" if can_divide else "would be refused"
                display.warn(f"training {outcome} here. {shortage}")


def _memory(step: MeshStep) -> str:
    total, temporary = memory.of_step(step.compile(), 1).device, step.compile().memory_analysis().temp_size_in_bytes
    return (
        f"Memory a device, as compiled: {total / 1e6:,.1f} MB "
        f"({(total - temporary) / 1e6:,.1f} MB of state and batch, {temporary / 1e6:,.1f} MB temporary)."
    )


def _traffic(step: MeshStep) -> str:
    if step.mesh.devices.flat[0].platform == "tpu":
        moved = step.compile().cost_analysis()["bytes accessed"] / 1e6
        return f"The compiler counts {moved:,.1f} MB of memory traffic, taking each loop's body once."
    counted = census.take(step.compile().as_text())
    return (
        f"A device launches {counted.launches:,} kernels, which read and write {counted.traffic / 1e6:,.1f} MB "
        f"({counted.convolution_traffic / 1e6:,.1f} in convolutions). "
        f"Gradients that cuDNN must run as oversized convolutions: {counted.unrecognised_gradients}."
    )
