"""A folder of tokens: the names in it, and its header."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from codec import files, outputs
from codec.errors import CodecError, LaterVersion

if TYPE_CHECKING:
    from codec.inference.model import Model

FORMAT, VERSION = "encodec-jax tokens", 2
HEADER, FAILED = "tokens.json", "failed.txt"
INDEX, REMOVED, CODES = "index.jsonl", "removed.jsonl", "codes"
SHARDS, REMOVED_SHARDS = "data", "removed"
NPY, PARQUET = "npy", "parquet"

Row = dict[str, Any]
"""What is known of one recording, apart from its codes."""

_NAMES = {NPY: (HEADER, FAILED, INDEX, REMOVED, CODES), PARQUET: (HEADER, FAILED, SHARDS, REMOVED_SHARDS)}
_NUMBERS = ("codebooks", "codebook_size", "sample_rate", "hop")


def is_token_folder(folder: Path) -> bool:
    return files.read_object(folder / HEADER).get("format") == FORMAT


def read_header(folder: Path) -> dict[str, Any]:
    """Return the checked content of `tokens.json`, with the keys that earlier versions lack filled in."""
    if not folder.exists():
        raise CodecError(f"{folder} does not exist.")
    header: dict[str, Any] = {"layout": NPY, "finished": True} | files.read_object(folder / HEADER)
    if header.get("format") != FORMAT:
        raise CodecError(f"{folder} is not a folder from `codec tokenize`: it has no {HEADER} of that command's.")
    if header.get("version") not in (1, VERSION):
        raise LaterVersion(folder, header.get("version"), VERSION)
    wrong = [key for key in _NUMBERS if not (isinstance(header.get(key), int) and header[key] > 0)]
    if wrong or header["layout"] not in (NPY, PARQUET) or "-" not in str(header.get("model")):
        raise CodecError(f"{folder / HEADER} is damaged. Restore it, or tokenize into another folder.")
    return header


def layout_for(folder: Path, wanted: str | None) -> str:
    """Return the layout in which to fill the folder, or raise if it has another one or holds something else."""
    ours = is_token_folder(folder)
    layout = read_header(folder)["layout"] if ours else wanted or NPY
    if wanted not in (None, layout):
        raise CodecError(f"{folder} holds tokens in the format {layout}, not {wanted}. Choose another folder.")
    outputs.check_folder(folder, "codec tokenize", dict.fromkeys(_NAMES[layout], ours))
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
    from codec.families.identity import Fingerprint  # It imports JAX, which a reader of tokens does not need.

    codebooks, _, weights = header["model"].partition("-")
    return model.writer_of(Fingerprint(codebooks, weights))


def write_header(folder: Path, model: "Model", bandwidth: float | None, layout: str, finished: bool) -> None:
    header = {"format": FORMAT, "version": VERSION, "layout": layout, "finished": finished}
    files.write_text(folder / HEADER, json.dumps(header | _describe(model, bandwidth), indent=2) + "\n")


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
