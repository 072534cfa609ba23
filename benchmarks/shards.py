"""How many one-second clips a second the loader gives from shards of FLAC, and in how much memory.

python benchmarks/shards.py

The corpus is 4,000 utterances of 6 s at 16 kHz, made from the bundled speech. It is larger than what the loader keeps
unpacked. Exits with status 1 if tar shards give fewer than 300 clips a second.
"""

import io
import multiprocessing
import os
import resource
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import soundfile

from codec.audio.reading import read_audio
from codec.config import resolve
from codec.data import SAMPLE, members, sources
from codec.data.clips import ClipSampler

UTTERANCES, UTTERANCE_SECONDS, RATE, SHARDS = 4000, 6, 16000, 4
LOADING_SECONDS, BATCH_SIZE = 8, 4
TARGET = 300
PARQUET = {
    "parquet, uncompressed": (SHARDS, {"compression": "none", "row_group_size": 100}),
    "parquet, Snappy, row groups of 100": (SHARDS, {"row_group_size": 100}),
    "parquet, Snappy, one row group": (1, {}),
}


def write_sources(folder: Path) -> None:
    import pyarrow.parquet

    speech = np.concatenate([read_audio(path, RATE, 1)[0] for path in sorted((SAMPLE / "speech").iterdir())])
    contents = []
    for start in np.linspace(0, len(speech) - UTTERANCE_SECONDS * RATE, UTTERANCES).astype(int):
        soundfile.write(file := io.BytesIO(), speech[start : start + UTTERANCE_SECONDS * RATE], RATE, format="FLAC")
        contents.append(file.getvalue())
    print(f"{UTTERANCES:,} utterances in {sum(map(len, contents)) / 1e6:.0f} MB", flush=True)
    for name, mode, options in (("tar", "w", {}), ("tar.gz", "w:gz", {"compresslevel": 1})):
        (folder / name).mkdir()
        for shard in range(SHARDS):
            with tarfile.open(folder / name / f"{shard}.{name}", mode, **options) as tar:
                for number, content in enumerate(contents[shard::SHARDS]):
                    header = tarfile.TarInfo(f"{number}.flac")
                    header.size = len(content)
                    tar.addfile(header, io.BytesIO(content))
    for name, (shards, options) in PARQUET.items():
        (folder / name).mkdir()
        for shard in range(shards):
            table = pyarrow.table({"audio": [{"bytes": content} for content in contents[shard::shards]]})
            pyarrow.parquet.write_table(table, folder / name / f"{shard}.parquet", **options)


def measure(source: Path) -> float:
    """Prints a source's figures, and returns its clips a second."""
    started = time.perf_counter()
    recordings = sources.index(str(source)).recordings
    indexing = time.perf_counter() - started

    started = time.perf_counter()
    for item in recordings:
        item.checksum()
    in_order = time.perf_counter() - started

    sampler, clips = ClipSampler(recordings, resolve("encodec_24khz")), 0
    started, cpu_started = time.perf_counter(), time.process_time()
    with sampler.batches(range(10**6), range(BATCH_SIZE)) as batches:
        while time.perf_counter() - started < LOADING_SECONDS:
            clips += len(next(batches))
        speed, cpu_speed = clips / (time.perf_counter() - started), clips / (time.process_time() - cpu_started)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
    print(
        f"{source.name}: {speed:.0f} clips a second, {cpu_speed:.0f} a CPU second; indexed in {indexing:.1f} s; all "
        f"bytes in order in {in_order:.1f} s; peak {peak:.0f} MB"
        + ("; start-up advises to prepare it" if members.slow_to_sample(recordings) else ""),
        flush=True,
    )
    return speed


def in_own_process(function: Callable[[Path], Any], path: Path) -> Any:
    """A process's peak memory never falls, so each measurement needs a new one."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, path).result()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_CACHE_HOME"] = scratch
        in_own_process(write_sources, Path(scratch))
        speeds = {name: in_own_process(measure, Path(scratch, name)) for name in ("tar", "tar.gz", *PARQUET)}
    if speeds["tar"] < TARGET:
        sys.exit(f"Tar shards gave {speeds['tar']:.0f} clips a second. The target is {TARGET}.")
