"""Reading recordings that a shard has compressed together, in bounded memory.

A gzipped tar, or a column of a parquet row group, is a stream that can only be unpacked from its start. What has been
unpacked is kept for a while, and the stream stays open behind it, so that reading about in order unpacks it once.
"""

import atexit
from collections import OrderedDict
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

KEPT_BYTES = 1 << 28
_OPEN_STREAMS = 2

Contents = Generator[tuple[int, bytes], None, None]
"""The place and the bytes of each recording in a stream. A place is the number of bytes that come before."""


class Stream(NamedTuple):
    unpack: Callable[[str, str], Contents]
    """Is given `path` and `name`."""
    path: str
    name: str
    last_place: int
    modified: int
    """Keeps what was unpacked from being taken for that of a later file at the same path."""


class Unpacker:
    """Keeps the recordings that were used last. All threads share one, so memory does not grow with their number."""

    def __init__(self) -> None:
        # A lock would do for safety, but allocators keep freed memory for each thread that has used it.
        self._worker = ThreadPoolExecutor(1, "unpacker")
        self._kept: OrderedDict[tuple[Stream, int], bytes] = OrderedDict()
        self._kept_bytes = 0
        self._open: dict[Stream, tuple[int, Contents]] = {}
        """Streams that were left part of the way through, each with the last place that it gave."""

    def read(self, stream: Stream, place: int) -> bytes:
        """The recording at `place`. It is empty if the stream no longer holds one there."""
        return self._worker.submit(self._read, stream, place).result()

    def close(self) -> None:
        self._worker.shutdown()
        self._open.clear()

    def _read(self, stream: Stream, wanted: int) -> bytes:
        if (stream, wanted) not in self._kept:
            place, contents = self._open.pop(stream, (0, None))
            if contents is None or place >= wanted:
                contents = stream.unpack(stream.path, stream.name)
            for place, content in contents:
                self._keep((stream, place), content)
                if place >= wanted:
                    break
            if place < stream.last_place:
                self._open[stream] = place, contents
            if len(self._open) > _OPEN_STREAMS:
                del self._open[next(iter(self._open))]
        content = self._kept.get((stream, wanted), b"")
        self._keep((stream, wanted), content)
        return content

    def _keep(self, key: tuple[Stream, int], content: bytes) -> None:
        """Make room by dropping those that were used longest ago. The newest stays, however large."""
        self._kept_bytes += len(content) - len(self._kept.pop(key, b""))
        while self._kept and self._kept_bytes > KEPT_BYTES:
            self._kept_bytes -= len(self._kept.popitem(last=False)[1])
        self._kept[key] = content


UNPACKER = Unpacker()
atexit.register(UNPACKER.close)
