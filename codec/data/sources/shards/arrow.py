"""One Arrow shard, as `save_to_disk` of Hugging Face's `datasets` writes it."""

import mmap
import os
import re
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from codec.data import unpacking
from codec.data.members import Member, Scan
from codec.data.sources.shards import columnar
from codec.data.sources.shards.allowance import Allowance
from codec.errors import CodecError

SUFFIXES = (".arrow",)
_FILE_MAGIC = b"ARROW1\0\0"
"""Arrow's file format is its stream format with this in front, and an index behind."""
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"
_HEADER, _DATA, _COMPRESSION = 2, 1, 3
"""The numbers of fields in Arrow's Message, DictionaryBatch and RecordBatch."""


def has_signature(path: str) -> bool:
    """The stream format has none."""
    return False


def is_cache(path: str) -> bool:
    """Whether `Dataset.map` or `filter` left this file. It repeats the dataset that it lies beside."""
    return re.fullmatch(r"cache-[0-9a-f]{16}.*\.arrow", os.path.basename(path)) is not None


def scan(path: str, member_done: Callable[[], None]) -> Scan:
    with _open(path) as table:
        return columnar.scan(table, member_done)


def unpack(path: str, stream: str, members: Sequence[Member]) -> unpacking.Contents:
    with _open(path) as table:
        yield from columnar.unpack(table, stream, members)


@contextmanager
def _open(path: str) -> Iterator["_Table"]:
    import pyarrow

    with columnar.damage_reported(path, _Table.format), pyarrow.memory_map(os.fsencode(path)) as file:
        yield _Table(path, file.read_buffer())


class _Table:
    """The whole file is one group. It is mapped, so that no batch is copied."""

    format = "Arrow"

    def __init__(self, path: str, content: Any) -> None:
        from pyarrow import ipc

        self.path = path
        is_stream = content[: len(_FILE_MAGIC)].to_pybytes() != _FILE_MAGIC
        stream = content if is_stream else content[len(_FILE_MAGIC) :]
        if any(map(_is_compressed, ipc.MessageReader.open_stream(stream))):
            raise CodecError(f"{path} is compressed. Write it again without compression, or as parquet.")
        if is_stream and content[-len(_END_OF_STREAM) :].to_pybytes() != _END_OF_STREAM:
            raise CodecError(f"{path} is cut short. Fetch it again.")
        reader = ipc.open_stream(stream)
        self.schema, self._batches = reader.schema, list(reader)
        self.groups = [(sum(batch.num_rows for batch in self._batches), content.size)]

    def batches(self, group: int, columns: list[str], allowance: Allowance) -> Iterator[Any]:
        return (batch.select(columns) for batch in self._batches)

    def locator(self, group: int, column: str) -> Callable[[bytes], int | None]:
        position = 0

        def find(content: bytes) -> int | None:
            """Values lie in their order. If one is not there, the column holds samples, and no later one is either."""
            nonlocal position
            if position >= 0:
                with open(self.path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
                    position = mapped.find(content, position)
            return position if position >= 0 else None

        return find


def _is_compressed(message: Any) -> bool:
    """pyarrow does not tell, and would unpack a batch to any size that it claims. So this reads the flatbuffer."""
    data = message.metadata.to_pybytes()

    def number(format: str, at: int) -> int:
        return struct.unpack_from(format, data, at)[0]

    def child(table: int, field: int) -> int | None:
        fields, slot = table - number("<i", table), 4 + 2 * field
        offset = number("<H", fields + slot) if slot < number("<H", fields) else 0
        return table + offset + number("<I", table + offset) if offset else None

    batch = child(number("<I", 0), _HEADER) if message.type in ("record batch", "dictionary") else None
    if batch and message.type == "dictionary":
        batch = child(batch, _DATA)
    return batch is not None and child(batch, _COMPRESSION) is not None
