"""Keeping text as text. A file's name or header can hold characters that a terminal would obey."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TextIO

_CONTROLS = r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
"""All but the tab and the newline, with the marks that reverse text, and the bytes of a name that is not UTF-8."""


def line(text: str) -> str:
    """Return `text` as one line, with Python's escapes for its control characters."""
    return _escaped(rf"{_CONTROLS}|[\t\n]", text)


def message(text: str) -> str:
    """The same for a message, which may go on in indented lines."""
    return _escaped(rf"{_CONTROLS}|\n(?!  )", text)


def lines(text: str) -> str:
    """The same for text whose tabs and newlines are all meant."""
    return _escaped(_CONTROLS, text)


@contextmanager
def escaping() -> Iterator[None]:
    """Apply `lines` to all that is printed within the block, by this package or by any other."""
    streams = sys.stdout, sys.stderr
    sys.stdout, sys.stderr = (stream and _Escaping(stream) for stream in streams)
    try:
        yield
    finally:
        sys.stdout, sys.stderr = streams


def unescaped(stream: TextIO) -> TextIO:
    """Return the stream on which to draw a progress bar, whose control characters are meant."""
    return stream.raw_text if isinstance(stream, _Escaping) else stream


class _Escaping:
    def __init__(self, stream: TextIO) -> None:
        self.raw_text = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self.raw_text, name)

    def write(self, text: str) -> int:
        self.raw_text.write(lines(text))
        return len(text)


def _escaped(pattern: str, text: str) -> str:
    return re.sub(pattern, lambda match: ascii(match[0])[1:-1], text)
