"""An evaluation's files: the JSON and the page."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from codec import files, outputs
from codec.evaluation import intervals, opus, page
from codec.evaluation.results import Evaluation
from codec.evaluation.tables import Row

FORMAT, VERSION = "encodec-jax scores", 1
SCORES, PAGE = "scores.json", "report.html"


def check_folder(folder: Path) -> None:
    """Only an earlier evaluation's files may be replaced."""
    start = b""
    if (folder / PAGE).is_file():
        with (folder / PAGE).open("rb") as file:
            start = file.read(200)
    ours = {SCORES: files.read_object(folder / SCORES).get("format") == FORMAT, PAGE: page.TITLE.encode() in start}
    outputs.check_folder(folder, "codec eval", ours)


def write(evaluation: Evaluation, rows: Sequence[Row], differences: Sequence[Row], source: str, folder: Path) -> None:
    content: dict[str, Any] = {
        "format": FORMAT,
        "version": VERSION,
        "source": source,
        "sample_rate": evaluation.sample_rate,
        "channels": evaluation.channels,
        "clips": evaluation.names,
        "left_out": evaluation.left_out,
        "opus": opus.settings(evaluation.sample_rate),
        "bootstrap": {"level": intervals.LEVEL, "resamples": intervals.RESAMPLES, "seed": intervals.SEED},
    }
    if evaluation.recogniser:
        said = [
            {"against": "transcript" if spoken.is_transcript else "original", "text": " ".join(spoken.words)}
            for spoken in evaluation.spoken
        ]
        content["wer"] = {"recogniser": evaluation.recogniser, "original": evaluation.original_wer(), "clips": said}
    texts = {
        SCORES: json.dumps(content | {"results": rows, "differences": differences}, indent=1) + "\n",
        PAGE: page.render(evaluation, rows, differences, source),
    }
    check_folder(folder)
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in texts.items():
        with outputs.published(folder / name, force=True) as place:
            files.write_text(place, text)
