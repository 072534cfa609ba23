"""Kill one of two training processes at random moments, then finish, and compare with an unbroken run.

python -m benchmarks.kills KILLS CONFIG [key=value]...
"""

import random
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from codec.files import DRAFTS
from codec.runs.folder import steps_in
from tests.support.processes import Process, started


def survives(folder: Path, kills: int, settings: Sequence[str]) -> bool:
    options = ["healthy", *settings, "train.steps=100000", "train.checkpoint_every=3", "train.log_every=1"]
    options += ["train.validate_every=0", "mesh.timeout_seconds=8"]
    draw, checkpoints = random.Random(0), folder / "broken" / "checkpoints"
    for kill in range(kills):
        before = steps_in(checkpoints)
        with started(folder, [[*options, "--out", folder / "broken"]] * 2) as processes:
            # Every other kill aims at a save; the rest fall anywhere in the two seconds after the next one.
            if kill % 2:
                wait_until(lambda: "Compiling" in processes[0].output and any(checkpoints.glob(DRAFTS)), processes[0])
            else:
                wait_until(lambda before=before: steps_in(checkpoints) != before, processes[0])
            time.sleep(draw.uniform(0, 0.3 if kill % 2 else 2))
            victim = draw.randrange(2)
            processes[victim].popen.kill()
            saving = any(checkpoints.glob(DRAFTS))
            assert processes[1 - victim].finish() != 0
            assert f"process {victim} is behind" in processes[1 - victim].output, processes[1 - victim].output
        print(f"kill {kill + 1}: process {victim}, in a save: {saving}, {steps_in(checkpoints)}")
    options.append(f"train.steps={steps_in(checkpoints)[-1] + 5}")
    for name in ("broken", "unbroken"):
        with started(folder, [[*options, "--out", folder / name]] * 2) as processes:
            assert [process.finish(1800) for process in processes] == [0, 0], processes[0].output
    first, second = ((folder / name / "model" / "model.safetensors").read_bytes() for name in ("broken", "unbroken"))
    return first == second


def wait_until(condition: Callable[[], bool], process: Process) -> None:
    while not condition():
        assert process.popen.poll() is None, process.output
        time.sleep(0.01)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        same = survives(Path(scratch), int(sys.argv[1]), sys.argv[2:])
    print("The weights are the unbroken run's, bit for bit." if same else "The weights differ.")
    sys.exit(not same)
