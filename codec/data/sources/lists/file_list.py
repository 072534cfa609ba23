"""Lists of audio files: plain lines, CSV and TSV with or without headers, and fairseq's manifests."""

import math
import os
import re
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from codec.audio.decoders import is_audio_name
from codec.data.corpus import Corpus
from codec.data.sources.lists import cells, fields, headings, transcripts
from codec.data.sources.lists.entries import Entry, some_entries, to_corpus, warn
from codec.data.sources.lists.paths import locate, roots_of
from codec.data.sources.lists.text import Line, first_lines, lines_of
from codec.data.sources.request import Request
from codec.errors import CodecError

_SUFFIXES = (".csv", ".tsv", ".txt", ".lst", ".list", ".json", ".jsonl", ".ndjson", ".gz")
_SEPARATORS = (cells.NO_SEPARATOR, "\t", ",", ";", "|")
_ROWS_TRIED = 200
_MAX_LINES_A_ROW = 100
"""How far a quoted cell with line breaks in it is followed."""


def recognises(path: Path) -> bool:
    return path.is_file() and path.suffix.lower() in _SUFFIXES


def names_audio(lines: Sequence[str]) -> bool:
    """Whether a cell of these lines is named like an audio file. MLS lists the addresses that its audio came from."""
    names = (cells.value(cell) for line in lines for cell in re.split(r"[\t,;|]", line))
    return any(is_audio_name(name) and "://" not in name for name in names)


def index(path: Path, request: Request, roots: list[str] | None = None) -> Corpus:
    """The list's recordings. `roots` are the folders that its paths may start from, if not the usual ones."""
    roots = roots or roots_of(path)
    # fairseq's first line is the folder that the rest are in.
    for line in first_lines(path)[:1]:
        if os.path.isdir(stated := path.parent / line.strip().strip('",;\t')):
            roots = [os.path.abspath(stated), *roots]
    return to_corpus(path, entries(path, roots), roots, request.progress, times_in_doubt=True)


def entries(path: Path, roots: list[str]) -> Iterator[Entry | str]:
    """An entry for each row, or the reason why it gives none."""
    lines = list(lines_of(path))
    separator = max(_SEPARATORS, key=lambda candidate: _separator_score(candidate, lines, roots))
    return _Table(path, lines, separator, roots[0]).entries()


def _separator_score(separator: str, lines: list[Line], roots: list[str]) -> tuple[int, int]:
    """How many cells of the first rows are audio files that exist, and how many are named like audio files."""
    rows = (cells.split(line, separator) for _, line in lines[:_ROWS_TRIED])
    names = [name for row in rows for name in map(cells.value, row) if is_audio_name(name)]
    existing = sum(any(os.path.exists(locate(root, name)) for root in roots) for name in names)
    return existing, len(names)


class _Table:
    """Finds the header and the meaning of the columns. Titles above the header, and comments, are passed over."""

    def __init__(self, path: Path, lines: list[Line], separator: str, root: str) -> None:
        self._source, self._separator, self._root = path, separator, root
        counts = Counter(column for _, line in lines for column in self._audio_columns(line))
        if not counts:
            raise CodecError(f"{path} names no audio files. It needs a path in each line or row.")
        columns = [column for column, count in counts.items() if 2 * count > max(counts.values())]
        first_row = next(place for place, (_, line) in enumerate(lines) if self._audio_columns(line))
        place = self._header_place(lines[:first_row])
        header = [] if place is None else cells.split(lines[place][1], separator)
        self._lines = lines[first_row if place is None else place + 1 :]

        self._headings = [cells.value(cell) for cell in header]
        names = [headings.spelled(cell) for cell in header]
        self._width = len(header)
        self._all_quoted = bool(header) and all(map(cells.is_quoted, header))
        self._is_padded = any(cell != cell.strip() for cell in header)
        self._file = columns[0] if len(columns) == 1 else self._column_by_heading(names, columns)
        self._text = cells.column_of(headings.TEXT, names)
        self._times = headings.times_among(self._headings)
        # Between commas, a transcript's own commas would make it unclear where it ends.
        if not header and separator in "\t|":
            rows = [cells.split(line, separator) for _, line in self._lines[:_ROWS_TRIED]]
            self._width = statistics.median_low(map(len, rows))
            self._text = transcripts.column_of_phrases(rows, sorted({*range(self._width)} - {*columns}))

    def _audio_columns(self, line: str) -> list[int]:
        row = cells.split(line, self._separator)
        return [column for column, cell in enumerate(row) if "." in cell and is_audio_name(cells.value(cell))]

    def _header_place(self, above_rows: Sequence[Line]) -> int | None:
        """The one of these lines that has the most headings which mean something, if any has."""
        known = {*headings.PATH, *headings.TEXT, "speaker", "id"}
        rows = (map(headings.spelled, cells.split(line, self._separator)) for _, line in above_rows)
        counts = [(sum(name in known or headings.is_time(name) for name in row), n) for n, row in enumerate(rows)]
        count, place = max(counts, default=(0, 0))
        return place if count else None

    def _column_by_heading(self, names: list[str], columns: list[int]) -> int:
        """Of several `columns` with audio files, the one that the header marks as the paths."""
        for name in headings.PATH:
            if name in names and names.index(name) in columns:
                return names.index(name)
        listed = " and ".join(str(column + 1) for column in sorted(columns))
        raise CodecError(
            f"{self._source} has audio files in columns {listed}. Add a header that calls the one to use `path`."
        )

    def entries(self) -> Iterator[Entry | str]:
        too_wide = []
        for number, row in self._rows():
            first = cells.value(row[0])
            is_comment = first.startswith("#") and not os.path.exists(locate(self._root, first))
            if is_comment or not (first or any(map(cells.value, row))):
                continue
            file = cells.value(row[self._file]) if self._file < len(row) else ""
            if not is_audio_name(file):
                yield f"Entry {number} of {self._source} names no audio file."
                continue
            fitted = self._fitted(row)
            text = self._transcript(fitted) if fitted else None
            if fitted and self._headings:
                yield fields.entry_of(self._source, number, file, text, self._fields(fitted))
            elif self._times.start:
                yield Entry(number, file, start=math.nan)
            else:
                too_wide += [number] if self._text is not None and not fitted else []
                others = row[: self._file] + row[self._file + 1 :]
                yield Entry(number, file, text, row_hash=hash(tuple(others)))
        if too_wide:
            warn(
                f"{self._source} has rows with more cells than it has columns, and their audio is used without a "
                f"transcript: {some_entries(too_wide)}. Put quotes around a cell that holds the separator."
            )

    def _rows(self) -> Iterator[tuple[int, list[str]]]:
        """The number and the cells of each row."""
        place = 0
        while place < len(self._lines):
            number, line = self._lines[place]
            length = 1
            if self._text is not None and line.count('"') % 2:
                line, length = self._with_line_breaks(place)
            yield number, cells.split(line, self._separator)
            place += length

    def _with_line_breaks(self, place: int) -> tuple[str, int]:
        """The row whose quote opens in the line at `place`, and its number of lines.

        A stray quote in a transcript must not swallow the rows after it, so only one of the lines may name audio.
        """
        previous, joined = self._lines[place]
        naming_audio = bool(self._audio_columns(joined))
        for length, (number, line) in enumerate(self._lines[place + 1 : place + _MAX_LINES_A_ROW], 2):
            if self._audio_columns(line):
                if naming_audio:
                    break
                naming_audio = True
            joined, previous = joined + "\n" * (number - previous) + line, number
            if all(cells.is_quoted(cell) for cell in cells.split(joined, self._separator) if "\n" in cell):
                return joined, length
        return self._lines[place][1], 1

    def _fitted(self, row: list[str]) -> list[str] | None:
        """The row with no more cells than the header, or None if it is unclear which cell is which."""
        if not any(cell.strip() for cell in row[self._width :]):
            return row
        if self._text != self._width - 1 or self._separator == "\t":
            return None
        # A last column of text is often written without quotes, commas and all.
        rest = row[self._text :]
        is_two_rows = any(is_audio_name(cells.value(cell)) for cell in rest)
        return None if is_two_rows else [*row[: self._text], self._separator.join(rest)]

    def _transcript(self, row: list[str]) -> str | None:
        if self._text is None or max(self._text, self._file) >= len(row):
            return None
        is_padded = self._is_padded or row[self._file] != row[self._file].strip()
        cell = row[self._text].strip() if is_padded else row[self._text]
        return cells.transcript(cell, self._separator, self._all_quoted)

    def _fields(self, row: list[str]) -> dict[str, str | float]:
        """The cells other than the file and the text, by heading. A row that ends early has NaN for the rest."""
        return {
            heading: cells.value(row[column]) if column < len(row) else math.nan
            for column, heading in enumerate(self._headings)
            if column not in (self._file, self._text)
        }
