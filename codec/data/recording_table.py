"""A long list of recordings as one run of bytes: a pickle of each, and then the offsets of those pickles.

It takes half the memory of the objects, and processes that map it from a file need no copy of their own.
"""

import pickle
from array import array
from collections.abc import Iterable, Sequence
from mmap import mmap
from typing import IO, Any

from codec.data.corpus import Recording


def write_table(file: IO[bytes], recordings: Iterable[Recording]) -> None:
    offsets = array("q", [0])
    for recording in recordings:
        offsets.append(offsets[-1] + file.write(pickle.dumps(recording)))
    file.write(offsets)


class RecordingTable(Sequence[Recording]):
    """Reads what `write_table` wrote. A `Recording` is made each time that it is asked for."""

    def __init__(self, content: bytes | mmap) -> None:
        self._content = memoryview(content)
        end_of_pickles = self._content[-8:].cast("q")[0]
        self._offsets = self._content[end_of_pickles:].cast("q")

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: int | slice) -> Any:
        chosen = range(len(self))[index]
        if isinstance(chosen, range):
            return [self[number] for number in chosen]
        return pickle.loads(self._content[self._offsets[chosen] : self._offsets[chosen + 1]])
