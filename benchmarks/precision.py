"""Whether a short adversarial run learns as well in bfloat16 as in float32, over three seeds.

    python -m benchmarks.precision TRAINING_SPEECH OTHER_VOICES FOLDER [key=value ...]

The recipe is `demo` with an LSTM, and with a narrow discriminator in the last 1,000 steps. The runs are kept in FOLDER,
and the same command again resumes them. Each model is scored at its highest bandwidth
on every FLAC file under OTHER_VOICES.
"""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pystoi

import codec
from codec.evaluation import metrics
from codec.files import read_rows

SEEDS = (0, 1, 2)
ADVERSARIAL = [
    "model.lstm_layers=1",
    "discriminator.start_step=301",
    "discriminator.windows=[512, 128]",
    "discriminator.filters=8",
    # With quieter clips or a lower rate, so narrow a discriminator would still be guessing at the end.
    "data.gain_db=[6, 18]",
    "optimizer.discriminator_learning_rate=3e-3",
    "train.steps=1300",
    "train.validate_every=0",
]


def scores(run: Path, voices: str) -> list[float]:
    """The means of SI-SNR, mel distance and STOI."""
    model, rows = codec.load(run), []
    rate = model.sample_rate
    for path in sorted(Path(voices).rglob("*.flac")):
        original = codec.read_audio(path, rate, 1)
        decoded = model.decode(model.encode(original, model.bandwidths[-1]))
        stoi = pystoi.stoi(original[0], decoded[0], rate)
        rows.append([metrics.si_snr(original, decoded), metrics.mel_distance(original, decoded, rate), stoi])
    return np.mean(rows, axis=0).tolist()


def main(speech: str, voices: str, folder: str, *overrides: str) -> None:
    print("| seed | precision | SI-SNR in dB | mel distance | STOI | discriminator's loss |")
    print("|---" * 6 + "|")
    for seed in SEEDS:
        for precision in ("float32", "bfloat16"):
            run = Path(folder, f"{precision}-{seed}")
            settings = [*ADVERSARIAL, *overrides, f"train.seed={seed}", f"train.precision={precision}"]
            command = [sys.executable, "-m", "codec", "train", "demo", *settings]
            subprocess.run([*command, "--data", speech, "--out", str(run)], stdout=sys.stderr, check=True)
            si_snr, mel, stoi = scores(run, voices)
            hinge = np.mean([row["loss/discriminator"] for row in read_rows(run / "metrics.jsonl")[-10:]])
            print(f"| {seed} | {precision} | {si_snr:.2f} | {mel:.3f} | {stoi:.3f} | {hinge:.2f} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
