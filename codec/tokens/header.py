"""A folder of tokens: its header, and which shards it should have."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from codec import files, outputs
from codec.data.sources.token_folders import (
    FAILED,
    FORMAT,
    HEADER,
    NAMES,
    NPY,
    PARQUET,
    REMOVED_SHARDS,
    SHARDS,
    is_token_folder,
    owner_of,
)
from codec.errors import CodecError, LaterVersion

if TYPE_CHECKING:
    from codec.inference.model import Model

VERSION = 3

Row = dict[str, Any]
"""What is known of one recording, apart from its codes."""
Coded = tuple[Row, np.ndarray]
"""A recording's row, and its codes as [codebooks, frames]."""

_SHARD_PATTERN = "[0-9][0-9][0-9][0-9][0-9]*.parquet"
_MISSING_NAMED = 5
_NUMBERS = ("codebooks", "codebook_size", "sample_rate", "hop")
_NEEDED = {"name": str, "frames": int, "length": int}
_NEEDED_WITH_A_PATH = {"path": str, "source": str, "identity": str}
_OPTIONAL = {"text": str, "columns": dict, "root": str, "location": str}


def read_header(folder: Path) -> dict[str, Any]:
    """Return the checked content of `tokens.json`, with the keys that earlier versions lack filled in."""
    if not folder.exists():
        raise CodecError(f"{folder} does not exist.")
    header: dict[str, Any] = {"layout": NPY, "finished": True} | files.read_object(folder / HEADER)
    if header.get("format") != FORMAT:
        if owner := owner_of(folder):
            raise CodecError(f"{folder} is only a part of a token folder. Give the whole folder, {owner}.")
        raise CodecError(f"{folder} is not a folder from `codec tokenize`: it has no {HEADER} of that command's.")
    if header.get("version") not in range(1, VERSION + 1):
        raise LaterVersion(folder, header.get("version"), VERSION)
    wrong = [key for key in _NUMBERS if not (isinstance(header.get(key), int) and header[key] > 0)]
    shards = header.get("shards", [])
    wrong += [] if isinstance(shards, list) and all(isinstance(number, int) for number in shards) else ["shards"]
    if wrong or header["layout"] not in (NPY, PARQUET) or "-" not in str(header.get("model")):
        raise CodecError(f"{folder / HEADER} is damaged. Restore it, or tokenize into another folder.")
    return header


def check_row(row: Row) -> Row:
    """Return a stored row, or raise ValueError. A folder may have been edited, or come from a stranger."""
    kinds = _NEEDED | (_NEEDED_WITH_A_PATH if "path" in row or "root" in row else {})
    for key, kind in (kinds | {key: kind for key, kind in _OPTIONAL.items() if row.get(key) is not None}).items():
        if type(row.get(key)) is not kind:
            raise ValueError(f"a row's {key} is {row.get(key)!r:.80}, and not of type {kind.__name__}")
    return row


def layout_for(folder: Path, wanted: str | None) -> str:
    """Return the layout in which to fill the folder, or raise if it has another one or holds something else."""
    ours = is_token_folder(folder)
    layout = read_header(folder)["layout"] if ours else wanted or NPY
    if wanted not in (None, layout):
        raise CodecError(f"{folder} holds tokens in the format {layout}, not {wanted}. Choose another folder.")
    outputs.check_folder(folder, "codec tokenize", dict.fromkeys(NAMES[layout], ours))
    return layout


def model_for(folder: Path, model: "Model", bandwidth: float | None) -> "Model":
    """Return the model with which to fill the folder, or raise if the folder holds other tokens.

    If `model` is the newest of a run that has been trained further, this is the run's model that began the folder.
    """
    if not is_token_folder(folder):
        model.config.codebooks_at(bandwidth)
        return model
    stored = read_header(folder)
    if model.run_link and not model.run_link.chosen:
        model = writer_of(stored, model)
    if changed := [key for key, value in _describe(model, bandwidth).items() if stored[key] != value]:
        raise CodecError(f"{folder} holds tokens that differ in {', '.join(changed)}. Choose another folder.")
    return model


def writer_of(header: dict[str, Any], model: "Model") -> "Model":
    """Return the model that the header names, if `model` is from a run that has it, and otherwise `model`."""
    from codec.identity import Fingerprint  # It imports JAX, which a reader of tokens does not need.

    codebooks, _, weights = header["model"].partition("-")
    return model.writer_of(Fingerprint(codebooks, weights))


def write_header(folder: Path, model: "Model", bandwidth: float | None, layout: str, finished: bool) -> None:
    header = {"format": FORMAT, "version": VERSION, "layout": layout, "finished": finished}
    header |= _describe(model, bandwidth)
    if finished and layout == PARQUET:
        header["shards"] = shard_numbers(folder / SHARDS)
    files.write_text(folder / HEADER, json.dumps(header, indent=2) + "\n")


def shards_in(folder: Path) -> list[Path]:
    """Return the parquet shards in `data` or `removed`, in order."""
    paths = (path for path in folder.glob(_SHARD_PATTERN) if path.stem.isdecimal())
    return sorted(paths, key=lambda path: int(path.stem))


def shard_numbers(folder: Path) -> list[int]:
    return [int(path.stem) for path in shards_in(folder)]


def missing_shards(folder: Path, header: dict[str, Any]) -> str:
    """Return the names of the shards that a finished folder has lost, for a message, or "" if it has them all."""
    if header["layout"] != PARQUET or not header["finished"]:
        return ""
    present = set(shard_numbers(folder / SHARDS))
    if "shards" in header:
        expected = set(header["shards"])
    else:  # A header that lists no shards leaves only the gaps in their numbers to go by.
        expected = {*range(min(max(present, default=0), 100_000))} - {*shard_numbers(folder / REMOVED_SHARDS)}
    names = [f"{SHARDS}/{number:05}.parquet" for number in sorted(expected - present)]
    more = len(names) - _MISSING_NAMED
    return ", ".join(names[:_MISSING_NAMED]) + (f" and {more:,} more" if more > 0 else "")


def failures(folder: Path) -> Iterator[str]:
    """Yield the lines of `failed.txt`."""
    if (folder / FAILED).exists():
        with (folder / FAILED).open(encoding="utf-8", errors="surrogateescape") as file:
            yield from file


def _describe(model: "Model", bandwidth: float | None) -> dict[str, Any]:
    config = model.config
    return {
        "model": str(model.fingerprint),
        "codebooks": config.codebooks_at(bandwidth),
        "codebook_size": config.codebook_size,
        "sample_rate": config.sample_rate,
        "hop": config.hop,
    }
