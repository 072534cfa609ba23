"""Tokens as a `.npy` file for each recording, and an index of JSON lines."""

import itertools
import json
import mmap
import os
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from codec import files
from codec.data.sources.token_folders import CODES, INDEX, REMOVED
from codec.errors import CodecError
from codec.tokens import names
from codec.tokens.header import Coded, Row, check_row
from codec.tokens.table import Table

_JOURNAL = ".index-{}.jsonl"
"""The file to which a process appends its rows. They move to the index when the job ends, or the next one begins."""
_SCANNED_BYTES = 1 << 22


class Store:
    def __init__(self, folder: Path) -> None:
        self._folder, self._arrays = folder, (folder / CODES).resolve()

    def load(self, table: Table) -> None:
        for path in (self._folder / REMOVED, self._folder / INDEX, *self._journals()):
            for row in _read_rows(path):
                if self._has_array(row):
                    table.put(row, listed=path.name != REMOVED)
                    table.reserve("array", row["codes"].casefold())

    def parts(self, seconds: Sequence[float], corpus_seconds: float, corpus_size: int) -> Iterator[int]:
        return itertools.repeat(1, len(seconds))

    def place(self, table: Table, name: str, earlier: Row | None, part: int) -> Row:
        array = earlier["codes"] if earlier else f"{CODES}/{names.path_for(name, '.npy')}"
        # Some file systems take A.wav and a.wav for one file.
        if not earlier and not table.reserve("array", array.casefold()):
            array = f"{CODES}/{names.hashed_path(name, '.npy')}"
        if not (path := self._folder / array).parent.resolve().is_relative_to(self._arrays):
            raise CodecError(f"{path} leads out of {self._folder / CODES} through a link. Remove that link.")
        return {"codes": array}

    def save(self, coded: Iterable[Coded], workspace: Path, process: int) -> None:
        for row, codes in coded:
            (path := self._folder / row["codes"]).parent.mkdir(parents=True, exist_ok=True)
            with files.new_file(path, drafts=workspace) as file:
                np.save(file, codes)
            files.append_row(self._folder / _JOURNAL.format(process), row)

    def load_saved(self, table: Table) -> None:
        for path in self._journals():
            for row in _read_rows(path):
                table.put(row, listed=True)

    def write(self, table: Table) -> None:
        removed = self._folder / REMOVED
        any_removed = next(table.rows(listed=False), None) is not None
        if any_removed:
            returning = (row for row in files.iterate_rows(removed) if table.is_listed(row["name"]))
            files.write_rows(removed, itertools.chain(returning, table.rows(listed=False)))
        files.write_rows(self._folder / INDEX, table.rows(listed=True))
        if any_removed:
            files.write_rows(removed, table.rows(listed=False))
        else:
            removed.unlink(missing_ok=True)
        for path in self._journals():
            path.unlink()

    def _journals(self) -> list[Path]:
        return sorted(self._folder.glob(_JOURNAL.format("[0-9]*")))

    def _has_array(self, row: Row) -> bool:
        """Return whether the row's array is whole. Version 1 could list one that a full disk had cut short."""
        try:
            return np.load(self._folder / row["codes"], mmap_mode="r").shape[-1] == row["frames"]
        except (FileNotFoundError, EOFError, ValueError):
            return False


class Reader:
    """Holds only where each line of the index lies, and parses a line when it is asked for."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._path = folder, folder / INDEX
        try:
            with self._path.open("rb") as file:
                self._stamp, self._spans = _stamp(file), _line_spans(file)
        except FileNotFoundError:
            raise CodecError(f"{self._path} is missing. Run `codec tokenize` again to write it.") from None
        # Version 1 appended to the index, so a kill could leave half of a last line.
        if len(self) and self._spans[-1, 1] == len(self._text) and self._parse(len(self) - 1) is None:
            self._spans = self._spans[:-1]

    def __len__(self) -> int:
        return len(self._spans)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_text"}

    def read(self, number: int) -> Coded:
        row = self._row(number)
        try:
            return row, np.load(self._folder / row["codes"], mmap_mode="r")
        except (OSError, EOFError, ValueError) as error:
            raise CodecError(
                f"The codes of {row['name']} cannot be read from {self._folder / row['codes']}: {error}. "
                "Run `codec tokenize` again to restore them."
            ) from None

    def rows(self) -> Iterator[Row]:
        return map(self._row, range(len(self)))

    @cached_property
    def _text(self) -> mmap.mmap:
        """The index as it was when it was first opened. The map outlasts the file's replacement."""
        with self._path.open("rb") as file:
            if _stamp(file) != self._stamp:
                raise CodecError(f"{self._path} has changed since it was opened. Open the tokens again.")
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def _row(self, number: int) -> Row:
        if (row := self._parse(number)) is None:
            line = self._text[slice(*self._spans[number])]
            raise CodecError(f"Row {number + 1} of {self._path} is damaged: {line[:80]!r}. Remove that line.")
        return _checked(row, number, self._path)

    def _parse(self, number: int) -> Row | None:
        try:
            row = json.loads(self._text[slice(*self._spans[number])])
        except (ValueError, RecursionError):
            return None
        return row if isinstance(row, dict) else None


def _read_rows(path: Path) -> Iterator[Row]:
    return (_checked(row, number, path) for number, row in enumerate(files.iterate_rows(path)))


def _checked(row: Row, number: int, path: Path) -> Row:
    try:
        array = row.get("codes")
        parts = Path(array).parts if isinstance(array, str) and array.endswith(".npy") else ()
        if parts[:1] != (CODES,) or ".." in parts:
            raise ValueError(f"its codes are {array!r:.200}, which is no .npy file within {CODES}/")
        return check_row(row)
    except ValueError as error:
        raise CodecError(f"Row {number + 1} of {path} is damaged: {error}. Correct or remove that line.") from None


def _stamp(file: Any) -> tuple[int, int]:
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns


def _line_spans(file: Any) -> np.ndarray:
    """Return the first byte and the end of each line that is not blank, as [lines, 2]."""
    breaks, size = [np.array([-1])], 0
    while block := file.read(_SCANNED_BYTES):
        breaks.append(size + np.flatnonzero(np.frombuffer(block, np.uint8) == ord("\n")))
        size += len(block)
    edges = np.concatenate([*breaks, [size]])
    # A blank line has no byte, or only the carriage return of a Windows line ending.
    return np.stack([edges[:-1] + 1, edges[1:]], axis=1)[np.diff(edges) > 2]
