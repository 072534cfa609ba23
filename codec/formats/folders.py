"""A model's files, whether in a local folder or in a repository on the Hugging Face hub."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from codec.errors import CodecError


@dataclass(frozen=True)
class Folder:
    name: str
    find: Callable[[str], Path | None]
    """The local path of a file, fetched if need be, or None if there is no such file."""

    def __str__(self) -> str:
        return self.name

    def need(self, name: str) -> Path:
        if (path := self.find(name)) is None:
            raise CodecError(f"{self} lacks {name}.")
        return path

    def json(self, name: str) -> dict[str, Any] | None:
        if (path := self.find(name)) is None:
            return None
        try:
            content = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise CodecError(f"{name} in {self} is not valid JSON: {error}.") from None
        if not isinstance(content, dict):
            raise CodecError(f"{name} in {self} is not a JSON object.")
        return content


def local(path: Path) -> Folder:
    return Folder(str(path), lambda name: path / name if (path / name).is_file() else None)


def hub(repository: str) -> Folder:
    import huggingface_hub
    from huggingface_hub import errors

    def find(name: str) -> Path | None:
        try:
            return Path(huggingface_hub.hf_hub_download(repository, name))
        except (OSError, ValueError, errors.HfHubHTTPError, errors.EntryNotFoundError) as error:
            if isinstance(error, errors.EntryNotFoundError) and not isinstance(error, errors.LocalEntryNotFoundError):
                return None
            reason = str(error.__cause__ or error).strip().splitlines()[0]
            raise CodecError(
                f"{repository} is not a local path, and the Hugging Face hub did not give it: {reason}"
            ) from None

    return Folder(repository, find)
