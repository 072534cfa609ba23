"""The lines of a list, however it was saved, read a part at a time."""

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
_PART = 1 << 16
_FIRST_LINES = 10

Line = tuple[int, str]
"""A line's number, and its text without the line ending."""


def lines_of(path: Path) -> Iterator[Line]:
    """The lines that are not blank. Bytes that are not UTF-8 come as surrogates, so a path keeps them."""
    number, unfinished = 1, list[str]()
    for part in itertools.chain(_parts(path), ["\n"]):
        finished, newline, rest = part.rpartition("\n")
        if newline:
            text = "".join([*unfinished, finished])
            if not text.isspace():
                # Lists that were joined with `cat` have a byte order mark at each seam.
                lines = enumerate((line.removeprefix("\ufeff") for line in text.split("\n")), number)
                yield from (item for item in lines if item[1].strip())
            number, unfinished = number + text.count("\n") + 1, []
        unfinished.append(rest)


def _parts(path: Path) -> Iterator[str]:
    """The list's text, unpacked if it is gzipped, with every line ending as a newline."""
    try:
        with path.open("rb") as file:
            zipped = file.read(2) == b"\x1f\x8b"
        limit = (1 << 20) + MAX_EXPANSION * path.stat().st_size
        with gzip.open(path) if zipped else path.open("rb") as content:
            is_utf16 = content.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
            content.seek(0)
            encoding, errors = ("utf-16", "replace") if is_utf16 else ("utf-8", "surrogateescape")
            with io.TextIOWrapper(content, encoding, errors) as text:
                while part := text.read(_PART):
                    if content.tell() > MAX_BYTES:
                        raise CodecError(
                            f"{path} is longer than the limit of {MAX_BYTES:,} bytes for a list. Split it."
                        )
                    if zipped and content.tell() > limit:
                        raise CodecError(
                            f"{path} unpacks to over {MAX_EXPANSION} times its size. If it is a list, unpack it first."
                        )
                    if "\0" in part:
                        raise CodecError(f"{path} is not text. Save the list as UTF-8, or unpack the archive.")
                    yield part
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise CodecError(f"{path} is cut short or damaged ({error}).") from None
    except OSError as error:
        raise CodecError(f"{path} cannot be read: {error.strerror}.") from None


def first_lines(path: Path) -> list[str]:
    """Enough of a list's lines to tell its kind by."""
    return [line for _, line in itertools.islice(lines_of(path), _FIRST_LINES)]


def is_json(path: Path) -> bool:
    return any(re.match(r'\s*(\[\s*$|\{\s*"|\[\s*[{"]|\{\s*$)', line) for line in first_lines(path))


def json_values(path: Path) -> Iterator[tuple[int, object]]:
    """Each value of a JSON array with its position, or of JSON Lines with its line number. A damaged line is None."""
    first = "".join(first_lines(path)[:1]).strip()
    if first.startswith("[") or first == "{":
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
