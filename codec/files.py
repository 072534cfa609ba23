"""Writing safely: a file appears by rename, once its last byte is on disk. A failure leaves the old content or none.

A draft is either a `workspace`, which has a lock of its own, or belongs to the job that holds its folder's lock. It is
removed only by somebody who has taken that lock, which shows that its writer is dead.

Whether a command may write at a place at all is for `codec.outputs` to say.
"""

import errno
import io
import json
import os
import shutil
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from codec.errors import CodecError

LOCK, _LEASE = ".lock", ".lease"
_LEASE_SECONDS = 60.0
"""A lease whose holder has not renewed it for this long is free. The holder renews it twelve times as often."""
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
DRAFTS = f".{'[0-9a-f]' * 12}.partial"
"""The glob pattern of unfinished files and folders."""
_NEWBORN_SECONDS = 60
_lost: set[Path] = set()
"""The folders whose lease this process has lost, as it does if it is suspended while another job starts."""


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "encodec-jax"


def draft_in(folder: Path) -> Path:
    return folder / f".{uuid.uuid4().hex[:12]}.partial"


class Draft(io.RawIOBase):
    """A binary file that remembers a failed write.

    NumPy and libsndfile ignore an error in the bytes that they write last, if they are given a descriptor. So this
    has none, and every byte passes through Python.
    """

    def __init__(self, file: IO[bytes], folder: Path) -> None:
        self._file, self.folder = file, folder
        self.failure: OSError | None = None

    def writable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        with self._remembering():
            return self._file.write(data)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        with self._remembering():
            return self._file.seek(offset, whence)

    def tell(self) -> int:
        return self._file.tell()

    def check(self) -> None:
        if self.failure:
            raise self.failure

    @contextmanager
    def _remembering(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.failure = self.failure or error
            raise


@contextmanager
def new_file(path: Path, drafts: Path | None = None) -> Iterator[Draft]:
    """Yield a file to write, which becomes `path` if the block succeeds and every byte is on disk.

    Until then it lies beside `path`, or in the folder `drafts`.
    """
    place = draft_in(drafts or path.parent)
    try:
        with naming(path), place.open("wb") as file:
            yield (draft := Draft(file, path.parent))
            draft.check()
            file.flush()
            os.fsync(file.fileno())
        with naming(path):
            place.replace(path)
    finally:
        place.unlink(missing_ok=True)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yield a folder to fill. If `path` exists its files are replaced one by one, so that it is never missing."""
    draft = draft_in(path.parent)
    try:
        with naming(path):
            draft.mkdir()
            yield draft
            publish(draft, path)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def publish(draft: Path, path: Path) -> None:
    """Move a finished file or folder to its place, which it keeps even if the power fails."""
    sync(draft)
    if draft.is_dir() and path.is_dir():
        for file in sorted(draft.iterdir()):
            file.replace(path / file.name)
        _sync_names(path)
    else:
        draft.replace(path)
        _sync_names(path.parent)


def sync(path: Path) -> None:
    """Wait until a file, or all that a folder holds, is on disk. A network file system reports a full disk here."""
    if path.is_dir():
        for child in path.iterdir():
            sync(child)
        _sync_names(path)
    else:
        with path.open("rb+") as file:
            os.fsync(file.fileno())


def _sync_names(folder: Path) -> None:
    # Windows and some mounts cannot do this for a folder.
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


class WriteError(CodecError):
    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(f"Could not write {path}: {reason}.")
        self.reason = reason


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Report a failure to write under the name that the user knows, and not under a draft's."""
    if any(path.absolute().is_relative_to(folder) for folder in tuple(_lost)):
        raise WriteError(path, "this job could not renew its lock in time, and another may have taken the folder")
    try:
        yield
    except WriteError as error:
        raise WriteError(path, error.reason) from None
    except OSError as error:
        if error.filename and ".partial" not in str(error.filename) and Path(error.filename) != path:
            raise  # It is about another file, such as the input.
        raise WriteError(path, error.strerror or str(error)) from None


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode("utf-8", "surrogateescape"))


def write_bytes(path: Path, data: bytes) -> None:
    with new_file(path) as file:
        file.write(data)


@contextmanager
def workspace(folder: Path) -> Iterator[Path]:
    """Yield a draft folder in `folder`, which is removed after the block, or by the next command after a kill."""
    _remove_dead(folder, holds_folder=False)
    place = draft_in(folder)
    try:
        with locked(place):
            yield place
    finally:
        shutil.rmtree(place, ignore_errors=True)


def remove_drafts(folder: Path) -> None:
    """Remove what killed writers left behind. Only for the job that holds the lock of `folder`, or of its run."""
    _remove_dead(folder, holds_folder=True)


def _remove_dead(folder: Path, holds_folder: bool) -> None:
    locks = {LOCK, _LEASE}
    for draft in folder.glob(DRAFTS):
        with suppress(OSError, CodecError):
            if not draft.is_dir():
                if holds_folder:
                    draft.unlink()
                continue
            names = {*os.listdir(draft)}
            # For a moment a new workspace is not locked yet. Until it is, nothing else is written in it.
            if names <= locks and time.time() - draft.stat().st_mtime < _NEWBORN_SECONDS:
                continue
            if names & locks:
                with locked(draft, patient=False):
                    pass
            if names & locks or holds_folder:
                shutil.rmtree(draft)


def read_object(path: Path) -> dict[str, Any]:
    """The JSON object in a file that may be missing or somebody else's. It is then empty."""
    try:
        content = json.loads(path.read_bytes())
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError, ValueError, RecursionError):
        return {}
    return content if isinstance(content, dict) else {}


def read_rows(path: Path, keys: Iterable[str] = ()) -> list[dict[str, Any]]:
    return list(iterate_rows(path, keys))


def iterate_rows(path: Path, keys: Iterable[str] = ()) -> Iterator[dict[str, Any]]:
    """The whole lines of a JSON Lines file that we append to. A process that was killed may have left half of one.

    Each row must have `keys`.
    """
    needed = set(keys)
    with path.open("rb") if path.exists() else io.BytesIO() as file:
        for number, line in enumerate(file, 1):
            if not line.strip():
                continue
            try:
                row = json.loads(line)
            except (ValueError, RecursionError):
                if not line.endswith(b"\n"):
                    break
                row = None
            if not isinstance(row, dict) or not needed <= row.keys():
                raise CodecError(f"Line {number} of {path} is damaged: {line[:80]!r}. Remove that line.")
            yield row


def write_rows(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    with new_file(path) as file:
        for row in rows:
            file.write(json.dumps(row).encode() + b"\n")


def append_row(path: Path, row: dict[str, Any]) -> None:
    with naming(path), path.open("a") as file:
        file.write(json.dumps(row) + "\n")


@contextmanager
def locked(folder: Path, patient: bool = True) -> Iterator[None]:
    """Be the folder's only writer. The system releases the lock however its holder ends.

    A file system without `flock` gets a lease instead. Only a `patient` caller watches another's lease for long enough
    to tell whether its holder, on another machine, is gone.
    """
    import filelock

    made = [place for place in (folder, *folder.parents) if not place.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as held:
        try:
            try:
                held.enter_context(filelock.FileLock(folder / LOCK, fallback_to_soft=False).acquire(blocking=False))
            except OSError as error:
                if error.errno not in _NO_FLOCK:
                    raise
                held.enter_context(_leased(folder.absolute(), patient))
        except filelock.Timeout:
            raise CodecError(f"Another job is writing {folder}. Stop it, or choose another folder.") from None
        try:
            yield
        finally:
            # A command that wrote nothing leaves no folder behind.
            with suppress(OSError):
                if made and {*os.listdir(folder)} <= {LOCK, _LEASE}:
                    for name in (LOCK, _LEASE):
                        (folder / name).unlink(missing_ok=True)
                    for place in made:
                        place.rmdir()


@contextmanager
def _leased(folder: Path, patient: bool) -> Iterator[None]:
    import filelock

    beat = _LEASE_SECONDS / 12
    lease = filelock.SoftFileLease(
        folder / _LEASE,
        lease_duration=_LEASE_SECONDS,
        heartbeat_interval=beat,
        on_compromise=lambda _: _lost.add(folder),
    )
    held = lease.acquire(timeout=_LEASE_SECONDS + 2 * beat if patient else 0, poll_interval=beat / 5)
    try:
        with held:
            yield
    finally:
        _lost.discard(folder)
