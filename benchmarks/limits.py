"""How quickly, and in how much memory, small inputs that ask for gigabytes are refused.

python -m benchmarks.limits
"""

import gzip
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import soundfile

import codec
from benchmarks.whole_process import measure
from codec import files
from codec.formats import native
from tests.bitstream.test_packets import skipping
from tests.config.test_config import BOMB
from tests.support.cases import LIKE_24KHZ, random_model
from tests.support.shard_files import BOMBS

with tempfile.TemporaryDirectory() as scratch:
    folder = Path(scratch)
    native.save(random_model(LIKE_24KHZ), folder / "model")
    soundfile.write(folder / "slow.wav", np.zeros(35_000), 1)
    (folder / "blank.txt.gz").write_bytes(gzip.compress(b"\n" * 20_000_000))
    (folder / "anchors.yaml").write_text(BOMB)
    (folder / "deep.yaml").write_text("train: " + "[" * 100_000)
    train = ["train", "--out", folder / "run"]
    cases = {
        "a batch of 1e9": [*train, "encodec_24khz", "train.batch_size=1e9"],
        "k-means on 1e10 frames": [*train, "encodec_24khz", "quantizer.kmeans_frames=1e10"],
        "1,024 filters and 8 LSTM layers": [*train, "encodec_24khz", "model.filters=1024", "model.lstm_layers=8"],
        "a WAV at 1 Hz": ["compress", folder / "slow.wav", "-m", folder / "model"],
        "20 million gzipped newlines": [*train, "encodec_24khz", "--data", folder / "blank.txt.gz"],
        "nested anchors": [*train, folder / "anchors.yaml"],
        "deep YAML": [*train, folder / "deep.yaml"],
    }
    for name, write in BOMBS.items():
        write(folder / name)
        cases[name] = ["tokenize", folder / name, folder / "tokens", "-m", folder / "model"]
    for name in ("member.tar.bz2", "headers.tar.bz2"):
        (four := folder / f"four-{name.partition('.')[0]}").mkdir()
        for number in range(4):
            BOMBS[name](four / f"{number}.tar.bz2")
        cases[f"four of {name}"] = [*train, "encodec_24khz", "--data", four]
    command, model = [sys.executable, "-m", "codec"], ["-m", folder / "model"]
    soundfile.write(folder / "short.wav", np.zeros(1000), 8000)
    subprocess.run([*command, "tokenize", folder / "short.wav", folder / "long", *model], check=True)
    index = folder / "long" / "index.jsonl"
    files.write_rows(index, [row | {"length": 10**15} for row in files.read_rows(index, [])])
    cases["a token row of 1e15 samples"] = ["detokenize", folder / "long", folder / "audio", *model]
    (folder / "packets").write_bytes(b"".join(skipping(codec.load(folder / "model"), 200, 1000)))
    cases["packets that skip numbers"] = ["stream", "decode", *model]
    for name, arguments in cases.items():
        with open(folder / "packets", "rb") as packets:
            result = measure([*command, *arguments], status=1, stdin=packets)
        times = f"{result['seconds']:.1f} s ({result['cpu_seconds']:.1f} s of CPU)"
        print(f"{name}: {times}, {result['bytes'] / 1e6:.0f} MB", flush=True)
