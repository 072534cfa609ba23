"""Outputs appear by rename, so that a failure leaves either the old content or none."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from codec.errors import CodecError


def _draft_of(path: Path) -> Path:
    if not path.parent.is_dir():
        raise CodecError(f"Cannot write {path}: the folder {path.parent} does not exist.")
    return path.parent / f".{uuid.uuid4().hex[:12]}.partial"


def _publish(draft: Path, path: Path) -> None:
    with draft.open("rb+") as file:
        os.fsync(file.fileno())
    draft.replace(path)


@contextmanager
def new_file(path: Path) -> Iterator[Path]:
    """Yield a place to write, which becomes `path` if the block succeeds."""
    draft = _draft_of(path)
    try:
        yield draft
        _publish(draft, path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yield a folder to fill. If `path` exists its files are replaced one by one, so that it is never missing."""
    draft = _draft_of(path)
    draft.mkdir()
    try:
        yield draft
        if path.is_dir():
            for file in sorted(draft.iterdir()):
                _publish(file, path / file.name)
        else:
            draft.rename(path)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def write_text(path: Path, text: str) -> None:
    with new_file(path) as draft:
        draft.write_text(text, encoding="utf-8")


def remove_drafts(folder: Path) -> None:
    """What a killed writer left behind. Only for a folder that nobody else is writing."""
    for draft in folder.glob(f".{'[0-9a-f]' * 12}.partial"):
        if draft.is_dir():
            shutil.rmtree(draft)
        else:
            draft.unlink()
