"""The licence and the origin that a model's card states, which the cards of models made from it repeat."""

from contextlib import suppress

import yaml

from codec.errors import CodecError
from codec.formats.folders import Folder

Credit = dict[str, str]
"""The values of some keys of a card's metadata, under the hub's names."""
_KEYS = ("license", "license_name", "license_link", "base_model")


def read(folder: Folder, repository: str | None = None) -> Credit:
    """A model on the hub, in `repository`, is itself the base. A card that cannot be read states nothing."""
    from huggingface_hub import metadata_load

    stated = {}
    with suppress(CodecError, OSError, ValueError, yaml.YAMLError):
        stated = metadata_load(folder.need("README.md")) or {}
    stated |= {"base_model": repository} if repository else {}
    return {key: _as_text(stated[key]) for key in _KEYS if stated.get(key)}


def _as_text(value: object) -> str:
    return ", ".join(map(str, value)) if isinstance(value, list) else str(value)
