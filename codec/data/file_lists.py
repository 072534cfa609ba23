"""Lists of audio files: plain lines, CSV and TSV with or without headers, fairseq's manifests, and JSON Lines."""

import codecs
import csv
import gzip
import json
import os
import re
import unicodedata
import zlib
from collections import Counter
from pathlib import Path

from codec.data.decoders import is_audio_name
from codec.errors import CodecError

_SUFFIXES = (".csv", ".tsv", ".txt", ".lst", ".list", ".json", ".jsonl", ".ndjson", ".gz")
_PATH_HEADINGS = ("path", "audio_filepath", "file", "filename", "file_name", "filepath", "audio", "wav")
_SEPARATORS = ("\0", "\t", ",", ";", "|")
"""The first stands for none: each line is one path, commas and all."""
_ROWS_TRIED = 200
MAX_BYTES = 1 << 31
MAX_EXPANSION = 300
"""How many times its own size a gzipped list may unpack to, beyond a first MiB. Real lists reach about 100."""

Row = list[str]


def is_list(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES


def read(path: Path) -> tuple[list[str], list[str]]:
    """The absolute paths that the list names, and a reason for each line that names none."""
    numbers, lines = _filled_lines(_text(path))
    first = lines[0].strip() if lines else ""
    # fairseq's first line is the folder that the rest are in.
    stated = path.parent / first.strip('",;\t')
    folders = [stated, path.parent] if first and os.path.isdir(stated) else [path.parent]
    roots = [*map(os.path.abspath, folders), os.getcwd()]
    is_json = first == "[" or any(line.lstrip().startswith(('{"', "[{", '["')) for line in lines[:10])
    named = _from_json(numbers, lines) if is_json else _from_table(path, numbers, lines, roots)
    if not any(named.values()):
        raise CodecError(f"{path} names no audio files. It needs a path in each line or row.")
    sample = [name for name in named.values() if name][:_ROWS_TRIED]
    root = max(roots, key=lambda root: sum(os.path.exists(_locate(root, name)) for name in sample))
    paths = [_locate(root, name) for name in named.values() if name]
    return paths, [f"Entry {number} of {path} names no audio file." for number, name in named.items() if not name]


def _filled_lines(text: str) -> tuple[list[int], list[str]]:
    """The numbers and the text of the lines that are not blank. Blank ones take no memory."""
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    numbers, lines, number, counted = [], [], 1, 0
    for match in re.finditer(r"\S.*", text):
        start = text.rfind("\n", 0, match.start()) + 1
        number, counted = number + text.count("\n", counted, start), start
        numbers.append(number)
        lines.append(text[start : match.end()])
    return numbers, lines


def _text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            zipped = file.read(2) == b"\x1f\x8b"
        size = path.stat().st_size
        limit = min(MAX_BYTES, (1 << 20) + MAX_EXPANSION * size if zipped else size)
        with gzip.open(path) if zipped else path.open("rb") as content:
            data = content.read(limit + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise CodecError(f"{path} is cut short or damaged ({error}).") from None
    if len(data) > MAX_BYTES:
        raise CodecError(f"{path} is longer than the limit of {MAX_BYTES:,} bytes for a file list.")
    if zipped and len(data) > limit:
        raise CodecError(f"{path} unpacks to over {MAX_EXPANSION} times its size. If it is a list, unpack it first.")
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", "replace")
    if b"\0" in data:
        raise CodecError(f"{path} is not text. Save the list as UTF-8, or unpack the archive.")
    return data.decode("utf-8-sig", "surrogateescape")


def _locate(root: str, name: str) -> str:
    """The path as written or, if that is not there, as another system would have spelled it."""
    raw = name.encode("utf-8", "surrogateescape")
    spellings = [os.fsdecode(raw), slashed := os.fsdecode(raw).replace("\\", "/")]
    if not name.isascii():
        spellings += [
            os.fsdecode(raw.replace(b"\\", b"/").decode("cp1252", "replace").encode()),
            *(unicodedata.normalize(form, slashed) for form in ("NFC", "NFD")),
        ]
    paths = [
        os.path.normpath(os.path.join(root, os.path.expanduser(spelling))) for spelling in dict.fromkeys(spellings)
    ]
    return next(filter(os.path.exists, paths), paths[0]) if paths[1:] else paths[0]


def _from_json(numbers: list[int], lines: list[str]) -> dict[int, str | None]:
    def named(entry: object) -> str | None:
        fields = {key.lower(): value for key, value in entry.items()} if isinstance(entry, dict) else {"path": entry}
        return next(
            (value for key in _PATH_HEADINGS if isinstance(value := fields.get(key), str) and "\0" not in value), None
        )

    def parsed(text: str) -> object:
        try:
            return json.loads(text)
        except (ValueError, RecursionError):
            return None

    if isinstance(whole := parsed("\n".join(lines)), list):
        return dict(enumerate(map(named, whole), 1))
    return {number: named(parsed(line.rstrip(", "))) for number, line in zip(numbers, lines, strict=True)}


def _from_table(path: Path, numbers: list[int], lines: list[str], roots: list[str]) -> dict[int, str | None]:
    def rows(separator: str, lines: list[str]) -> list[Row]:
        if separator == "\0":
            return [[line.strip().strip('"')] for line in lines]
        # Line by line, so that a stray quote in a transcript cannot swallow the rows after it.
        return [
            [
                cell.strip()
                for cell in next(
                    csv.reader([line[: csv.field_size_limit()]], delimiter=separator, skipinitialspace=True), []
                )
            ]
            for line in lines
        ]

    def merit(separator: str) -> tuple[int, int]:
        names = [cell for row in rows(separator, lines[:_ROWS_TRIED]) for cell in row if is_audio_name(cell)]
        return sum(any(os.path.exists(_locate(root, name)) for root in roots) for name in names), len(names)

    table = rows(max(_SEPARATORS, key=merit), lines)
    counts = Counter(column for row in table for column, cell in enumerate(row) if is_audio_name(cell))
    columns = [column for column, count in counts.items() if 2 * count > max(counts.values())]
    if not columns:
        return {}
    start = next(number for number, row in enumerate(table) if any(map(is_audio_name, row)))
    if columns[1:]:
        headings = [cell.lower() for cell in next((row for row in reversed(table[:start]) if any(row)), [])]
        if not (
            chosen := [
                headings.index(name) for name in _PATH_HEADINGS if name in headings and headings.index(name) in columns
            ]
        ):
            listed = " and ".join(str(column + 1) for column in sorted(columns))
            raise CodecError(
                f"{path} has audio files in columns {listed}. Add a header that calls the one to use `path`."
            )
        columns = chosen
    body = (
        (number, row)
        for number, row in zip(numbers[start:], table[start:], strict=True)
        if any(row) and not (row[0].startswith("#") and not os.path.exists(_locate(roots[0], row[0])))
    )
    return {number: next(filter(is_audio_name, row[columns[0] : columns[0] + 1]), None) for number, row in body}
