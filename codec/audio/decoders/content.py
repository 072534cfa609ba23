"""The bytes of an audio file, whether it is on disk, in an archive or part of another file."""

import io
import os
import re
import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, BinaryIO, TypeVar

_Result = TypeVar("_Result")
_SURVEYS_KEPT = 8192
_SEARCHED_AT_ONCE = 1 << 20
_surveys: dict[tuple[Any, ...], Any] = {}
_surveys_lock = threading.Lock()


@dataclass(frozen=True)
class Content:
    file: BinaryIO
    name: str
    """What messages call it."""
    size: int
    path: str | None = None
    """Set if it is a whole file on disk, which the libraries then read by themselves."""
    begin: int = 0
    problems: list[str] = field(default_factory=list)
    """What has been found wrong with it so far. Each goes on from its name, as in "is cut short"."""

    def read(self, offset: int, count: int) -> bytes:
        count = min(count, self.size - offset)
        if count <= 0 or offset < 0:
            return b""
        self.file.seek(self.begin + offset)
        return self.file.read(count)

    def part(self, begin: int, end: int) -> "Content":
        """The bytes from `begin` to `end` as a file of their own. Its problems are those of the whole."""
        if (begin, end) == (0, self.size):
            return self
        return replace(self, begin=self.begin + begin, size=end - begin, path=None)

    def surveyed(self, survey: Callable[["Content"], _Result]) -> _Result:
        """The result of `survey`, which reads the whole file. It is remembered for the file's next clip."""
        if self.path is None:
            return survey(self)
        status = os.fstat(self.file.fileno())
        key = survey, self.path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        result = _surveys.get(key)
        if result is None:
            result = survey(self)
            with _surveys_lock:
                _surveys[key] = result
                if len(_surveys) > _SURVEYS_KEPT:
                    del _surveys[next(iter(_surveys))]
        return result

    def find_all(self, signature: re.Pattern[bytes], length: int, start: int) -> list[int]:
        """The offsets, from `start` on, of a signature that is `length` bytes long. This reads the whole file."""
        return [
            base + found.start()
            for base in range(start, self.size, _SEARCHED_AT_ONCE)
            for found in signature.finditer(self.read(base, _SEARCHED_AT_ONCE + length - 1))
        ]

    def after_id3(self) -> int:
        """The offset of the first byte after any ID3v2 tags at the start."""
        offset = 0
        while size := id3_size(self.read(offset, 10)):
            offset += size
        return offset


def id3_size(header: bytes) -> int:
    """The size of the ID3v2 tag that starts with these ten bytes, or zero if they start none."""
    if len(header) < 10 or header[:3] != b"ID3" or max(header[6:10]) > 127:
        return 0
    footer = 10 if header[5] & 0x10 else 0
    return 10 + (header[6] << 21 | header[7] << 14 | header[8] << 7 | header[9]) + footer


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

    def tell(self) -> int:
        return self._position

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
