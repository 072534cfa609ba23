"""`codec.load`."""

import os

from codec.coding.model import Model
from codec.convert import detect


def load(source: str | os.PathLike[str], preset: str | None = None) -> Model:
    """A model from a run, a native folder, another tool's checkpoint or a Hugging Face hub id.

    `preset`, a name or a YAML file, gives the architecture of a checkpoint that does not state its own.
    """
    return detect.read(os.fspath(source), preset).model
