"""A model's files, whether in a local folder or in a repository on the Hugging Face hub."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from codec.errors import CodecError

_NO_ACCESS = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND)
"""The hub answers alike for a repository that does not exist and one that this user may not see."""
_ACCESS_ADVICE = "Check the name. A private or gated model needs `hf auth login`, with an account that has access."
_PART = r"\w[\w.-]*"
_HUB_ID = rf"({_PART}/{_PART})((?:/{_PART})*)(?:@(refs/pr/\d+|\w[\w.%+-]*)((?:/{_PART})*))?"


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


class HubId(NamedTuple):
    text: str
    repository: str
    subfolder: str
    revision: str | None


def hub_id(source: str) -> HubId | None:
    """Read `owner/name`, with any `/subfolder` and `@revision`. If `owner` exists here, it is a local path instead."""
    match = re.fullmatch(_HUB_ID, source)
    if match is None or Path(source.partition("/")[0]).exists():
        return None
    repository, before, revision, after = match.groups("")
    return HubId(source, repository, (before + after).lstrip("/"), unquote(revision) or None)


def hub(place: HubId, main_files: Sequence[str]) -> Folder:
    """A folder on the hub. If the hub does not answer, its cached copy serves, provided it has a main file."""
    files = _HubFiles(place, main_files)
    return Folder(files, files.find)


class _HubFiles:
    def __init__(self, place: HubId, main_files: Sequence[str]) -> None:
        self._place, self._main_files = place, main_files
        self._failure: str | None = None
        """Why the hub did not answer. From then on only the cache is asked, since each attempt can take long."""

    def __str__(self) -> str:
        if self._failure is None:
            return self._place.text
        return f"the cached copy of {self._place.text} (the Hugging Face hub did not give it: {self._failure})"

    def find(self, name: str) -> Path | None:
        from huggingface_hub import errors, hf_hub_download

        if self._failure is not None:
            return self._cached(name)
        try:
            return Path(hf_hub_download(self._place.repository, self._path(name), revision=self._place.revision))
        except Exception as error:  # The client passes on the errors of its transports, which differ by its release.
            no_answer = isinstance(error, errors.LocalEntryNotFoundError | errors.HfHubHTTPError)
            if isinstance(error, errors.EntryNotFoundError) and not isinstance(error, errors.LocalEntryNotFoundError):
                return None
            reason = _reason(error)
            if not no_answer and type(error).__name__ != "ProxyError":
                raise CodecError(
                    f"{name} could not be downloaded from {self}: {reason}. Try again, or get the model with "
                    "`hf download` and give its folder."
                ) from None
            if any(self._cached(main) for main in self._main_files):
                self._failure = reason
                return self._cached(name)
            advice = f" {_ACCESS_ADVICE}" if _status(error) in _NO_ACCESS else ""
            raise CodecError(
                f"{self} is not a local path, and the Hugging Face hub did not give it: {reason}.{advice}"
            ) from None

    def _cached(self, name: str) -> Path | None:
        from huggingface_hub import try_to_load_from_cache

        path = try_to_load_from_cache(self._place.repository, self._path(name), revision=self._place.revision)
        return Path(path) if isinstance(path, str) else None

    def _path(self, name: str) -> str:
        return f"{self._place.subfolder}/{name}".lstrip("/")


def _status(error: BaseException) -> int | None:
    """The HTTP status behind a failed download, if there was an answer."""
    responses = (getattr(link, "response", None) for link in (error, error.__cause__))
    return next((response.status_code for response in responses if response is not None), None)


def _reason(error: BaseException) -> str:
    """Why a download failed, in a few words. The client writes `None` where the server gave no explanation."""
    first_line = str(error.__cause__ or error).strip().partition("\n")[0]
    return first_line.removesuffix(".").removesuffix(": None").partition(" for url ")[0]
