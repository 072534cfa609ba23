"""A corpus's recordings in one file that worker processes map, so that they neither parse nor copy a long list.

The file holds the number of recordings, the running sum of their chances, the offsets of their pickles, those pickles,
and last a pickle of the packs of compressed shards. A pack is large, and many recordings share it.
"""

import io
import mmap
import pickle
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import IO

import numpy as np

from codec.data.corpus import Recording
from codec.data.unpacking import Pack

_NUMBER_BYTES = 8


@contextmanager
def written(recordings: Sequence[Recording], ends: np.ndarray) -> Iterator[int]:
    """The descriptor of such a file. The file has no name, so it goes with the last process that has it open."""
    count = len(recordings)
    offsets = np.empty(count + 1, np.int64)
    with tempfile.TemporaryFile() as file:
        offsets[0] = file.seek(_NUMBER_BYTES * (1 + count + len(offsets)))
        pickler = _Pickler(file)
        for number, recording in enumerate(recordings):
            pickler.dump(recording)
            pickler.clear_memo()
            offsets[number + 1] = file.tell()
        pickle.dump(list(pickler.packs), file)
        file.seek(0)
        file.writelines(array.tobytes() for array in (np.array(count, np.int64), ends.astype(np.float64), offsets))
        file.flush()
        yield file.fileno()


class RecordingTable:
    def __init__(self, descriptor: int) -> None:
        self._bytes = mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ)
        count = int(np.frombuffer(self._bytes, np.int64, 1)[0])
        self.ends = np.frombuffer(self._bytes, np.float64, count, offset=_NUMBER_BYTES)
        self._offsets = np.frombuffer(self._bytes, np.int64, count + 1, offset=_NUMBER_BYTES * (1 + count))
        self._packs: list[Pack] = pickle.loads(self._bytes[self._offsets[-1] :])

    def __getitem__(self, number: int) -> Recording:
        return _Unpickler(self._bytes[self._offsets[number] : self._offsets[number + 1]], self._packs).load()


class _Pickler(pickle.Pickler):
    """Writes a number in the place of each pack."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self.packs: dict[Pack, int] = {}

    def persistent_id(self, value: object) -> int | None:
        return self.packs.setdefault(value, len(self.packs)) if isinstance(value, Pack) else None


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, packs: Sequence[Pack]) -> None:
        super().__init__(io.BytesIO(data))
        self._packs = packs

    def persistent_load(self, number: int) -> Pack:
        return self._packs[number]
