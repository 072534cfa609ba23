"""How fast `encodec_24khz` trains on one accelerator: its step beside PyTorch's, its top kernels, and a real run.

    python -m benchmarks.gpu_report PYTHON_WITH_TORCH

Each figure is printed as soon as it is known. On a CPU this is a rehearsal, with a small batch and a few steps.
"""

import itertools
import json
import os
import select
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import jax

from benchmarks.versus.cases import ON_A_CPU, prepare_pytorchs_encodec
from codec.cli import runtime
from codec.files import read_rows
from codec.runs.folder import METRICS
from codec.training.codec import state
from codec.training.inputs import Inputs
from codec.training.layout import compiling
from codec.training.report.display import Display
from codec.training.request import Request
from parallel.mesh import global_batch

BATCH, STEPS, ROUNDS = (2, 2, 2) if ON_A_CPU else (32, 10, 3)
"""Of ten steps in a row, one measures the balancer's norms and takes longer."""
EARLY_STEPS = 2 if ON_A_CPU else 100
"""A run's first hundred steps all measure those norms."""
RECIPE, OVERRIDES = "encodec_24khz", [f"train.batch_size={BATCH}", "mesh.data=1", "quantizer.kmeans_frames=0"]
PYTORCH_SETTINGS = ["float32", "bfloat16", "bfloat16 channels-last", "bfloat16 channels-last compiled"]
PATIENCE_SECONDS = 300
"""A setting of PyTorch's that is not ready so long after the start is left out."""
RUN_SECONDS = 20 if ON_A_CPU else 60
Steps = Callable[[], object]
"""Takes `STEPS` steps, and returns when they are complete."""


def our_steps(folder: Path) -> Steps:
    """The program that `codec train` compiles, which the real run then finds in the cache."""
    request = Request(RECIPE, OVERRIDES, {})
    task, _ = request.task(request.run(str(folder / "run")))
    step = compiling.compiled_step(task, task.mesh(), 1, print)
    sampler = Inputs(task.config, Display(quiet=True)).sampler
    current, clips = step.place(state.initial(task.config, sampler)), sampler.batch(1, range(BATCH))
    numbers = itertools.count(1001)

    def steps() -> None:
        nonlocal current
        for number in itertools.islice(numbers, STEPS):
            current, metrics = step(current, global_batch(step.mesh, clips, BATCH), number)
        assert metrics["train/skipped"] == 0

    return steps


def start_pytorch(folder: Path, python: str, stack: ExitStack) -> dict[str, subprocess.Popen]:
    prepare_pytorchs_encodec(folder, python, BATCH)
    command = [python, "-m", "benchmarks.versus.theirs", str(folder), "default_steps", f"{BATCH}x1", str(STEPS)]
    workers = {}
    for setting in PYTORCH_SETTINGS:
        worker = subprocess.Popen([*command, *setting.split()], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        workers[setting] = stack.enter_context(worker)
        stack.callback(worker.kill)
    return workers


def end_if_late(worker: subprocess.Popen, deadline: float) -> None:
    """Wait until the worker says that it is ready. Nothing may be timed beside one that still compiles."""
    if select.select([worker.stdout], [], [], max(0, deadline - time.monotonic()))[0]:
        worker.stdout.readline()
    else:
        worker.kill()


def steps_of(worker: subprocess.Popen) -> Steps:
    def steps() -> None:
        os.write(worker.stdin.fileno(), b"\n")
        json.loads(worker.stdout.readline())

    return steps


def seconds_a_step(steps: Steps) -> float:
    """The first round warms up."""
    taken = []
    for _ in range(1 + ROUNDS):
        started = time.perf_counter()
        steps()
        taken.append((time.perf_counter() - started) / STEPS)
    return statistics.median(taken[1:])


def compare(ours: float, workers: dict[str, subprocess.Popen]) -> None:
    theirs = {}
    for setting, worker in workers.items():
        try:
            theirs[setting] = seconds_a_step(steps_of(worker))
            print(f"  PyTorch, {setting}: {1000 * theirs[setting]:,.1f} ms")
        except (BrokenPipeError, json.JSONDecodeError):
            print(f"  PyTorch, {setting}: failed, or was not ready in {PATIENCE_SECONDS} s")
        worker.kill()
    if best := min(theirs, key=theirs.__getitem__, default=None):
        print(f"  Ours is {theirs[best] / ours:.2f}x as fast as PyTorch's best, which is {best}.")


def kernels_in(trace: Path) -> Iterator[jax.profiler.ProfileEvent]:
    for plane in jax.profiler.ProfileData.from_file(str(trace)).planes:
        for line in plane.lines:
            if ON_A_CPU:
                yield from (event for event in line.events if "hlo_op" in dict(event.stats))
            elif plane.name.startswith("/device:") and line.name.startswith(("Stream", "XLA Ops")):
                yield from line.events


def profile(steps: Steps, folder: Path) -> None:
    with jax.profiler.trace(folder):
        steps()
    milliseconds, launches = Counter(), Counter()
    for event in kernels_in(next(folder.rglob("*.xplane.pb"))):
        name = event.name.rstrip("0123456789._")  # XLA numbers the kernels of one kind.
        milliseconds[name] += event.duration_ns / 1e6 / STEPS
        launches[name] += 1 / STEPS
    print(f"A step's kernels take {milliseconds.total():,.1f} ms in {launches.total():,.0f} launches. The top kinds:")
    for name, taken in milliseconds.most_common(15):
        print(f"  {taken:8.2f} ms {launches[name]:6.0f} x {name[:100]}")


def real_run(step_seconds: float, folder: Path) -> None:
    """The timed steps follow the early ones, and have one checkpoint and one validation in their middle."""
    half = EARLY_STEPS * max(2, round(RUN_SECONDS / 2 / step_seconds / EARLY_STEPS))
    middle, last = EARLY_STEPS + half, EARLY_STEPS + 2 * half
    periods = {"steps": last, "log_every": EARLY_STEPS, "checkpoint_every": middle, "validate_every": middle}
    command = [sys.executable, "-m", "codec", "train", RECIPE, *OVERRIDES, "--out", str(folder)]
    started = time.monotonic()
    subprocess.run([*command, *(f"train.{key}={value}" for key, value in periods.items())], check=True)
    rows = read_rows(folder / METRICS)[1:]
    seconds = [EARLY_STEPS / row["train/steps_per_second"] for row in rows]
    waited = sum(part * row["train/data_wait"] for part, row in zip(seconds, rows, strict=True))
    print(
        f"`codec train` took {sum(seconds):.0f} s for {2 * half:,} steps with a checkpoint and a validation: "
        f"{1 - 2 * half * step_seconds / sum(seconds):.1%} of that outside the step, and {waited / sum(seconds):.1%} "
        f"waiting for clips. The whole command took {time.monotonic() - started:.0f} s."
    )


def main(folder: Path, python: str) -> None:
    started = time.monotonic()
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}. {RECIPE} with {BATCH} clips of 1 s.")
    with ExitStack() as stack, ThreadPoolExecutor() as threads:
        starting = threads.submit(start_pytorch, folder, python, stack)
        steps = our_steps(folder)
        print(f"Ours is ready after {time.monotonic() - started:.0f} s.")
        if problem := starting.exception():
            print(f"PyTorch is left out: {problem}")
        workers = {} if problem else starting.result()
        for worker in workers.values():
            end_if_late(worker, started + PATIENCE_SECONDS)
        ours = seconds_a_step(steps)
        print(f"The step:\n  ours: {1000 * ours:,.1f} ms")
        compare(ours, workers)
    profile(steps, folder / "profile")
    real_run(ours, folder / "run")
    print(f"This report took {time.monotonic() - started:.0f} s.")


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Several processes share the device.
    runtime.cache_compilations()
    runtime.keep_freed_memory()
    runtime.allow_the_cpu_too()
    runtime.allow_slow_collectives()
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), *sys.argv[1:])
