"""Time and peak memory of `codec tokenize` for 5,000 and for 50,000 short clips.

    python -m benchmarks.tokens [npy|parquet]

The clips are WAV files of 0.05 s and the model is `tiny`, so that the cost of a recording shows, and not the network's.
Ten times the clips may take at most 11 times the CPU seconds, and 1.15 times the memory.
"""

import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import soundfile

import codec
from benchmarks import whole_process
from codec.config import resolve
from tests.support.cases import random_model

_WARM_UP, _LEAST, _FEW, _MANY = 100, 200, 5000, 50_000


def write_clips(folder: Path, count: int) -> None:
    random = np.random.default_rng(count)
    for number in range(count):
        (path := folder / str(number // 1000) / f"{number}.wav").parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            soundfile.write(file, random.uniform(-0.3, 0.3, 400), 8000, format="WAV")


def main(folder: Path, layout: str = "npy") -> None:
    model, figures = random_model(resolve("tiny").model).save(folder / "model"), {}
    environment = os.environ | {"XDG_CACHE_HOME": str(folder / "cache")}
    # The first corpus fills the compilation cache, and the second shows what starting costs.
    for count in (_WARM_UP, _LEAST, _FEW, _MANY):
        write_clips(source := folder / f"audio-{count}", count)
        command = [sys.executable, "-m", "codec", "tokenize", source, folder / str(count), "-m", model]
        found = figures[count] = whole_process.measure([*command, "--format", layout], environment)
        assert len(codec.Tokens(folder / str(count))) == count
        print(f"{layout}, {count:,} clips: {found['seconds']:.1f} s, {found['cpu_seconds']:.1f} CPU s, ", end="")
        print(f"{found['bytes'] / 1e6:.0f} MB", flush=True)
    ratios = {key: figures[_MANY][key] / figures[_FEW][key] for key in figures[_FEW]}
    # The fixed cost of starting would hide a cost per clip that grows.
    cpu = {count: found["cpu_seconds"] for count, found in figures.items()}
    few, many = ((cpu[count] - cpu[_LEAST]) / (count - _LEAST) for count in (_FEW, _MANY))
    print(f"{ratios['seconds']:.1f}x the time, {ratios['cpu_seconds']:.1f}x the CPU, {ratios['bytes']:.2f}x the memory")
    print(f"Each further clip takes {1000 * few:.2f} and {1000 * many:.2f} CPU ms")
    sys.exit(0 if ratios["cpu_seconds"] <= 11 and ratios["bytes"] <= 1.15 else "The target is missed.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), *sys.argv[1:])
