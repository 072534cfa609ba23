"""A folder that stands for the one manifest of NeMo or Lhotse in it."""

import os
from contextlib import suppress
from pathlib import Path

from codec.data.corpus import Corpus
from codec.data.sources import folder, walking
from codec.data.sources.lists import json_list, lhotse
from codec.data.sources.lists.entries import warn
from codec.data.sources.request import Request
from codec.errors import CodecError

_SUFFIXES = (".json", ".jsonl", ".json.gz", ".jsonl.gz")
_FILES_TRIED = 100
"""A folder may have a JSON file beside each audio file, so only the first are opened."""


def recognises(path: Path) -> bool:
    return path.is_dir() and bool(_manifests(path))


def index(path: Path, request: Request) -> Corpus:
    """The manifest's recordings. If the folder has audio that no single manifest lists, it is read as any folder."""
    manifests = _manifests(path)
    has_audio = walking.holds_audio(path)
    names = ", ".join(manifest.name for manifest in manifests)
    if not has_audio and len(manifests) > 1:
        raise CodecError(f"{path} holds several manifests: {names}. Name one.")
    if len(manifests) == 1:
        kind = lhotse if lhotse.recognises(manifests[0]) else json_list
        if not has_audio:
            return kind.index(manifests[0], request)
        with suppress(CodecError):
            found = kind.index(manifests[0], request)
            if not walking.audio_missed_by(found, path, request.progress):
                return found
    warn(
        f"The audio files in {path} are read whole, and not by {names}. For segments and transcripts, name a manifest."
    )
    return folder.index(path, request)


def _manifests(path: Path) -> list[Path]:
    """The manifests that say the most: NeMo's and Lhotse's cuts, or else supervisions, or else recordings."""
    by_content: dict[str | None, list[Path]] = {}
    with suppress(OSError):
        names = sorted(name for name in os.listdir(path) if name.lower().endswith(_SUFFIXES) and name[0] != ".")
        for file in (path / name for name in names[:_FILES_TRIED]):
            with suppress(CodecError):
                if json_list.recognises(file):
                    content = "cuts" if json_list.is_nemo(file) else lhotse.content_of(file)
                    by_content.setdefault(content, []).append(file)
    return by_content.get("cuts") or by_content.get("supervisions") or by_content.get("recordings") or []
