"""How long a million segments take to index in each layout, and how long training takes to start on them.

python benchmarks/segments.py [kaldi] [nemo] [lhotse] [csv] [train]

The corpus is 2,000 FLAC files of silence, each with 500 segments of 2 s and their transcripts. Every figure comes from
a process of its own, with an empty index cache. The targets for indexing are 120 s and 2 GB.
"""

import gzip
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import soundfile

FILES, SEGMENTS_A_FILE, SECONDS, RATE = 2000, 500, 2, 8000
TARGET_SECONDS, TARGET_GB = 120, 2
TEXT = "and this, said the reader, is what was heard in the segment {} of a long recording"
INDEX = f"""
import sys
from codec.data import sources
found = sources.index(sys.argv[1])
assert len(found.recordings) == {FILES * SEGMENTS_A_FILE} and all(item.text for item in found.recordings)
"""


def write_audio(folder: Path) -> None:
    """The files differ in a tag alone, which gives each its own identity."""
    with soundfile.SoundFile(folder / "0.flac", "w", RATE, 1) as first:
        first.title = "talk00000"
        first.write(np.zeros(SEGMENTS_A_FILE * SECONDS * RATE, np.int16))
    content = (folder / "0.flac").read_bytes()
    for file in range(FILES):
        (folder / f"{file}.flac").write_bytes(content.replace(b"talk00000", b"talk%05d" % file))


def segments() -> Iterator[tuple[str, int, float, str]]:
    """Each segment's id, file, start and transcript."""
    for file in range(FILES):
        for place in range(SEGMENTS_A_FILE):
            name = f"speaker{file:05}-{place:06}"
            yield name, file, float(place * SECONDS), TEXT.format(name)


def write_lines(path: Path, lines: Iterable[str]) -> Path:
    with gzip.open(path, "wt", compresslevel=1) if path.suffix == ".gz" else path.open("w") as file:
        file.writelines(f"{line}\n" for line in lines)
    return path


def kaldi(folder: Path) -> Path:
    write_lines(folder / "segments", (f"{name} r{file} {at} {at + SECONDS}" for name, file, at, _ in segments()))
    write_lines(folder / "text", (f"{name} {text}" for name, _, _, text in segments()))
    return write_lines(folder / "wav.scp", (f"r{file} {file}.flac" for file in range(FILES)))


def nemo(folder: Path) -> Path:
    rows = (
        {"audio_filepath": f"{file}.flac", "offset": at, "duration": SECONDS, "text": text}
        for _, file, at, text in segments()
    )
    return write_lines(folder / "train.json", map(json.dumps, rows))


def lhotse(folder: Path) -> Path:
    def cut(name: str, file: int, at: float, text: str) -> str:
        span = {"id": name, "start": at, "duration": SECONDS, "channel": 0}
        source = {"type": "file", "channels": [0], "source": f"{file}.flac"}
        recording = {"id": f"r{file}", "sources": [source], "sampling_rate": RATE, "channel_ids": [0]}
        supervision = span | {"recording_id": f"r{file}", "start": 0, "text": text, "language": "English"}
        return json.dumps(span | {"supervisions": [supervision], "recording": recording, "type": "MonoCut"})

    return write_lines(folder / "cuts.jsonl.gz", (cut(*segment) for segment in segments()))


def csv(folder: Path) -> Path:
    rows = (f'{file}.flac,{at},{at + SECONDS},"{text}"' for _, file, at, text in segments())
    return write_lines(folder / "list.csv", itertools.chain(["path,start,end,text"], rows))


def measure(what: str, folder: Path, *arguments: object) -> tuple[float, float]:
    """Run Python with these arguments. Returns the seconds and the peak memory in GB."""
    started = time.perf_counter()
    environment = os.environ | {"XDG_CACHE_HOME": tempfile.mkdtemp(dir=folder, prefix=".")}
    process = subprocess.Popen([sys.executable, *map(str, arguments)], env=environment)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"{what} failed.")
    seconds, gigabytes = time.perf_counter() - started, usage.ru_maxrss * 1024 / 1e9
    print(f"{what}: {seconds:.0f} s ({usage.ru_utime + usage.ru_stime:.0f} s of CPU), {gigabytes:.2f} GB", flush=True)
    return seconds, gigabytes


def main(chosen: list[str], folder: Path) -> None:
    write_audio(folder)
    missed = []
    for layout in (kaldi, nemo, lhotse, csv):
        if not chosen or layout.__name__ in chosen:
            seconds, gigabytes = measure(f"Indexing {layout.__name__}", folder, "-c", INDEX, layout(folder))
            if seconds > TARGET_SECONDS or gigabytes > TARGET_GB:
                missed.append(layout.__name__)
    if not chosen or "train" in chosen:
        train = ("-m", "codec", "train", "tiny", "train.validate_every=0")
        few = write_lines(folder / "few.txt", ["0.flac", "1.flac"])
        measure(
            "One step of `tiny` on two files", folder, *train, "train.steps=1", "--data", few, "--out", folder / "a"
        )
        many = (*train, "--data", kaldi(folder), "--out", folder / "b")
        measure("The same on the million segments", folder, *many, "train.steps=1")
        measure("Resuming for one more step", folder, *many, "train.steps=2")
    if missed:
        sys.exit(f"Over {TARGET_SECONDS} s or {TARGET_GB} GB: {', '.join(missed)}.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1:], Path(scratch))
