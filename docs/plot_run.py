"""Draw a run's curves for guides/train.md: `python docs/plot_run.py RUN`. It needs matplotlib."""

import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

from codec.files import read_rows

SMOOTHED = 5
"""Rows of metrics.jsonl, each of which is one small batch."""

run = Path(sys.argv[1])
metrics, scores = read_rows(run / "metrics.jsonl"), read_rows(run / "validation.jsonl")[1:]
panels = {
    "Training losses": (metrics, ["loss/mel", "loss/waveform"]),
    "Validation mel distance": (scores, [key for key in scores[0] if "mel_distance" in key]),
    "Validation SI-SNR (dB)": (scores, [key for key in scores[0] if "si_snr" in key]),
    "Codebook perplexity": (metrics, ["codebook/perplexity", "codebook/lowest_perplexity"]),
    "Commitment": (metrics, ["loss/commitment"]),
    "Gradient norm": (metrics, ["train/gradient_norm"]),
}
figure, grid = plt.subplots(2, 3, figsize=(11, 5.5), sharex=True, layout="constrained")
for axes, (title, (rows, keys)) in zip(grid.flat, panels.items(), strict=True):
    for key in keys:
        points = np.array([(row["step"], row[key]) for row in rows if key in row])
        span = SMOOTHED if rows is metrics else 1
        axes.plot(*(np.convolve(column, np.ones(span) / span, "valid") for column in points.T), label=key)
    axes.set_title(title, fontsize=10)
    axes.legend(fontsize=8, frameon=False)
figure.supxlabel("Step", fontsize=10)
figure.savefig(Path(__file__).with_name("speech-run.png"), dpi=90)
