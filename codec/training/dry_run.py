"""`codec train --dry-run`: the plan of each phase, and the memory that its compiled step needs."""

from collections.abc import Callable

import jax

from codec.config import Config
from codec.training import layout
from codec.training.chain import Phase
from codec.training.step import Step


def report(config: Config, say: Callable[[str], None]) -> None:
    mesh = layout.mesh_for(config)
    say(f"Layout: {layout.describe(config, mesh)}.")
    with jax.enable_x64(config.train.precision == "float64"):
        for phase, first in Phase.starts(config).items():
            step = Step(config, mesh, phase)
            say(f"\nFrom step {first}: {phase.value}.\n{step.pipeline.plan}")
            memory = step.compiled.memory_analysis()
            held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
            say(
                f"Memory a device, as compiled: {(held + memory.temp_size_in_bytes) / 1e6:,.1f} MB "
                f"({held / 1e6:,.1f} MB of state and batch, {memory.temp_size_in_bytes / 1e6:,.1f} MB temporary)."
            )
