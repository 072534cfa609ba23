"""One parquet shard."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, BinaryIO

from codec.data import unpacking
from codec.data.members import Member, Scan
from codec.data.sources.shards import columnar
from codec.data.sources.shards.allowance import Allowance
from codec.errors import CodecError

SUFFIXES = (".parquet", ".parq", ".pq")
_BATCH_BYTES, _WORST_BATCH_BYTES = 1 << 22, 1 << 27
_SMALL_BYTES = 1 << 24
_VALUE_BYTES = 4
_PAGE_HEADER_BYTES = 1 << 14
"""More than lies between two values that follow one another in an uncompressed column."""


def has_signature(path: str) -> bool:
    try:
        with open(path, "rb") as file:
            return file.read(4) == b"PAR1"
    except OSError:
        return False


def scan(path: str, member_done: Callable[[], None]) -> Scan:
    with _open(path) as table:
        return columnar.scan(table, member_done)


def unpack(path: str, stream: str, members: Sequence[Member]) -> unpacking.Contents:
    with _open(path) as table:
        yield from columnar.unpack(table, stream, members)


@contextmanager
def _open(path: str) -> Iterator["_Table"]:
    with open(path, "rb") as file, open(path, "rb") as searched, columnar.damage_reported(path, _Table.format):
        yield _Table(path, file, searched)


class _Table:
    format = "parquet"

    def __init__(self, path: str, file: BinaryIO, searched: BinaryIO) -> None:
        import pyarrow.parquet

        self.path, self._searched = path, searched
        metadata = pyarrow.parquet.read_metadata(file)
        groups = map(metadata.row_group, range(metadata.num_row_groups))
        self.groups = [(group.num_rows, group.total_byte_size) for group in groups]
        if (rows := sum(count for count, _ in self.groups)) != metadata.num_rows:
            raise CodecError(f"{path} is damaged: it should have {metadata.num_rows:,} rows, not {rows:,}.")
        self._leaves = list(metadata.schema)
        # One row can list a dictionary's value a million times. Keeping it a dictionary is slow for large files.
        listed = [leaf.path for leaf in self._leaves if leaf.max_repetition_level]
        # With a buffer, a column is read a page at a time instead of all at once.
        self._reader = pyarrow.parquet.ParquetFile(
            file,
            metadata=metadata,
            read_dictionary=listed if os.path.getsize(path) < _SMALL_BYTES else None,
            buffer_size=1 << 20,
            pre_buffer=False,
            page_checksum_verification=True,
        )
        self.schema = self._reader.schema_arrow

    def batches(self, group: int, columns: list[str], allowance: Allowance) -> Iterator[Any]:
        # pyarrow aborts the process when it is asked about a damaged column, but raises when it reads one. So the
        # columns are first opened for no rows.
        leaves = [number for column in columns for number in self._leaves_of(column)]
        next(self._reader.reader.iter_batches(0, [group], leaves, use_threads=False), None)
        chunks = map(self._reader.metadata.row_group(group).column, leaves)
        size = sum(max(chunk.total_uncompressed_size, _VALUE_BYTES * chunk.num_values, 0) for chunk in chunks)
        allowance.spend(size)
        # A value that is stored once may come in every row, so at worst each row is as large as the whole group.
        rows = min(1024, _BATCH_BYTES * self.groups[group][0] // max(1, size), _WORST_BATCH_BYTES // max(1, size))
        return self._reader.iter_batches(max(1, rows), [group], columns, use_threads=False)

    def locator(self, group: int, column: str) -> Callable[[bytes], int | None]:
        for number in self._leaves_of(column):
            chunk, leaf = self._reader.metadata.row_group(group).column(number), self._leaves[number].path
            if (leaf == column or leaf.endswith(".bytes")) and chunk.compression == "UNCOMPRESSED":
                return _Locator(self._searched, max(0, chunk.dictionary_page_offset or chunk.data_page_offset)).find
        return lambda content: None

    def _leaves_of(self, column: str) -> list[int]:
        return [number for number, leaf in enumerate(self._leaves) if f"{leaf.path}.".startswith(f"{column}.")]


class _Locator:
    """Finds where the values of an uncompressed column lie in the file, so that each can be read alone.

    Parquet's readers do not tell. But values are stored in their order, so each is looked for just after the last.
    """

    def __init__(self, file: BinaryIO, position: int) -> None:
        self._file, self._position = file, position
        self._offsets: dict[int, int] = {}
        """Where each value so far was found, by its hash. A dictionary page stores a repeated value once."""

    def find(self, content: bytes) -> int | None:
        """The offset of the column's next value, or None if it is not in the file as it is."""
        for start in (self._position, self._offsets.get(hash(content), self._position)):
            self._file.seek(start)
            skipped = self._file.read(len(content) + _PAGE_HEADER_BYTES).find(content)
            if skipped >= 0:
                self._offsets[hash(content)] = start + skipped
                self._position = max(self._position, start + skipped + len(content))
                return start + skipped
        return None
