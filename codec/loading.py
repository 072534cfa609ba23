"""`codec.load`."""

import os
from pathlib import Path

from codec.coding.model import Model
from codec.convert import native
from codec.errors import CodecError


def load(source: str | os.PathLike[str]) -> Model:
    """A model from a run or a native folder."""
    path = Path(source).expanduser()
    for folder in (path, path / "model"):
        if (folder / "config.json").is_file():
            return native.load(folder)
    raise CodecError(f"{source} is neither a run with a checkpoint nor a model folder.")
