"""The 24 kHz EnCodec, the 44.1 kHz DAC and Mimi, here and in PyTorch, in turn, on the same weights and audio.

The spectral codec has no peer, so only its streams are timed.

    python -m benchmarks.versus PYTHON_WITH_TORCH [WORD]...

Words choose the cases whose names contain one, such as `train`, `dac` or `mimi`. An accelerator gets larger
batches, and a step in bfloat16 too.
"""

import json
import math
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import jax

from benchmarks.versus.cases import ENCODEC, ON_A_CPU, OUR_STREAMS, OWN_DECODER, SUITES, Suite, shape_in
from benchmarks.whole_process import measure
from tests.support.cases import relative_error

WORKERS = os.environ | {
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "PYTHONWARNINGS": "ignore",
    "PYTHONDONTWRITEBYTECODE": "",  # An installed package has its bytecode.
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    # Both sides keep freed memory, as `codec train` does, since fresh pages are slow.
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_THRESHOLD_": str(1 << 30),
    "MALLOC_TRIM_THRESHOLD_": str(1 << 40),
}
PRODUCT = 4096 if ON_A_CPU else 16384
OURS = "ours"
Answer = dict[str, Any]
Commands = Mapping[str, Sequence[Any]]
"""The command line of each side of a case."""
FAILED: list[str] = []


def in_turn(sides: Mapping[str, Callable[[], Answer]], rounds: int) -> dict[str, list[Answer]]:
    """The first round warms up. Taking turns lets a busy moment of the machine fall on every side."""
    taken = [{name: ask() for name, ask in sides.items()} for _ in range(1 + rounds)]
    return {name: [answers[name] for answers in taken] for name in sides}


def workers(cases: Mapping[str, Commands], rounds: int) -> Iterator[tuple[str, dict[str, list[Answer]]]]:
    """Start the sides of all these cases together. Nothing is timed until all are ready and idle."""

    def ask(process: Any) -> Answer:
        time.sleep(0.2)  # for the other side's threads to stop spinning
        print(file=process.stdin, flush=True)
        return json.loads(process.stdout.readline())

    with ExitStack() as stack:
        start = partial(subprocess.Popen, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=WORKERS)
        started = {
            case: {name: stack.enter_context(start(line)) for name, line in sides.items()}
            for case, sides in cases.items()
        }
        for sides in started.values():
            for process in sides.values():
                process.stdout.readline()  # type: ignore[union-attr]
        for case, sides in started.items():
            try:
                yield case, in_turn({name: partial(ask, process) for name, process in sides.items()}, rounds)
            except (BrokenPipeError, json.JSONDecodeError):
                FAILED.append(case)
            for process in sides.values():
                process.kill()
                process.communicate()


def median(answers: list[Answer]) -> float:
    return statistics.median(answer["seconds"] for answer in answers[1:])


def mean(answers: list[Answer]) -> float:
    return statistics.mean(answer["seconds"] for answer in answers[1:])


def processor() -> str:
    """The CPU's name, its cores, and the widest vector instructions that it has."""
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    facts = {name.strip(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
    flags = (facts.get("flags") or facts.get("Features", "")).split()
    sets = {"avx512f": "AVX-512", "avx2": "AVX2", "avx": "AVX", "sve": "SVE", "asimd": "NEON"}
    widest = next((name for flag, name in sets.items() if flag in flags), "no known vector instructions")
    return f"{facts.get('model name', platform.machine())}, {len(os.sched_getaffinity(0))} cores with {widest}"


def report(
    case: str, sides: Mapping[str, list[Answer]], share: float | None = None, seconds: float | None = None
) -> None:
    """`share` is the seconds that the case's operations would take at the rate of a matrix product.

    `seconds` is the length of audio that must be coded as fast as it arrives.
    """
    # One training step in ten is longer than the others, and a median would hide it.
    typical = mean if case.startswith("train") else median
    print(f"{case} ({typical.__name__} of {len(sides[OURS]) - 1} runs)")
    for name, answers in sides.items():
        times = [answer["seconds"] for answer in answers[1:]]
        line = f"  {name:13}{1000 * typical(answers):7.1f} ms ({1000 * min(times):.1f} to {1000 * max(times):.1f}), "
        line += f"{max(answer['bytes'] for answer in answers) / 1e6:,.0f} MB"
        if name == OURS and share:
            line += f", {share / typical(answers):.0%} of the matrix-product rate"
        if seconds:
            line += f", {seconds / typical(answers):.2f}x real time"
        if name != OURS:
            line += f"; ours is {typical(answers) / typical(sides[OURS]):.2f}x as fast"
        if name not in (OURS, OWN_DECODER) and "result" in answers[0]:
            line += f", and differs by {relative_error(sides[OURS][0]['result'], answers[0]['result']):.0e}"
        print(line, flush=True)


def our_worker(folder: Path, *words: str) -> list[Any]:
    return [sys.executable, "-m", "benchmarks.versus.ours", folder, *words]


def run_cases(suite: Suite, chosen: Sequence[str], folder: Path, python: str, rate: float) -> None:
    """`rate` is the operations a second of a large matrix product."""
    work, cases = suite.prepare(folder, python), {}
    for case in chosen:
        their_worker = [python, "-m", f"benchmarks.versus.{suite.their_worker}", folder, *case.split()]
        cases[case] = {OURS: our_worker(folder, *case.split())}
        cases[case] |= {tool: [*their_worker, tool] for tool in suite.peers[case]}
        for name in set(OUR_STREAMS) & set(cases[case]):
            cases[case][name] = our_worker(folder, "stream", *case.split()[1:])
        if "onnxruntime" in cases[case]:
            cases[case]["onnxruntime"] = [sys.executable, "-m", "benchmarks.versus.exported", folder, *case.split()]
    # An accelerator's host has the cores and the memory to compile all cases at once, which takes most of the time.
    for together in [{case: sides} for case, sides in cases.items()] if ON_A_CPU else [cases]:
        for case, answers in workers(together, suite.rounds):
            seconds = math.prod(shape_in(case)) if case.startswith(("stream", "pool", "light")) else None
            report(suite.prefix + case, answers, work[case] / rate, seconds)


def commands(folder: Path, python: str) -> dict[str, Commands]:
    """Whole commands, on what EnCodec's suite has prepared."""
    command, files = (sys.executable, "-m", "codec"), (folder / "in.wav", folder / "out.ecdc")
    return {
        "command compress": {
            OURS: [*command, "compress", *files, "-f", "-m", folder / "native"],
            "encodec": [python, "-m", "benchmarks.versus.their_script", folder / "weights.safetensors", *files],
        },
        "command --help": {OURS: [*command, "--help"]},
    }


def main(scratch: Path, python: str, *words: str) -> None:
    def wanted(case: str) -> bool:
        return not words or any(word in case for word in words)

    product = dict(workers({"": {OURS: our_worker(scratch, "product", str(PRODUCT))}}, ENCODEC.rounds))
    rate = 2 * PRODUCT**3 / median(product[""][OURS])
    print(f"{processor()}. JAX {jax.__version__}. A large matrix product runs at {rate / 1e9:,.0f} GFLOP/s.")
    for suite in SUITES:
        folder = Path(tempfile.mkdtemp(dir=scratch))
        chosen = [case for case in suite.peers if wanted(suite.prefix + case)]
        whole = {case: sides for case, sides in commands(folder, python).items() if suite is ENCODEC and wanted(case)}
        if chosen or whole:
            run_cases(suite, chosen, folder, python, rate)
        for case, sides in whole.items():
            report(case, in_turn({name: partial(measure, line, WORKERS) for name, line in sides.items()}, suite.rounds))


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")  # Any accelerator is for the workers.
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), *sys.argv[1:])
    sys.exit(f"These cases failed: {', '.join(FAILED)}." if FAILED else 0)
