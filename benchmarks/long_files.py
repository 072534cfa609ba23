"""Peak memory and time of `codec compress` and `codec decompress` for 3 and for 30 minutes of audio.

    python -m benchmarks.long_files PRESET [model.key=value]...

The model has random weights, which cost the same.
"""

import sys
import tempfile
from pathlib import Path

import soundfile

from benchmarks import whole_process
from codec.config import resolve
from codec.formats import native
from tests.support.cases import random_model, real_audio


def measure(*arguments: object) -> tuple[float, float]:
    """Seconds and peak megabytes of one command."""
    found = whole_process.measure([sys.executable, "-m", "codec", *arguments])
    return found["seconds"], found["bytes"] / 1e6


def main(folder: Path, preset: str, *overrides: str) -> None:
    config, figures = resolve(preset, overrides).model, {}
    native.save(random_model(config), folder / "model")
    piece = real_audio(config, 6 * config.sample_rate)[0].T
    # The first, short recording fills the compilation cache.
    for minutes in (0.3, 3, 30):
        with soundfile.SoundFile(folder / "in.wav", "w", config.sample_rate, config.channels) as file:
            for _ in range(round(10 * minutes)):
                file.write(piece)
        for command, name in (("compress", "in.wav"), ("decompress", "in.ecdc")):
            figures[command, minutes] = measure(command, folder / name, "-m", folder / "model", "-f")
    for command in ("compress", "decompress"):
        (short, small), (long, large) = figures[command, 3], figures[command, 30]
        print(f"{preset} {command}: {short:.0f} s and {long:.0f} s ({long / short:.1f}x); ", end="")
        print(f"{small:.0f} MB and {large:.0f} MB ({large / small:.2f}x)")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), *sys.argv[1:])
