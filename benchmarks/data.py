"""How long 100,000 files take to index, and how many clips a second the loader gives from prepared audio.

python benchmarks/data.py MUSIC_FOLDER
"""

import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import soundfile

from codec.config import resolve
from codec.data import corpus, preparing, sources
from codec.data.clips import ClipSampler

FILES, STEPS = 100_000, 30


def indexing(folder: Path) -> None:
    soundfile.write(folder / "first.flac", np.random.default_rng(0).uniform(-0.1, 0.1, 1600), 16000)
    content = (folder / "first.flac").read_bytes()
    for index in range(FILES - 1):
        (place := folder / str(index // 1000)).mkdir(exist_ok=True)
        (place / f"{index}.flac").write_bytes(content)
    for when in ("at first", "from the cache"):
        started = time.perf_counter()
        print(f"{len(sources.index(str(folder)).recordings):,} indexed {when} in {time.perf_counter() - started:.1f} s")


def loading(music: str, folder: Path) -> None:
    config = resolve("encodec_24khz")
    preparing.prepare(sources.index(music), folder, config.model.sample_rate, config.model.channels, lambda *_: None)
    for name, source in (("files", music), ("prepared", str(folder))):
        recordings, started = sources.index(source).recordings, time.perf_counter()
        with ClipSampler(recordings, config).batches(range(STEPS), range(config.train.batch_size)) as batches:
            clips = sum(map(len, batches))
        print(
            f"{name} {corpus.amount(recordings)}: {clips / (time.perf_counter() - started):.0f} clips of 1 s a second"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryDirectory() as many:
        os.environ["XDG_CACHE_HOME"] = scratch
        indexing(Path(many))
        loading(sys.argv[1], Path(scratch, "prepared"))
