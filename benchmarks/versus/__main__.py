"""The 24 kHz model here and in PyTorch, in turn, on the same weights, audio and settings.

    python -m benchmarks.versus PYTHON_WITH_TORCH [WORD]...

Words choose the cases whose names contain one. An accelerator gets larger batches, and a step in bfloat16 too.
"""

import json
import os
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
import numpy as np
import soundfile

import codec
from benchmarks.whole_process import measure
from codec.config import resolve
from codec.formats import native, transformers
from codec.training import layout
from codec.training.phases import Phase
from codec.training.step import Step
from parallel.pipeline import flops
from parallel.runtime import gpus
from tests.cases import real_audio, relative_error

WORKERS = os.environ | {
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "PYTHONWARNINGS": "ignore",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    # Both sides keep freed memory, as `codec train` does, since fresh pages are slow.
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_THRESHOLD_": str(1 << 30),
    "MALLOC_TRIM_THRESHOLD_": str(1 << 40),
}
ON_A_CPU = gpus.only_cpu_expected()
ROUNDS, PRODUCT = 7, 4096 if ON_A_CPU else 16384
BATCH, PRECISIONS = (4, ["float32"]) if ON_A_CPU else (32, ["float32", "bfloat16"])
CODED = [(1, 10), (8, 5) if ON_A_CPU else (32, 10)]
"""The clips that are coded together, and their seconds."""
OURS = "ours"
Answer = dict[str, Any]
Commands = Mapping[str, Sequence[Any]]
"""The command line of each side of a case."""
FAILED: list[str] = []


def prepare(folder: Path, python: str) -> dict[str, float]:
    """Writes what the workers read, and returns the operations of each case."""
    config = resolve(
        "encodec_24khz", [f"train.batch_size={BATCH}", "mesh.data=1", "model.codebooks=8", "model.bandwidths=[6]"]
    )
    shapes = {
        f"{rows}x{seconds}": real_audio(config.model, 24000 * seconds, rows) for rows, seconds in (*CODED, (BATCH, 1))
    }
    for name, audio in shapes.items():
        np.save(folder / f"audio-{name}.npy", audio)
    soundfile.write(folder / "in.wav", shapes["1x10"][0, 0], 24000)
    plain = resolve("encodec_24khz").model_dump() | {"codebooks_in_use": config.model.codebooks_at(6)}
    plain["model"] |= {"decoder_network": dict(plain["model"]), "frame_rate": config.model.frame_rate}
    (folder / "config.json").write_text(json.dumps(plain))
    subprocess.run([python, "-m", "benchmarks.versus.theirs", folder, "prepare"], check=True)
    model = codec.load(folder / "weights.safetensors", "encodec_24khz")
    native.save(model, folder / "native")
    transformers.write(model, folder / "transformers")
    step = flops.count(Step(config, layout.mesh_for(config), Phase.ADVERSARIAL).traced.jaxpr)
    work = {f"train {BATCH}x1 {precision}": step for precision in PRECISIONS}
    for name in (f"{rows}x{seconds}" for rows, seconds in CODED):
        np.save(folder / f"codes-{name}.npy", codes := model.encode(shapes[name], 6).codes)
        for method, given in (("encode", shapes[name]), ("decode", codes)):
            traced = jax.make_jaxpr(partial(model.module.apply, method=method))(model.variables, given.mT)
            work[f"{method} {name}"] = flops.count(traced)
    return work | {f"stream {method}": work[f"{method} 1x10"] for method in ("encode", "decode")}


def in_turn(sides: Mapping[str, Callable[[], Answer]]) -> dict[str, list[Answer]]:
    """The first round warms up. Taking turns lets a busy moment of the machine fall on every side."""
    rounds = [{name: ask() for name, ask in sides.items()} for _ in range(1 + ROUNDS)]
    return {name: [answers[name] for answers in rounds] for name in sides}


def workers(cases: Mapping[str, Commands]) -> Iterator[tuple[str, dict[str, list[Answer]]]]:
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
                yield case, in_turn({name: partial(ask, process) for name, process in sides.items()})
            except (BrokenPipeError, json.JSONDecodeError):
                FAILED.append(case)
            for process in sides.values():
                process.kill()
                process.communicate()


def median(answers: list[Answer]) -> float:
    return statistics.median(answer["seconds"] for answer in answers[1:])


def report(case: str, sides: Mapping[str, list[Answer]], share: float | None = None) -> None:
    """`share` is the seconds that the case's operations would take at the rate of a matrix product."""
    print(case)
    for name, answers in sides.items():
        times = [answer["seconds"] for answer in answers[1:]]
        line = f"  {name:13}{1000 * median(answers):7.1f} ms ({1000 * min(times):.1f} to {1000 * max(times):.1f}), "
        line += f"{max(answer['bytes'] for answer in answers) / 1e6:,.0f} MB"
        if name == OURS and share:
            line += f", {share / median(answers):.0%} of the matrix-product rate"
        if name != OURS:
            line += f"; ours is {median(answers) / median(sides[OURS]):.2f}x as fast"
        if name != OURS and "result" in answers[0]:
            line += f", and differs by {relative_error(sides[OURS][0]['result'], answers[0]['result']):.0e}"
        print(line, flush=True)


def main(folder: Path, python: str, *words: str) -> None:
    work, ours = prepare(folder, python), [sys.executable, "-m", "benchmarks.versus.ours", folder]
    rate = 2 * PRODUCT**3 / median(dict(workers({"": {OURS: [*ours, "product", str(PRODUCT)]}}))[""][OURS])
    print(f"A large matrix product runs at {rate / 1e9:,.0f} GFLOP/s. Medians of {ROUNDS} runs, with their range.")
    cases = {}
    for case in (case for case in work if not words or any(word in case for word in words)):
        tools = {"train": ["AudioCraft"], "stream": []}.get(case.split()[0], ["encodec", "transformers"])
        theirs = {tool: [python, "-m", "benchmarks.versus.theirs", folder, *case.split(), tool] for tool in tools}
        cases[case] = {OURS: [*ours, *case.split()], **theirs}
    # An accelerator's host has the cores and the memory to compile all cases at once, which takes most of the time.
    for together in [{case: sides} for case, sides in cases.items()] if ON_A_CPU else [cases]:
        for case, answers in workers(together):
            report(case, answers, work[case] / rate)
    command, files = (sys.executable, "-m", "codec"), (folder / "in.wav", folder / "out.ecdc")
    commands = {
        "command compress": {
            OURS: [*command, "compress", *files, "-f", "-m", folder / "native"],
            "encodec": [python, "-m", "benchmarks.versus.their_script", folder / "weights.safetensors", *files],
        },
        "command --help": {OURS: [*command, "--help"]},
    }
    for case in (case for case in commands if not words or any(word in case for word in words)):
        report(case, in_turn({name: partial(measure, line, WORKERS) for name, line in commands[case].items()}))


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")  # Any accelerator is for the workers.
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), *sys.argv[1:])
    sys.exit(f"These cases failed: {', '.join(FAILED)}." if FAILED else 0)
