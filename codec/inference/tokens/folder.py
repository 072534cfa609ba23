"""A folder of tokens: its header, and the model that it belongs to."""

import json
from pathlib import Path
from typing import Any

from codec import files, outputs
from codec.errors import CodecError, LaterVersion
from codec.families.identity import Fingerprint
from codec.inference.model import Model

FORMAT, VERSION = "encodec-jax tokens", 2
HEADER, INDEX, REMOVED, FAILED, CODES = "tokens.json", "index.jsonl", "removed.jsonl", "failed.txt", "codes"


def model_for(folder: Path, model: Model, bandwidth: float | None) -> Model:
    """The model with which to fill the folder, or an error if the folder is for other tokens or for something else.

    If `model` is the newest of a run that has been trained further, this is the run's model that began the folder.
    """
    stored = files.read_object(folder / HEADER)
    ours = stored.get("format") == FORMAT
    outputs.check_folder(folder, "codec tokenize", dict.fromkeys((HEADER, INDEX, REMOVED, FAILED, CODES), ours))
    if not ours:
        model.config.codebooks_at(bandwidth)
        return model
    if stored.get("version") not in (1, VERSION):
        raise LaterVersion(folder, stored.get("version"), VERSION)
    if model.run_link and not model.run_link.chosen:
        codebooks, _, weights = str(stored.get("model")).partition("-")
        model = model.writer_of(Fingerprint(codebooks, weights))
    header = _header(model, bandwidth)
    if changed := [key for key in header if key != "version" and stored.get(key) != header[key]]:
        raise CodecError(f"{folder} holds tokens that differ in {', '.join(changed)}. Choose another folder.")
    return model


def write_header(folder: Path, model: Model, bandwidth: float | None) -> None:
    files.write_text(folder / HEADER, json.dumps(_header(model, bandwidth), indent=2) + "\n")


def _header(model: Model, bandwidth: float | None) -> dict[str, Any]:
    config = model.config
    return {
        "format": FORMAT,
        "version": VERSION,
        "model": str(model.fingerprint),
        "codebooks": config.codebooks_at(bandwidth),
        "codebook_size": config.codebook_size,
        "sample_rate": config.sample_rate,
        "hop": config.hop,
    }
