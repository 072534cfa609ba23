"""A long list of whole files, in a quarter of the memory that a `Recording` for each would take."""

import os
from array import array
from collections.abc import Sequence
from typing import overload

from codec.data.corpus import Recording


class PackedFiles(Sequence[Recording]):
    """Keeps numbers in an array and text in one buffer, and makes a `Recording` when one is asked for."""

    def __init__(self, root: str) -> None:
        """Files are named relative to `root`."""
        self._prefix = os.path.join(root, "")
        self._text = bytearray()
        self._ends, self._rates, self._frames = array("q", [0]), array("q"), array("q")

    def append(self, path: str, sample_rate: int, frames: int, identity: str) -> None:
        # A file's name may hold bytes that are not UTF-8, which Python gives as surrogates.
        self._text += f"{identity} {path}".encode(errors="surrogatepass")
        self._ends.append(len(self._text))
        self._rates.append(sample_rate)
        self._frames.append(frames)

    def __len__(self) -> int:
        return len(self._frames)

    @overload
    def __getitem__(self, index: int) -> Recording: ...

    @overload
    def __getitem__(self, index: slice) -> list[Recording]: ...

    def __getitem__(self, index: int | slice) -> Recording | list[Recording]:
        chosen = range(len(self))[index]
        return [self._unpack(number) for number in chosen] if isinstance(chosen, range) else self._unpack(chosen)

    def _unpack(self, number: int) -> Recording:
        text = self._text[self._ends[number] : self._ends[number + 1]].decode(errors="surrogatepass")
        identity, _, path = text.partition(" ")
        return Recording(path.removeprefix(self._prefix), path, self._rates[number], self._frames[number], identity)
