"""`codec train --dry-run`: the plan of each phase, and the memory that its compiled step needs."""

from collections.abc import Callable

import jax

from codec.config import Config
from codec.errors import CodecError
from codec.training import layout
from codec.training.chain import Phase
from codec.training.state import shapes
from codec.training.step import Step
from parallel.packing import bytes_of
from parallel.topology import tpu_devices


def report(config: Config, say: Callable[[str], None], tpu: str | None = None) -> None:
    """For this machine's devices, or for the TPU topology that `tpu` names."""
    devices = tpu_devices(tpu) if tpu else jax.devices()
    mesh, state = layout.mesh_for(config, devices), shapes(config)
    say(f"Layout: {layout.describe(config, mesh, len(devices))}.")
    with jax.enable_x64(config.train.precision == "float64"):
        for phase, first in Phase.starts(config).items():
            step = Step(config, mesh, phase)
            say(f"\nFrom step {first}: {phase.value}.\n{step.pipeline.plan}")
            work = config.mesh.microbatches * max(stage.forward + stage.backward for stage in step.pipeline.plan.stages)
            judge = None if phase is Phase.RECONSTRUCTION else state.discriminator
            averaged = bytes_of((state.generator, judge, state.quantizer))
            say(
                f"A step is {work / 1e9:,.1f} GFLOP on the busiest device, and averages "
                f"{averaged / 1e6:,.1f} MB of gradients and codebook statistics over the data shards."
            )
            say(_memory(step))
            if tpu:
                moved = step.compiled.cost_analysis()["bytes accessed"] / 1e9
                say(f"The compiler counts {moved:,.1f} GB of memory traffic, taking each loop's body once.")


def _memory(step: Step) -> str:
    try:
        memory = step.compiled.memory_analysis()
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise CodecError(f"The step does not fit. Raise mesh.microbatches. {str(error).splitlines()[0]}") from None
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return (
        f"Memory a device, as compiled: {(held + memory.temp_size_in_bytes) / 1e6:,.1f} MB "
        f"({held / 1e6:,.1f} MB of state and batch, {memory.temp_size_in_bytes / 1e6:,.1f} MB temporary)."
    )
