"""`codec train --dry-run`: the plan of each phase, and the memory that its compiled step needs."""

import jax

from codec.training import layout, layout_notes, local_steps, memory, microbatches
from codec.training.codec_task import CodecTask
from codec.training.display import Display
from codec.training.mesh_step import MeshStep
from codec.training.phases import Phase
from codec.training.state import shapes
from parallel.pipeline.packing import bytes_of
from parallel.runtime.topology import tpu_devices


def report(task: CodecTask, display: Display, tpu: str | None = None) -> None:
    """Print the plan for this machine's devices, or for the TPU topology that `tpu` names."""
    config, say = task.config, display.say
    task.introduce(display)
    memory.check(task.needs())
    devices = tpu_devices(tpu) if tpu else jax.devices()
    mesh, state = layout.mesh_for(config, devices), shapes(config)
    say(f"Layout: {layout.describe(config, mesh, len(devices))}.")
    layout_notes.show(config, mesh, display)
    with jax.enable_x64(config.train.precision == "float64"):
        for phase, first in Phase.starts(config).items():
            step = local_steps.step_for(config, mesh, phase)
            plan = step.pipeline.plan
            say(f"\nFrom step {first}: {phase.value}.\n{plan}")
            work = step.microbatches * max(stage.forward + stage.backward for stage in plan.stages)
            waiting = f" (as long as {plan.duration / 1e9:,.1f} with its waiting)" if len(plan.stages) > 1 else ""
            judge = None if phase is Phase.RECONSTRUCTION else state.discriminator
            averaged = bytes_of((state.generator, judge, state.quantizer))
            exchange = f"averages {averaged / 1e6:,.1f} MB of gradients and codebook statistics over the data shards"
            if step.is_local:
                exchange = "exchanges nothing with the other data shards until they meet"
            say(f"A step is {work / 1e9:,.1f} GFLOP on the busiest device{waiting}, and {exchange}.")
            say(_memory(step))
            if tpu:
                moved = step.compiled.cost_analysis()["bytes accessed"] / 1e9
                say(f"The compiler counts {moved:,.1f} GB of memory traffic, taking each loop's body once.")
            elif shortage := memory.shortage([memory.of_step(step.compiled, mesh.size)]):
                can_divide = microbatches.more(config, mesh, step.microbatches, 1) is not None
                outcome = "would try more microbatches" if can_divide else "would be refused"
                display.warn(f"training {outcome} here. {shortage}")


def _memory(step: MeshStep) -> str:
    total, temporary = memory.of_step(step.compiled, 1).device, step.compiled.memory_analysis().temp_size_in_bytes
    return (
        f"Memory a device, as compiled: {total / 1e6:,.1f} MB "
        f"({(total - temporary) / 1e6:,.1f} MB of state and batch, {temporary / 1e6:,.1f} MB temporary)."
    )
