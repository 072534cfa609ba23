"""How much a shard may unpack to, so that a small file cannot ask for gigabytes or for hours."""

import os

from codec.errors import CodecError

FREE_BYTES, MAX_EXPANSION = 1 << 26, 100
FREE_ENTRIES = 10_000
"""Beyond these, a file may have one entry for each of its bytes. A real recording takes hundreds."""


class Excess(CodecError):
    """A file has used up its allowance. Nothing more of it is read."""


class Allowance:
    def __init__(self, path: str, way_out: str) -> None:
        self._path, self._way_out = path, way_out
        size = os.path.getsize(path)
        self._bytes, self._entries = FREE_BYTES + MAX_EXPANSION * size, FREE_ENTRIES + size
        self._spent_bytes = self._spent_entries = 0

    def spend(self, size: int = 0, entries: int = 0) -> None:
        """Count bytes, and rows, headers or lines, that are about to be unpacked."""
        self._spent_bytes += size
        self._spent_entries += entries
        if self._spent_bytes > self._bytes:
            raise self._excess(f"{self._bytes:,} bytes")
        if self._spent_entries > self._entries:
            raise self._excess(f"{self._entries:,} rows, headers or lines")

    def _excess(self, limit: str) -> Excess:
        return Excess(f"{self._path} unpacks to over {limit}, the limit for a file of its size. {self._way_out}")
