"""The lines of a list, however it was saved, and the values of one in JSON."""

import codecs
import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

from codec.errors import CodecError

MAX_BYTES = 1 << 31
MAX_EXPANSION = 300
"""How many times its own size a gzipped list may unpack to, beyond a first MiB. Real lists reach about 100."""
UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_PART = 1 << 16

Line = tuple[int, str]
"""A line's number, and its text without the line ending."""


def lines_of(path: Path) -> Iterator[Line]:
    """The lines that are not blank. Bytes that are not UTF-8 come as surrogates, so a path keeps them."""
    try:
        with path.open("rb") as file:
            limit = min(MAX_BYTES, (1 << 20) + MAX_EXPANSION * path.stat().st_size)
            content = gzip.GzipFile(fileobj=file) if file.peek().startswith(b"\x1f\x8b") else file
            is_utf16 = content.peek(2).startswith(UTF16_MARKS)
            encoding, errors = ("utf-16", "replace") if is_utf16 else ("utf-8", "surrogateescape")
            text, number = io.TextIOWrapper(content, encoding, errors), 1
            while part := text.read(_PART):
                if "\0" in part or "\0" in (rest_of_line := text.readline(limit)):
                    raise CodecError(f"{path} is not text. Save the list as UTF-8, or unpack the archive.")
                if content.tell() > MAX_BYTES:
                    raise CodecError(f"{path} is longer than the limit of {MAX_BYTES:,} bytes for a list. Split it.")
                if content.tell() > limit:
                    raise CodecError(f"{path} unpacks to over {MAX_EXPANSION} times its size. Unpack it first.")
                part += rest_of_line
                if not part.isspace():
                    # Lists that were joined with `cat` have a byte order mark at each seam.
                    lines = enumerate((line.removeprefix("\ufeff") for line in part.split("\n")), number)
                    yield from (line for line in lines if line[1].strip())
                number += part.count("\n")
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise CodecError(f"{path} is cut short or damaged ({error}).") from None
    except OSError as error:
        raise CodecError(f"{path} cannot be read: {error.strerror}.") from None


def first_lines(path: Path, count: int = 10) -> list[str]:
    """Enough of a list's lines to tell its kind by."""
    return [line for _, line in itertools.islice(lines_of(path), count)]


def json_values(path: Path) -> Iterator[tuple[int, object]]:
    """Each value of a JSON array with its position, or of JSON Lines with its line number. A damaged line is None."""
    if re.match(r"\s*(\[|\{\s*$)", "".join(first_lines(path, 1))):
        whole = parsed("\n".join(line for _, line in lines_of(path)))
        if isinstance(whole, list | dict):
            return enumerate(whole if isinstance(whole, list) else [whole], 1)
    return ((number, parsed(line.rstrip(", \t"))) for number, line in lines_of(path))


def parsed(text: str) -> object:
    """The value that this JSON spells, or None if it is damaged."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def is_unicode(text: str) -> bool:
    """Whether the text is free of the surrogates that stand for bytes of another encoding."""
    return text.isascii() or re.search("[\ud800-\udfff]", text) is None
