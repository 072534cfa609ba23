"""The bytes of an audio file, whether it is on disk, in an archive or part of another file."""

import io
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, BinaryIO

_SEARCHED_AT_ONCE, _OVERLAP = 1 << 20, 64
_SIGNATURES = [
    re.compile(signature, re.DOTALL)
    for signature in (
        rb"RIFF....WAVE",
        rb"fLaC[\0\x80]\0\0\x22",
        rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb]....\0{7,30}(?:Xing|Info)",
        rb"FORM....AIF[FC]",
        rb"\.snd\0\0\0",
        rb"caff\0\x01\0\0desc",
        rb"\0\0\0.ftyp",
        rb"0&\xb2u\x8ef\xcf\x11",
    )
]
"""How files start: WAV, FLAC, MP3, AIFF, AU, CAF, MP4 and WMA."""


@dataclass(frozen=True)
class Content:
    file: BinaryIO
    name: str
    """What messages call it."""
    size: int
    path: str | None = None
    """Set if it is a whole file on disk, which the libraries then read by themselves."""
    begin: int = 0
    version: tuple[Any, ...] | None = None
    """Of a file on disk: a value that changes when the file does."""
    problems: list[str] = field(default_factory=list)
    """What has been found wrong with it so far. Each goes on from its name, as in "is cut short"."""

    def read(self, offset: int, count: int) -> bytes:
        if not 0 <= offset < self.size:
            return b""
        self.file.seek(self.begin + offset)
        return self.file.read(min(count, self.size - offset))

    def part(self, begin: int, end: int) -> "Content":
        """The bytes from `begin` to `end` as a file of their own. Its problems are those of the whole."""
        if (begin, end) == (0, self.size):
            return self
        return replace(self, begin=self.begin + begin, size=end - begin, path=None)

    def after_tags(self, offset: int) -> int:
        """The offset of the first byte from `offset` on that is not part of a tag or of the zeros that pad one."""
        while size := tag_size(head := self.read(offset, 512)) or len(head) - len(head.lstrip(b"\0")):
            offset += size
        return offset

    def note_shortfall(self, found: float, declared: float, rate: float) -> None:
        """`rate` is how many of the units that were found and declared make a second."""
        self.problems.append(f"is cut short or damaged: it holds {found / rate:.2f} s of {declared / rate:.2f} s")

    def note_later_files(self) -> None:
        """For the end of a whole read, when a search for joined files costs little more."""
        if self.remembered(Content.later_starts):
            self.problems.append("is several files that were joined, so what follows the first may be missing or wrong")

    def remembered(self, search: Callable[..., Any], *arguments: Any) -> Any:
        """The result of `search(self, *arguments)`, which reads the whole file. It is kept for the file's next clip."""
        results = _results(self.version, self.begin, self.size) if self.version else {}
        if search not in results:
            results[search] = search(self, *arguments)
        return results[search]

    def later_starts(self) -> list[int]:
        """The offsets at which further files of its format start, if several were joined. This reads the whole file."""
        head = self.read(0, _OVERLAP)
        return [
            base + found.start()
            for signature in _SIGNATURES
            if signature.match(head)
            for base in range(0, self.size, _SEARCHED_AT_ONCE)
            for found in signature.finditer(self.read(base, _SEARCHED_AT_ONCE + _OVERLAP))
            if found.start() < _SEARCHED_AT_ONCE
        ][1:]


@lru_cache(8192)
def _results(version: tuple[Any, ...], begin: int, size: int) -> dict[Any, Any]:
    return {}


def tag_size(head: bytes) -> int:
    """The size of the ID3 or APE tag that starts with these bytes, or zero if they start none."""
    if head.startswith(b"ID3") and len(head) >= 10 and max(head[6:10]) < 128:
        footer = 10 if head[5] & 0x10 else 0
        return 10 + (head[6] << 21 | head[7] << 14 | head[8] << 7 | head[9]) + footer
    if head.startswith(b"APETAGEX"):
        return 32 + int.from_bytes(head[12:16], "little")
    return 128 if head.startswith(b"TAG") else 0


class Reader(io.RawIOBase):
    """A file object over a content, with a position of its own.

    It is called from C, where an exception is only printed, so a seek that a damaged header asks for never raises.
    """

    def __init__(self, content: Content, name: str = "") -> None:
        self._content, self._position, self.name = content, 0, name

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        target = offset + (0, self._position, self._content.size)[whence]
        if 0 <= target < 1 << 62:
            self._position = target
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self._content.read(self._position, len(buffer))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
