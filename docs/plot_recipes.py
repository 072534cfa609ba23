"""Draw recipes.png for quality.md, and print its table: `python docs/plot_recipes.py FOLDER`. It needs matplotlib.

FOLDER holds the files of benchmarks/recipes, each named RECIPE-SEED.json.
"""

import json
import sys
from collections import defaultdict
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

SMOOTHED = 100
"""Steps, for the figures of single batches."""
PANELS = {
    "valid/mel_distance": "Validation mel distance",
    "valid/si_snr": "Validation SI-SNR (dB)",
    "loss/discriminator": "The discriminator's loss (2 is chance)",
}


def curve(rows: list[dict[str, float]], prefix: str) -> np.ndarray:
    """The steps and the values of the metric whose name starts with `prefix`."""
    points = np.array([(row["step"], value) for row in rows for key, value in row.items() if key.startswith(prefix)])
    span = SMOOTHED if prefix.startswith("loss/") else 1
    return np.array([np.convolve(column, np.ones(span) / span, "valid") for column in points.T])


recipes = defaultdict(list)
for path in sorted(Path(sys.argv[1]).glob("*.json")):
    recipes[path.stem.rpartition("-")[0]].append(json.loads(path.read_bytes()))

figure, grid = plt.subplots(1, len(PANELS), figsize=(11, 3.2), layout="constrained")
for colour, (name, runs) in enumerate(recipes.items()):
    print(f"{name}: {np.mean([rows[-1]['cpu_seconds'] for rows in runs]) / 60:.1f} CPU-minutes")
    for axes, (prefix, title) in zip(grid, PANELS.items(), strict=True):
        curves = [curve(rows, prefix) for rows in runs]
        for seed, (steps, values) in enumerate(curves):
            axes.plot(steps, values, f"C{colour}", linewidth=1, label=None if seed else name)
        axes.set_title(title, fontsize=10)
        ends = [values[-1] for _, values in curves]
        print(f"  {title}: {np.mean(ends):.2f} ({min(ends):.2f} to {max(ends):.2f})")
figure.legend(loc="outside upper center", ncols=len(recipes), fontsize=9, frameon=False)
figure.supxlabel("Step", fontsize=10)
figure.savefig(Path(__file__).with_name("recipes.png"), dpi=90)
