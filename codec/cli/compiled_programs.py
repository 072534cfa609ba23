"""JAX's cache of compiled programs, made safe against a full disk, a kill and a second writer.

JAX writes an entry in place and never replaces one. A half-written entry would cost a warning and a compilation in
every later command.
"""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from codec import files
from codec.errors import CodecError


class CompiledPrograms:
    """A folder of entries with JAX's own names and contents, so that other JAX programs can share it."""

    def __init__(self, folder: Path, is_whole: Callable[[bytes], bool]) -> None:
        self._path, self._is_whole = folder, is_whole  # JAX reads `_path`.
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)

    def get(self, key: str) -> bytes | None:
        """None if the entry is missing or damaged. JAX then compiles the program, and `put` replaces the entry."""
        try:
            entry = self._file(key).read_bytes()
        except OSError:
            return None
        return entry if self._is_whole(entry) else None

    def put(self, key: str, entry: bytes) -> None:
        # Without the entry the next command compiles again, and nothing else is lost.
        with suppress(CodecError, OSError):
            files.write_bytes(self._file(key), entry)

    def _file(self, key: str) -> Path:
        return self._path / f"{key}-cache"
