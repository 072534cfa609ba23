"""A real run on two processes, with ordinary and with local steps: the bytes that they exchange, and the scores.

    python -m benchmarks.local_steps [PRESET] [key=value ...]

The bytes are those that cross the loopback interface during each whole run, so nothing else should use it meanwhile.
"""

import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from codec.runs import models
from codec.runs.folder import Run

PROCESSES = 2
PERIODS = (1, 8)


def loopback_bytes() -> int:
    counters = psutil.net_io_counters(pernic=True)
    return sum(counter.bytes_sent for name, counter in counters.items() if name in ("lo", "lo0"))


def train(arguments: list[str], out: Path) -> None:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "codec", "train", *arguments, "--out", str(out)]
    command += ["--coordinator", f"127.0.0.1:{port}", "--num-processes", str(PROCESSES), "--process-id"]
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}
    started = [subprocess.Popen([*command, str(i)], env=environment, stdout=sys.stderr) for i in range(PROCESSES)]
    if any([process.wait() for process in started]):
        sys.exit("The run failed.")


def main(arguments: list[str]) -> None:
    rows = []
    for period in PERIODS:
        with tempfile.TemporaryDirectory() as folder:
            before = loopback_bytes()
            train([*arguments, f"mesh.sync_every={period}"], Path(folder, "run"))
            step, score = max(models.scores(Run(Path(folder, "run"))).items())
            rows.append(f"| {period} | {(loopback_bytes() - before) / step / 1e6:.3f} | {score:.4f} |")
    print("| `mesh.sync_every` | MB exchanged a step | mel distance |\n|---|---|---|", *rows, sep="\n")


if __name__ == "__main__":
    main(sys.argv[1:] or ["demo"])
