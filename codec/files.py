"""Writing safely: outputs appear by rename, so that a failure leaves either the old content or none."""

import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from codec.errors import CodecError


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "encodec-jax"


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
        draft.write_text(text, encoding="utf-8", errors="surrogateescape")


def write_bytes(path: Path, data: bytes) -> None:
    with new_file(path) as draft:
        draft.write_bytes(data)


def remove_drafts(folder: Path) -> None:
    """What a killed writer left behind. Only for a folder that nobody else is writing."""
    for draft in folder.glob(f".{'[0-9a-f]' * 12}.partial"):
        if draft.is_dir():
            shutil.rmtree(draft)
        else:
            draft.unlink()


def read_rows(path: Path) -> list[dict[str, Any]]:
    """The whole lines of a JSON Lines file that we append to. A process that was killed may have left half of one."""
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    try:
        return [json.loads(line) for line in lines if line.endswith("\n")]
    except json.JSONDecodeError as error:
        raise CodecError(f"{path} has a line that is not JSON: {error.doc[:80]!r}. Remove that line.") from None


def write_rows(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    write_text(path, "".join(json.dumps(row) + "\n" for row in rows))


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Be the folder's only writer. The system releases the lock however its holder ends."""
    import filelock

    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(folder / ".lock").acquire(blocking=False)
    except filelock.Timeout:
        raise CodecError(f"Another job is writing {folder}. Stop it, or choose another folder.") from None
    with lock:
        yield
