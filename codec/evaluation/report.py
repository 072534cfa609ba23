"""An evaluation's files: the JSON, the page and any saved audio, which appear together."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from codec import files, outputs
from codec.evaluation import intervals, opus, page, saving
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


@contextmanager
def draft(folder: Path) -> Iterator[Path]:
    """Yield a place for the files. They replace an earlier evaluation's in `folder` only if the block succeeds."""
    with files.naming(folder), files.workspace(folder) as workspace:
        yield workspace
        check_folder(folder)
        if (workspace / saving.FOLDER).exists():
            saving.check_folder(folder)
            files.sync(workspace / saving.FOLDER)
        try:
            _move(workspace, folder)
        finally:
            _move(workspace, folder)  # If a signal came between two renames.


def _move(workspace: Path, folder: Path) -> None:
    if (workspace / saving.FOLDER).exists() and (folder / saving.FOLDER).exists():
        (folder / saving.FOLDER).rename(workspace / "earlier")
    for name in (saving.FOLDER, SCORES, PAGE):
        if (workspace / name).exists():
            (workspace / name).replace(folder / name)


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
    scores = json.dumps(content | {"results": rows, "differences": differences}, indent=1)
    files.write_text(folder / SCORES, scores + "\n")
    files.write_text(folder / PAGE, page.render(evaluation, rows, differences, source))
