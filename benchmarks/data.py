"""How many clips a second the loader gives with one worker and with two, and how long 100,000 files take to index.

python benchmarks/data.py

It makes its own files, runs on two cores, and takes about three minutes. It fails if a target is missed.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import soundfile

from codec import read_audio
from codec.config import resolve
from codec.data import SAMPLE, preparing, sources
from codec.data.clips import ClipSampler
from codec.data.corpus import Recording

PRESET, RATE, MINUTES = "encodec_24khz", 44100, 4
FEW, MANY, INDEXED = 20, 20_000, 100_000
ROUNDS, SECONDS, WARM_UP_BATCHES = 3, 1.5, 4
LEAST_SCALING, MOST_TRAINER_SHARE, LEAST_MANY_TO_FEW = 1.8, 0.1, 0.95
MP3S = {
    "MP3, constant bitrate": {"bitrate_mode": "CONSTANT", "compression_level": 0.5},
    "MP3, variable bitrate": {"bitrate_mode": "VARIABLE", "compression_level": 0.3},
}


class Speed(NamedTuple):
    clips_a_second: float
    clips_a_worker_second: float
    """Per second of the workers' CPU time, which other programs on the machine disturb less."""
    trainer_share: float
    """The share of a core that the training process spends on 1,000 clips a second."""


def measure(recordings: Sequence[Recording], workers: int) -> Speed:
    def clocks() -> np.ndarray:
        of_workers = sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children())
        return np.array([time.perf_counter(), of_workers, time.process_time()])

    config = resolve(PRESET, [f"data.workers={workers}"])
    with ClipSampler(recordings, config).batches(range(10**6), range(config.train.batch_size)) as batches:
        for _ in range(WARM_UP_BATCHES):
            next(batches)
        clips, before = 0, clocks()
        while time.perf_counter() - before[0] < SECONDS:
            clips += len(next(batches))
        wall, of_workers, of_trainer = clocks() - before
    return Speed(clips / wall, clips / of_workers, 1000 * of_trainer / clips)


def in_turns(*cases: tuple[Sequence[Recording], int]) -> list[Speed]:
    """Each case's medians. They take turns, so that a slow spell of the machine falls on all."""
    rounds = [[measure(*case) for case in cases] for _ in range(ROUNDS)]
    return [Speed(*map(statistics.median, zip(*speeds, strict=True))) for speeds in zip(*rounds, strict=True)]


def scaling_of_the_machine() -> float:
    """How much more work two processes that share nothing do than one. Two threads of one core are far from 2."""

    def seconds(count: int) -> float:
        program = "import time; begun = time.time(); sum(n * n for n in range(10**7)); print(time.time() - begun)"
        running = [subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) for _ in range(count)]
        return statistics.mean(float(process.communicate()[0]) for process in running)

    return statistics.median(2 * seconds(1) / seconds(2) for _ in range(ROUNDS))


def linked(file: Path, count: int) -> Sequence[Recording]:
    """A corpus of hard links. Each counts as a file of its own, and all are in the page cache."""
    (folder := file.with_name(f"{file.name}-{count}")).mkdir()
    for number in range(count):
        os.link(file, folder / f"{number}{file.suffix}")
    return sources.index(str(folder)).recordings


def write_music(path: Path, **options: object) -> Path:
    music = np.concatenate([read_audio(file, RATE, 2).T for file in sorted((SAMPLE / "music").iterdir())])
    with soundfile.SoundFile(path, "w", RATE, 2, **options) as file:
        file.write(np.resize(music, (60 * MINUTES * RATE, 2)))
    return path


def loading(folder: Path) -> list[str]:
    """Print a table. Returns the targets that were missed."""
    files = {"FLAC": write_music(folder / "a.flac")}
    files |= {name: write_music(folder / f"{number}.mp3", **MP3S[name]) for number, name in enumerate(MP3S)}
    model = resolve(PRESET).model
    flac, prepared = sources.index(str(files["FLAC"])), folder / "prepared"
    preparing.prepare(flac, prepared, model.sample_rate, model.channels, lambda *_: None)
    corpora = {"Prepared": sources.index(str(prepared)).recordings}
    corpora |= {name: linked(file, FEW) for name, file in files.items()}

    missed = []
    print(f"On these cores, two unrelated processes do {scaling_of_the_machine():.2f} times the work of one.")
    print(f"| source | 1 worker | 2 workers | 2 workers, {MANY:,} files | training process | a worker's CPU second |")
    print("|---|---|---|---|---|---|")
    for name, few in corpora.items():
        cases = [(few, 1), (few, 2), *([(linked(files[name], MANY), 2)] if name in MP3S else [])]
        one, two, *many = in_turns(*cases)
        scaling = two.clips_a_second / one.clips_a_second
        cells = [name, f"{one.clips_a_second:,.0f}", f"{two.clips_a_second:,.0f} ({scaling:.2f}x)"]
        cells += ["".join(f"{speed.clips_a_second:,.0f}" for speed in many), f"{two.trainer_share:.1%}"]
        cells += [", ".join(f"{speed.clips_a_worker_second:,.0f}" for speed in (one, two, *many))]
        print(f"| {' | '.join(cells)} |", flush=True)
        if name != "Prepared" and scaling < LEAST_SCALING:
            missed.append(f"{name}: two workers give less than {LEAST_SCALING} times the clips of one")
        if two.trainer_share > MOST_TRAINER_SHARE:
            missed.append(f"{name}: 1,000 clips a second take over {MOST_TRAINER_SHARE:.0%} of the trainer's core")
        if many and many[0].clips_a_second < LEAST_MANY_TO_FEW * two.clips_a_second:
            missed.append(f"{name}: {MANY:,} files are slower than {FEW}")
    return missed


def indexing(folder: Path) -> None:
    soundfile.write(folder / "first.flac", np.random.default_rng(0).uniform(-0.1, 0.1, 1600), 16000)
    content = (folder / "first.flac").read_bytes()
    for index in range(INDEXED - 1):
        (place := folder / str(index // 1000)).mkdir(exist_ok=True)
        (place / f"{index}.flac").write_bytes(content)
    for when in ("at first", "from the cache"):
        started = time.perf_counter()
        print(f"{len(sources.index(str(folder)).recordings):,} indexed {when} in {time.perf_counter() - started:.1f} s")


if __name__ == "__main__":
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryDirectory() as small_files:
        os.environ["XDG_CACHE_HOME"] = scratch
        misses = loading(Path(scratch))
        indexing(Path(small_files))
    sys.exit("\n".join(f"Missed: {miss}." for miss in misses) or None)
