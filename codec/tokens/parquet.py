"""Tokens as parquet shards, which hold the codes and the rows alike, so that they need no other index."""

import bisect
import itertools
import json
import math
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from more_itertools import constrained_batches

from codec import files
from codec.data.sources.token_folders import REMOVED_SHARDS, SHARDS
from codec.errors import CodecError
from codec.tokens.header import Coded, Row, check_row, shard_numbers, shards_in
from codec.tokens.table import Table

_SHARDS_WANTED = 256
"""A shard is what a process codes at a time, and what a kill loses. So a corpus gets this many, within the limits."""
_SHARD_SECONDS, _SHARD_ROWS = (600, 72_000), (1000, 50_000)
_GROUP_CODES, _GROUP_ROWS = 1 << 17, 256
"""Reading one recording decodes its whole row group, so row groups are small."""
_OPEN_SHARDS = 32

_COLUMNS = {
    "name": pa.string(),
    "text": pa.string(),
    "frames": pa.int64(),
    "length": pa.int64(),
    "scales": pa.list_(pa.float32()),
    "path": pa.string(),
    "start": pa.float64(),
    "duration": pa.float64(),
    "columns": pa.string(),
}
"""The keys of a row that have a column. The others are in the column `origin`, as JSON.

`columns` is JSON too, so that all shards have one schema, whatever their sources hold.
"""


class Store:
    """A row's `shard` is a number. Its codes are in the file of that number, among the listed or the removed shards."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._first_new = folder, 0

    def load(self, table: Table) -> None:
        # A recording that has changed is in a later shard too, and that row wins.
        for number in self._numbers():
            self._load_shard(table, number)
            self._first_new = number + 1

    def parts(self, seconds: Sequence[float], corpus_seconds: float, corpus_size: int) -> Iterator[int]:
        most_seconds = int(np.clip(corpus_seconds / _SHARDS_WANTED, *_SHARD_SECONDS))
        most_rows = int(np.clip(corpus_size // _SHARDS_WANTED, *_SHARD_ROWS))
        return map(len, constrained_batches(seconds, most_seconds, most_rows, math.ceil, strict=False))

    def place(self, table: Table, name: str, earlier: Row | None, part: int) -> Row:
        return {"shard": self._first_new + part}

    def save(self, coded: Iterable[Coded], workspace: Path, process: int) -> None:
        for number, shard in itertools.groupby(coded, lambda item: item[0]["shard"]):
            _write_shard(self._path(number, listed=True), shard, workspace)

    def load_saved(self, table: Table) -> None:
        for number in self._numbers():
            if number >= self._first_new:
                self._load_shard(table, number)

    def write(self, table: Table) -> None:
        for number in self._numbers():
            if not self._is_current(table, number):
                self._rewrite(table, number)
        with suppress(OSError):
            (self._folder / REMOVED_SHARDS).rmdir()

    def _is_current(self, table: Table, number: int) -> bool:
        for listed in (False, True):
            for row in self._rows(number, listed):
                if table.get(row["name"]) != row or table.is_listed(row["name"]) != listed:
                    return False
        return True

    def _rewrite(self, table: Table, number: int) -> None:
        """Sort the shard's recordings into its two files, and drop those that were coded again in a later shard."""
        listed_path, removed_path = self._path(number, listed=True), self._path(number, listed=False)

        def recordings(listed: bool | None) -> Iterator[Coded]:
            seen = set()
            for path in filter(Path.exists, (listed_path, removed_path)):
                for stored, codes in _read_shard(path):
                    name, row = stored["name"], table.get(stored["name"])
                    if row and row["shard"] == number and name not in seen and listed in (None, table.is_listed(name)):
                        seen.add(name)
                        yield row, codes

        # The file of removed rows holds them all for a moment, so that a kill loses none.
        if next(recordings(False), None) is not None:
            _write_shard(removed_path, recordings(None), self._folder)
        _write_shard(listed_path, recordings(True), self._folder)
        _write_shard(removed_path, recordings(False), self._folder)

    def _load_shard(self, table: Table, number: int) -> None:
        for listed in (False, True):
            for row in self._rows(number, listed):
                table.put(row, listed)

    def _rows(self, number: int, listed: bool) -> Iterator[Row]:
        if (path := self._path(number, listed)).exists():
            yield from (row | {"shard": number} for row in _read_rows(path))

    def _numbers(self) -> list[int]:
        return sorted({*shard_numbers(self._folder / SHARDS), *shard_numbers(self._folder / REMOVED_SHARDS)})

    def _path(self, number: int, listed: bool) -> Path:
        return self._folder / (SHARDS if listed else REMOVED_SHARDS) / f"{number:05}.parquet"


class Reader:
    """Holds the number of rows in each shard, and keeps the last few shards open."""

    def __init__(self, folder: Path) -> None:
        self._paths = shards_in(folder / SHARDS)
        self._starts = [0]
        for path in self._paths:
            with _reading(path):
                self._starts.append(self._starts[-1] + pq.read_metadata(path).num_rows)
        self.__setstate__({})

    def __len__(self) -> int:
        return self._starts[-1]

    def __getstate__(self) -> dict[str, Any]:
        return {"_paths": self._paths, "_starts": self._starts}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._opened = lru_cache(_OPEN_SHARDS)(_OpenShard)

    def read(self, number: int) -> Coded:
        index = bisect.bisect_right(self._starts, number) - 1
        path, start = self._paths[index], self._starts[index]
        shard = self._opened(path)
        if shard.starts[-1] != self._starts[index + 1] - start:
            raise CodecError(f"{path} has changed since it was opened. Open the tokens again.")
        return shard.read(number - start)

    def rows(self) -> Iterator[Row]:
        return itertools.chain.from_iterable(map(_read_rows, self._paths))


class _OpenShard:
    """A shard with its last row group, so that reading in order decodes each group once."""

    def __init__(self, path: Path) -> None:
        with _reading(path):
            self._path, self._file = path, pq.ParquetFile(path, page_checksum_verification=True)
        sizes = (self._file.metadata.row_group(group).num_rows for group in range(self._file.num_row_groups))
        self.starts = [0, *itertools.accumulate(sizes)]
        self._group, self._content, self._lock = -1, pa.table({}), threading.Lock()

    def read(self, number: int) -> Coded:
        group = bisect.bisect_right(self.starts, number) - 1
        with self._lock, _reading(self._path):
            if group != self._group:
                self._group, self._content = group, self._file.read_row_group(group, use_threads=False)
            record = self._content.slice(number - self.starts[group], 1)
            (values,) = record.drop_columns("codes").to_pylist()
            codebooks = record["codes"][0].values
            return _from_columns(values), codebooks.flatten().to_numpy().reshape(len(codebooks), -1)


def _read_shard(path: Path) -> Iterator[Coded]:
    shard = _OpenShard(path)
    return map(shard.read, range(shard.starts[-1]))


def _read_rows(path: Path) -> Iterator[Row]:
    with _reading(path), pq.ParquetFile(path, page_checksum_verification=True) as file:
        names = [name for name in file.schema_arrow.names if name != "codes"]
        for batch in file.iter_batches(1024, columns=names, use_threads=False):
            yield from map(_from_columns, batch.to_pylist())


def _write_shard(path: Path, coded: Iterable[Coded], drafts: Path) -> None:
    """Replace the file by one that holds `coded`, or remove it if that is empty."""
    row_groups = constrained_batches(coded, _GROUP_CODES, _GROUP_ROWS, lambda item: item[1].size, strict=False)
    groups = map(_as_table, row_groups)
    if (first := next(groups, None)) is None:
        path.unlink(missing_ok=True)
        return
    path.parent.mkdir(exist_ok=True)
    options = {"compression": "zstd", "write_statistics": False, "write_page_checksum": True}
    with files.new_file(path, drafts=drafts) as file, pq.ParquetWriter(file, first.schema, **options) as writer:
        for group in itertools.chain([first], groups):
            writer.write_table(group)


def _as_table(group: Sequence[Coded]) -> pa.Table:
    schema = pa.schema(_COLUMNS | {"origin": pa.string()})
    table = pa.Table.from_pylist([_to_columns(row) for row, _ in group], schema)
    kind = pa.list_(pa.list_(pa.from_numpy_dtype(group[0][1].dtype)))
    return table.add_column(2, "codes", pa.array([list(codes) for _, codes in group], kind))


def _to_columns(row: Row) -> dict[str, Any]:
    columns = {key: row.get(key) for key in _COLUMNS}
    columns["columns"] = json.dumps(row["columns"]) if "columns" in row else None
    origin = {key: row[key] for key in sorted(row) if key not in _COLUMNS and key != "shard"}
    for key, value in columns.items():
        # Parquet holds only UTF-8, and a file's name may be something else.
        if isinstance(value, str) and (shown := value.encode(errors="backslashreplace").decode()) != value:
            columns[key], origin[key] = shown, value
    return columns | {"origin": json.dumps(origin)}


def _from_columns(columns: dict[str, Any]) -> Row:
    row = {key: columns.get(key) for key in _COLUMNS if columns.get(key) is not None or key == "scales"}
    if "columns" in row:
        row["columns"] = json.loads(columns["columns"])
    return check_row(row | json.loads(columns["origin"]))


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, KeyError, TypeError, ValueError) as error:
        raise CodecError(
            f"{path} cannot be read: {str(error).strip().rstrip('.')}. If it is damaged, remove it, and "
            "`codec tokenize` codes its recordings again."
        ) from None
