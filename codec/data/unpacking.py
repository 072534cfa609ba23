"""Reading recordings that a shard has compressed together, in bounded memory.

A gzipped tar, or a column of a parquet row group, can only be unpacked from its start. Such a stream is cut into packs.
A pack is unpacked whole and kept for a while, and the stream stays open behind it, so that reading in order is linear.
"""

import atexit
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

STRETCH_BYTES = 1 << 26
"""A pack holds about this much at most."""
KEPT_BYTES = 4 * STRETCH_BYTES
_OPEN_STREAMS = 2

Contents = Generator[tuple[int, bytes], None, None]
"""The place and the bytes of each recording in a stream. Places ascend."""
Stream = Callable[[], Contents]


@dataclass(frozen=True, eq=False)
class Pack:
    """Consecutive recordings of a stream."""

    stream: Stream
    places: range
    stretch: int
    """The packs of a shard that share this number fit in memory together."""
    cost: int
    """The bytes that are unpacked to read it from the start of the stream."""
    is_last: bool


class Unpacker:
    """Keeps the packs that were read last. All threads share one, so memory does not grow with their number."""

    def __init__(self) -> None:
        # A lock would do for safety, but allocators keep freed memory for each thread that has used it.
        self._worker = ThreadPoolExecutor(1, "unpacker")
        self._kept: dict[Pack, dict[int, bytes]] = {}
        self._kept_bytes = 0
        self._open: dict[Stream, tuple[int, Contents]] = {}
        """Streams that were left part of the way through, each with the first place that it can still give."""

    def read(self, pack: Pack, place: int) -> bytes:
        """The recording at `place`. It is empty if the stream no longer holds one there."""
        return self._worker.submit(self._read, pack, place).result()

    def close(self) -> None:
        """Finish what is being read, and close the streams that are open."""
        self._worker.shutdown()
        while self._open:
            self._open.popitem()[1][1].close()

    def _read(self, pack: Pack, place: int) -> bytes:
        contents = self._kept.pop(pack, None)
        if contents is None:
            contents = self._unpack(pack)
            self._kept_bytes += sum(map(len, contents.values()))
        while self._kept and self._kept_bytes > KEPT_BYTES:
            oldest = self._kept.pop(next(iter(self._kept)))
            self._kept_bytes -= sum(map(len, oldest.values()))
        self._kept[pack] = contents
        return contents.get(place, b"")

    def _unpack(self, pack: Pack) -> dict[int, bytes]:
        position, stream = self._open.pop(pack.stream, (0, None))
        if stream is None or position > pack.places.start:
            stream = pack.stream()
        contents = {}
        for place, content in stream:
            if place in pack.places:
                contents[place] = content
            if place >= pack.places[-1]:
                break
        if pack.is_last:
            stream.close()
        else:
            self._open[pack.stream] = pack.places.stop, stream
        if len(self._open) > _OPEN_STREAMS:
            self._open.pop(next(iter(self._open)))[1].close()
        return contents


UNPACKER = Unpacker()
atexit.register(UNPACKER.close)
