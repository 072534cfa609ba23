"""The cost of a training step in several layouts, on real audio.

    python benchmarks/steps.py CONFIG [key=value]... -- LAYOUT...

A layout is comma-separated overrides, such as mesh.microbatches=4. Ratios are to the first layout.
"""

import statistics
import sys
import time

import jax

from codec.config import resolve
from codec.training.codec import state
from codec.training.codec.phases import Phase
from codec.training.codec.task import build_step
from codec.training.inputs import Inputs
from codec.training.layout import meshes
from codec.training.report.display import Display
from parallel.mesh import global_batch

ROUNDS = 3


def main(arguments: list[str]) -> None:
    split = arguments.index("--")
    (name, *overrides), layouts = arguments[:split], arguments[split + 1 :]
    base = resolve(name, ["quantizer.kmeans_frames=0", *overrides])
    sampler = Inputs(base, Display(quiet=True)).sampler
    first, rows = state.initial(base, sampler), sampler.batch(1, range(base.train.batch_size))
    runs, figures = {}, {}
    for choice in layouts:
        config = resolve(name, [*overrides, *choice.split(",")])
        started = time.perf_counter()
        step = build_step(config, meshes.mesh_for(config), Phase.at(config, config.train.steps))
        current, audio = step.place(first), global_batch(step.mesh, rows, len(rows))
        step.compile()
        figures[choice] = {"compile s": [time.perf_counter() - started], "wall s": [], "CPU s": []}
        runs[choice] = step, jax.block_until_ready(step(current, audio, 1)[0]), audio
    # In turn, so that a busy moment of the machine falls on every layout.
    for _ in range(ROUNDS):
        for choice, (step, current, audio) in runs.items():
            wall, cpu = time.perf_counter(), time.process_time()
            runs[choice] = step, jax.block_until_ready(step(current, audio, 1)[0]), audio
            figures[choice]["wall s"].append(time.perf_counter() - wall)
            figures[choice]["CPU s"].append(time.process_time() - cpu)
    medians = {
        choice: {key: statistics.median(values) for key, values in row.items()} for choice, row in figures.items()
    }
    for choice, row in medians.items():
        print(
            f"{choice}: "
            + ", ".join(f"{key} {value:.3g} ({value / medians[layouts[0]][key]:.2f}x)" for key, value in row.items())
        )


if __name__ == "__main__":
    main(sys.argv[1:])
