"""Parquet files, and the Arrow files that `save_to_disk` of Hugging Face's `datasets` writes, as groups of rows."""

import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import pyarrow
from pyarrow import ipc, parquet

from codec.data.sources.shards.scanning import Allowance
from codec.errors import CodecError

_BATCH_BYTES, _WORST_BATCH_BYTES, _SMALL_FILE_BYTES, _LEAST_VALUE_BYTES = 1 << 22, 1 << 27, 1 << 24, 4
_ARROW_FILE_START, _ARROW_STREAM_END = b"ARROW1\0\0", b"\xff\xff\xff\xff\0\0\0\0"
"""Arrow's file format is its stream format with the first of these in front, and an index behind."""


@contextmanager
def opened(path: str) -> Iterator["Table"]:
    """Damage that pyarrow meets within the block is a `CodecError`."""
    kind, name = (Arrow, "Arrow") if path.lower().endswith(".arrow") else (Parquet, "parquet")
    with open(path, "rb") as file:
        try:
            yield kind(path, file)
        except (pyarrow.ArrowException, OSError, EOFError, UnicodeError, KeyError, struct.error) as error:
            reason = " ".join(str(error).split())[:200].rstrip(".")
            raise CodecError(f"{path} is not {name}, or is cut short or damaged ({reason}). Fetch it again.") from None


class Parquet:
    def __init__(self, path: str, file: BinaryIO) -> None:
        self.path, self.allowance = path, Allowance(path, size := os.path.getsize(path))
        self._metadata = metadata = parquet.read_metadata(file)
        groups = map(metadata.row_group, range(metadata.num_row_groups))
        self.groups = [(group.num_rows, group.total_byte_size) for group in groups]
        """The rows and the unpacked bytes of each part that is read by itself."""
        if sum(rows for rows, _ in self.groups) != metadata.num_rows:
            raise EOFError("it lacks rows")
        self._leaves = [leaf.path for leaf in metadata.schema]
        # One row can list a dictionary's value a million times. Keeping it a dictionary is slow for large files.
        listed = [leaf.path for leaf in metadata.schema if leaf.max_repetition_level and size < _SMALL_FILE_BYTES]
        # With a buffer, a column is read a page at a time instead of all at once.
        options = {"buffer_size": 1 << 20, "pre_buffer": False, "page_checksum_verification": True}
        self._reader = parquet.ParquetFile(file, metadata=metadata, read_dictionary=listed, **options)
        self.schema = self._reader.schema_arrow

    def batches(self, group: int, columns: list[str]) -> Iterator[Any]:
        """The group's record batches. What they take is spent from the allowance before they are read."""
        chunks, missing = self._chunks(group, columns), self.groups[group][0]
        size = sum(max(chunk.total_uncompressed_size, _LEAST_VALUE_BYTES * chunk.num_values, 1) for chunk in chunks)
        self.allowance.spend(size)
        # A value that is stored once may come in every row, so at worst each row is as large as the whole group.
        rows = min(1024, _BATCH_BYTES * missing // max(1, size), _WORST_BATCH_BYTES // max(1, size))
        for batch in self._reader.iter_batches(max(1, rows), [group], columns, use_threads=False):
            missing -= batch.num_rows
            yield batch
        if missing:
            raise EOFError("a row group lacks rows")

    def plain_start(self, group: int, column: str) -> int:
        """The offset after which the column's bytes lie in the file as they are, or -1 if they are compressed."""
        for chunk in self._chunks(group, [column]):
            holds_bytes = chunk.path_in_schema == column or chunk.path_in_schema.endswith(".bytes")
            if holds_bytes and chunk.compression == "UNCOMPRESSED":
                return chunk.dictionary_page_offset or chunk.data_page_offset
        return -1

    def _chunks(self, group: int, columns: list[str]) -> list[Any]:
        starts = tuple(f"{column}." for column in columns)
        leaves = [number for number, leaf in enumerate(self._leaves) if f"{leaf}.".startswith(starts)]
        # pyarrow aborts the process when it is asked about a damaged column, but raises when it reads one. So the
        # columns are first opened for no rows.
        next(self._reader.reader.iter_batches(0, [group], leaves, use_threads=False), None)
        return list(map(self._metadata.row_group(group).column, leaves))


class Arrow:
    """Offers what `Parquet` does. The whole file is one group. It is mapped, so that no batch is copied."""

    def __init__(self, path: str, file: BinaryIO) -> None:
        self.path, self.allowance = path, Allowance(path, size := os.path.getsize(path))
        with pyarrow.memory_map(os.fsencode(path)) as mapped:
            stream = mapped.read_buffer()
        if file.read(8) == _ARROW_FILE_START:
            stream = stream[8:]
        elif stream[-8:].to_pybytes() != _ARROW_STREAM_END:
            raise EOFError("it lacks its end")
        if any(map(_is_compressed, ipc.MessageReader.open_stream(stream))):
            raise CodecError(f"{path} is compressed. Write it again without compression, or as parquet.")
        reader = ipc.open_stream(stream)
        self.schema, self._batches = reader.schema, list(reader)
        self.groups = [(sum(batch.num_rows for batch in self._batches), size)]

    def batches(self, group: int, columns: list[str]) -> Iterator[Any]:
        return (batch.select(columns) for batch in self._batches)

    def plain_start(self, group: int, column: str) -> int:
        return 0


Table = Parquet | Arrow


def _is_compressed(message: Any) -> bool:
    """pyarrow does not tell, and would unpack a batch to any size that it claims. So this reads the flatbuffer."""
    data = message.metadata.to_pybytes()

    def number(format: str, at: int) -> int:
        return struct.unpack_from(format, data, at)[0]

    # These are the numbers of the fields Message.header, DictionaryBatch.data and RecordBatch.compression.
    route = {"record batch": (2, 3), "dictionary": (2, 1, 3)}.get(message.type, ())
    table = number("<I", 0)
    for field in route:
        fields, slot = table - number("<i", table), 4 + 2 * field
        if slot >= number("<H", fields) or not (offset := number("<H", fields + slot)):
            return False
        table += offset + number("<I", table + offset)
    return bool(route)
