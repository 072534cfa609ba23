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

from codec.data.corpus import Corpus
from codec.data.decoders import is_audio_name
from codec.data.index_cache import Progress
from codec.data.probing import probe_files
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


def recognises(path: Path) -> bool:
    return path.is_file() and path.suffix.lower() in _SUFFIXES


def index(path: Path, progress: Progress) -> Corpus:
    paths, left_out = read(path)
    found = probe_files(path, paths, os.path.commonpath([os.path.dirname(item) for item in paths]), progress)
    return Corpus(found.recordings, left_out + found.left_out)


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
    """The list's text, unpacked if it is gzipped."""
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
    if len(paths) == 1:
        return paths[0]
    return next(filter(os.path.exists, paths), paths[0])


def _from_json(numbers: list[int], lines: list[str]) -> dict[int, str | None]:
    """The audio file that each entry of a JSON array or of JSON Lines names, or None, by entry or line number."""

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
    """The audio file that each row names, or None, by line number. Headers and comments are passed over."""
    separator = max(_SEPARATORS, key=lambda candidate: _separator_score(candidate, lines, roots))
    table = [_cells(line, separator) for line in lines]
    counts = Counter(column for row in table for column, cell in enumerate(row) if is_audio_name(cell))
    columns = [column for column, count in counts.items() if 2 * count > max(counts.values())]
    if not columns:
        return {}
    start = next(number for number, row in enumerate(table) if any(map(is_audio_name, row)))
    column = columns[0] if len(columns) == 1 else _column_by_heading(path, table[:start], columns)

    named: dict[int, str | None] = {}
    for number, row in zip(numbers[start:], table[start:], strict=True):
        if not any(row):
            continue
        is_comment = row[0].startswith("#") and not os.path.exists(_locate(roots[0], row[0]))
        if not is_comment:
            named[number] = row[column] if column < len(row) and is_audio_name(row[column]) else None
    return named


def _cells(line: str, separator: str) -> Row:
    """Lines are split one by one, so that a stray quote in a transcript cannot swallow the rows after it."""
    if separator == "\0":
        return [line.strip().strip('"')]
    reader = csv.reader([line[: csv.field_size_limit()]], delimiter=separator, skipinitialspace=True)
    return [cell.strip() for cell in next(reader, [])]


def _separator_score(separator: str, lines: list[str], roots: list[str]) -> tuple[int, int]:
    """How many cells of the first rows are audio files that exist, and how many are named like audio files."""
    names = [cell for line in lines[:_ROWS_TRIED] for cell in _cells(line, separator) if is_audio_name(cell)]
    existing = sum(any(os.path.exists(_locate(root, name)) for root in roots) for name in names)
    return existing, len(names)


def _column_by_heading(path: Path, header: list[Row], columns: list[int]) -> int:
    """Of several `columns` with audio files, the one that the last header row marks as the paths."""
    last_row = next((row for row in reversed(header) if any(row)), [])
    headings = [cell.lower() for cell in last_row]
    for name in _PATH_HEADINGS:
        if name in headings and headings.index(name) in columns:
            return headings.index(name)
    listed = " and ".join(str(column + 1) for column in sorted(columns))
    raise CodecError(f"{path} has audio files in columns {listed}. Add a header that calls the one to use `path`.")
