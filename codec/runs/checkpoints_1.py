"""Reading a checkpoint of version 1, which Orbax wrote: a Zarr array for each leaf, and a checksum for each."""

import json
import zlib
from pathlib import Path
from typing import Any

import numpy as np

INDEX = "_CHECKPOINT_METADATA"
_RENAMED = {"average.centroids": "average.codebook.centroids"}
"""The leaves whose name in the format is not their path in the state."""


def read(path: Path) -> dict[str, Any]:
    """The leaves by name. Raises ValueError for content that fails the checks."""
    import tensorstore  # It takes 16 MB, which every command would pay.

    try:
        checksums = dict(json.loads((path / INDEX).read_bytes())["custom_metadata"]["checksums"])
    except (ValueError, KeyError, TypeError):
        raise ValueError(f"{INDEX} cannot be understood") from None
    leaves = {}
    for name, checksum in checksums.items():
        # TensorStore would report a machine's passing trouble as it reports damage, so it is given the files' bytes.
        store = tensorstore.KvStore.open("memory://").result()
        for file in _files_below(folder := path / "state" / name):
            store[file.relative_to(folder).as_posix()] = file.read_bytes()
        try:
            leaf = tensorstore.open({"driver": "zarr3"}, kvstore=store).result().read().result()
        except ValueError:
            raise ValueError(f"the array {name} cannot be decoded") from None
        if zlib.crc32(np.ascontiguousarray(leaf).data) != checksum:
            raise ValueError(f"the checksum of {name} is wrong")
        leaves[_RENAMED.get(name, name)] = leaf
    return leaves


def _files_below(folder: Path) -> list[Path]:
    """Unlike `rglob`, this raises if a folder cannot be listed."""
    return [file for entry in folder.iterdir() for file in (_files_below(entry) if entry.is_dir() else [entry])]
