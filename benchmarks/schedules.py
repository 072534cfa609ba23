"""The plan's cost model against the clock, on two devices that have a CPU core each.

    python -m benchmarks.schedules

Each device is a process of its own, since virtual devices in one process would borrow each other's idle core. The
planned time is the plan's duration at the speed that one stage alone reaches.
"""

import os
import socket
import statistics
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np

from parallel import Block, Output, Pipeline, barrier, block, make_mesh
from parallel.mesh import put, replicated
from parallel.runtime import cluster

ROWS, WIDTH, REPEATS = 1024, 128, 5
CHAINS = {"even": [1024] * 8, "uneven": [512, 512, 256, 2048, 256, 256, 512, 3072]}
"""The hidden width of each block."""
LAYOUTS = [("1f1b", 1), ("gpipe", 1), ("interleaved", 2), ("interleaved", 4)]
MICROBATCHES = 4


def chain(widths: list[int]) -> tuple[list[Block], dict]:
    def layer(weights: tuple, x: jax.Array, _: object) -> Output:
        y = x + jax.nn.relu(x @ weights[0]) @ weights[1]
        return Output(y, jnp.mean(y**2))

    params = {}
    for index, width in enumerate(widths):
        params[f"layer_{index}"] = (np.full((WIDTH, width), 1e-3, "f4"), np.full((width, WIDTH), 1e-3, "f4"))
    return [block(name, layer) for name in params], params


def measure(widths: list[int]) -> None:
    blocks, params = chain(widths)
    rows = np.ones((MICROBATCHES * ROWS, WIDTH), np.float32)
    calls, plans = [], []
    for schedule, chunks in [("one stage", 1), *LAYOUTS]:
        if schedule == "one stage":  # Both processes do this at once, as both are busy in a pipeline.
            mesh = make_mesh(1, 1, jax.local_devices())
            pipeline = Pipeline(blocks, mesh, params, rows, microbatches=MICROBATCHES)
        else:
            mesh = make_mesh(1, 2)
            pipeline = Pipeline(blocks, mesh, params, rows, microbatches=MICROBATCHES, schedule=schedule, chunks=chunks)
        named, batch = put((params, rows), replicated(mesh))
        placed = jax.jit(pipeline.place)(named)
        calls.append((jax.jit(pipeline).lower(placed, batch).compile(), placed, batch))
        plans.append(pipeline.plan)

    seconds: list[list[float]] = [[] for _ in calls]
    for _ in range(1 + REPEATS):
        for times, (compiled, *arguments) in zip(seconds, calls, strict=True):
            barrier()
            start = time.perf_counter()
            jax.block_until_ready(compiled(*arguments))
            times.append(time.perf_counter() - start)
    alone, *measured = (statistics.median(times[1:]) for times in seconds)
    for (schedule, chunks), plan, taken in zip(LAYOUTS, plans[1:], measured, strict=True):
        planned = alone * plan.duration / plans[0].duration
        print(
            f"  {schedule}, {chunks} a stage: idle {plan.idle_share:.0%}, "
            f"planned {1e3 * planned:.0f} ms, measured {1e3 * taken:.0f} ms ({taken / planned:.2f}x)"
        )


def launch() -> None:
    cores = sorted(os.sched_getaffinity(0))[:2]
    if len(cores) < 2:
        sys.exit("This benchmark needs two CPU cores.")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    common = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "JAX_PLATFORMS": "cpu"}
    processes = []
    for rank, core in enumerate(cores):
        command = ["taskset", "-c", str(core), sys.executable, "-m", "benchmarks.schedules", "--worker"]
        environment = os.environ | common | {"RANK": str(rank), "JAX_NUM_CPU_DEVICES": "1"}
        processes.append(subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL if rank else None))
    sys.exit(max(abs(process.wait()) for process in processes))


if __name__ == "__main__":
    if "--worker" not in sys.argv:
        launch()
    cluster.join(cluster.detect(), 60)
    for name, widths in CHAINS.items():
        print(f"{name} blocks:")
        measure(widths)
