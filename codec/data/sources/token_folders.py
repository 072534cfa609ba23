"""Telling a token folder from audio. Its parquet shards and its index look like sources, and must not be read so."""

import os
from pathlib import Path

from codec import files

FORMAT = "encodec-jax tokens"
HEADER, FAILED = "tokens.json", "failed.txt"
INDEX, REMOVED, CODES = "index.jsonl", "removed.jsonl", "codes"
SHARDS, REMOVED_SHARDS = "data", "removed"
NPY, PARQUET = "npy", "parquet"
NAMES = {NPY: (HEADER, FAILED, INDEX, REMOVED, CODES), PARQUET: (HEADER, FAILED, SHARDS, REMOVED_SHARDS)}
"""What `codec tokenize` writes in each layout. The folder may hold other things too, even the audio itself."""


def is_token_folder(folder: Path) -> bool:
    return bool(own_names(folder))


def own_names(folder: Path) -> tuple[str, ...]:
    """The names in the folder that belong to its tokens. There are none unless it is a token folder."""
    header = files.read_object(folder / HEADER) if os.access(folder / HEADER, os.R_OK) else {}
    if header.get("format") != FORMAT:
        return ()
    return NAMES[PARQUET if header.get("layout") == PARQUET else NPY]


def owner_of(path: Path) -> Path | None:
    """The token folder of which `path` is a part, such as its index, a shard or an array, or None."""
    path = Path(os.path.abspath(path))
    parts = (path, path.parent, *(folder for folder in path.parents if folder.name == CODES))
    return next((part.parent for part in parts if part.name in own_names(part.parent)), None)
