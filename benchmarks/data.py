"""How many clips a second the loader gives with one worker and with two, and how long 100,000 files take to index.

python benchmarks/data.py

It makes its own files, runs on two cores, and takes about ten minutes. It fails if a target is missed.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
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
ROUNDS, BATCHES, WARM_UP_BATCHES = 5, 16, 4
"""Two workers finish their batches in pairs, so an odd number of them would misstate the rate."""
LEAST_SCALING, MOST_TRAINER_SHARE, MOST_COST_OF_MANY = 1.8, 0.1, 1.05
MP3S = {
    "MP3, constant bitrate": {"bitrate_mode": "CONSTANT", "compression_level": 0.5},
    "MP3, variable bitrate": {"bitrate_mode": "VARIABLE", "compression_level": 0.3},
}


class Speed(NamedTuple):
    clips_a_second: float
    trainer_share: float
    """The share of a core that the training process spends on 1,000 clips a second."""


@contextmanager
def loader(recordings: Sequence[Recording], workers: int) -> Iterator[tuple[Iterator, set[psutil.Process]]]:
    """Its batches after a warm-up, and its workers."""
    config, earlier = resolve(PRESET, [f"data.workers={workers}"]), psutil.Process().children()
    with ClipSampler(recordings, config).batches(range(10**6), range(config.train.batch_size)) as batches:
        for _ in range(WARM_UP_BATCHES):
            next(batches)
        yield batches, set(psutil.Process().children()) - set(earlier)


def measure(recordings: Sequence[Recording], workers: int) -> Speed:
    with loader(recordings, workers) as (batches, _):
        wall, cpu = time.perf_counter(), time.process_time()
        clips = sum(len(next(batches)) for _ in range(BATCHES))
        return Speed(clips / (time.perf_counter() - wall), 1000 * (time.process_time() - cpu) / clips)


def one_and_two(recordings: Sequence[Recording]) -> list[Speed]:
    """The medians for one worker and for two. They take turns, so that a slow spell of the machine falls on both."""
    rounds = [[measure(recordings, workers) for workers in (1, 2)] for _ in range(ROUNDS)]
    return [Speed(*map(statistics.median, zip(*speeds, strict=True))) for speeds in zip(*rounds, strict=True)]


def relative_cost(many: Sequence[Recording], few: Sequence[Recording]) -> float:
    """The workers' CPU time for a clip. The loaders run at once, since a machine drifts by more than they differ."""

    def seconds(*groups: set[psutil.Process]) -> np.ndarray:
        return np.array([sum(sum(worker.cpu_times()[:2]) for worker in group) for group in groups])

    with loader(many, 2) as (of_many, first), loader(few, 2) as (of_few, second):
        for _ in range(2):  # The first round uses up the batches that were read ahead.
            before = seconds(first, second)
            for _ in range(3 * BATCHES):
                next(of_many), next(of_few)
        for_many, for_few = seconds(first, second) - before
    return for_many / for_few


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
    print(f"| source | 1 worker | 2 workers | training process | a clip's cost in {MANY:,} files, over that in {FEW} |")
    print("|---|---|---|---|---|")
    for name, few in corpora.items():
        one, two = one_and_two(few)
        cost = relative_cost(linked(files[name], MANY), few) if name in MP3S else None
        scaling = two.clips_a_second / one.clips_a_second
        cells = [name, f"{one.clips_a_second:,.0f}", f"{two.clips_a_second:,.0f} ({scaling:.2f}x)"]
        cells += [f"{two.trainer_share:.1%}", f"{cost:.2f}" if cost else ""]
        print(f"| {' | '.join(cells)} |", flush=True)
        if name != "Prepared" and scaling < LEAST_SCALING:
            missed.append(f"{name}: two workers give less than {LEAST_SCALING} times the clips of one")
        if two.trainer_share > MOST_TRAINER_SHARE:
            missed.append(f"{name}: 1,000 clips a second take over {MOST_TRAINER_SHARE:.0%} of the trainer's core")
        if cost and cost > MOST_COST_OF_MANY:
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
