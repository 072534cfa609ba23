"""A model's files, whether in a local folder or in a repository on the Hugging Face hub."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Any

from codec.errors import CodecError

_NO_ACCESS = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND)
"""The hub answers alike for a repository that does not exist and one that this user may not see."""
_ACCESS_ADVICE = "Check the name. A private or gated model needs `hf auth login`, with an account that has access."


@dataclass(frozen=True)
class Folder:
    origin: object
    """What messages call the folder, through `str`."""
    find: Callable[[str], Path | None]
    """The local path of a file, fetched if need be, or None if there is no such file."""

    def __str__(self) -> str:
        return str(self.origin)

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
    return Folder(path, lambda name: path / name if (path / name).is_file() else None)


def hub(repository: str, main_files: Sequence[str]) -> Folder:
    """A repository on the hub. If the hub does not answer, its cached copy serves, provided it has a main file."""
    files = _HubFiles(repository, main_files)
    return Folder(files, files.find)


class _HubFiles:
    def __init__(self, repository: str, main_files: Sequence[str]) -> None:
        self._repository, self._main_files = repository, main_files
        self._failure: str | None = None
        """Why the hub did not answer. From then on only the cache is asked, since each attempt can take long."""

    def __str__(self) -> str:
        if self._failure is None:
            return self._repository
        return f"the cached copy of {self._repository} (the Hugging Face hub did not give it: {self._failure})"

    def find(self, name: str) -> Path | None:
        import huggingface_hub
        from huggingface_hub import errors

        if self._failure is not None:
            return self._cached(name)
        try:
            return Path(huggingface_hub.hf_hub_download(self._repository, name))
        except (OSError, ValueError, errors.HfHubHTTPError, errors.EntryNotFoundError) as error:
            if isinstance(error, errors.EntryNotFoundError) and not isinstance(error, errors.LocalEntryNotFoundError):
                return None
            reason = _reason(error)
            no_answer = isinstance(error, errors.LocalEntryNotFoundError | errors.HfHubHTTPError)
            if no_answer and any(self._cached(main) for main in self._main_files):
                self._failure = reason
                return None
            advice = f" {_ACCESS_ADVICE}" if _status(error) in _NO_ACCESS else ""
            raise CodecError(
                f"{self._repository} is not a local path, and the Hugging Face hub did not give it: {reason}.{advice}"
            ) from None

    def _cached(self, name: str) -> Path | None:
        import huggingface_hub

        path = huggingface_hub.try_to_load_from_cache(self._repository, name)
        return Path(path) if isinstance(path, str) else None


def _status(error: BaseException) -> int | None:
    """The HTTP status behind a failed download, if there was an answer."""
    responses = (getattr(link, "response", None) for link in (error, error.__cause__))
    return next((response.status_code for response in responses if response is not None), None)


def _reason(error: BaseException) -> str:
    """Why a download failed, in a few words. The client writes `None` where the server gave no explanation."""
    first_line = str(error.__cause__ or error).strip().partition("\n")[0]
    return first_line.removesuffix(".").removesuffix(": None").partition(" for url ")[0]
