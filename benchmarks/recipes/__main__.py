"""Train small.yaml once, and write its curves to a file for docs/plot_recipes.py.

    python -m benchmarks.recipes {ours,audiocraft,audiocraft_helped} SPEECH OUT.json [key=value]...

It runs in the reference environment. Both trainers get the same clips. `audiocraft_helped` is AudioCraft with two
things of ours: the first weights of our run with the same seed, and dead codes that stay replaced.
"""

import json
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import codec
from codec.config import Config, resolve

RECIPE = Path(__file__).with_name("small.yaml")


def train_ours(config: Config, on_log: Callable[[int, Mapping[str, float]], None]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        values = config.model_dump(mode="json")
        codec.train(
            RECIPE, data=values["data"].pop("sources"), out=Path(folder, "run"), overrides=values, on_log=on_log
        )


def main(trainer: str, speech: str, out: str, *overrides: str) -> None:
    config, rows = resolve(RECIPE, overrides, {"data": {"sources": [speech]}}), []

    def on_log(step: int, metrics: Mapping[str, float]) -> None:
        kept = {key: value for key, value in metrics.items() if key.startswith(("loss/", "valid/", "codebook/"))}
        rows.append({"step": step, "cpu_seconds": time.process_time()} | kept)

    if trainer == "ours":
        train_ours(config, on_log)
    else:
        from benchmarks.recipes import audiocraft

        audiocraft.train(config, on_log, helped={"audiocraft": False, "audiocraft_helped": True}[trainer])
    Path(out).write_text(json.dumps(rows))


if __name__ == "__main__":
    main(*sys.argv[1:])
