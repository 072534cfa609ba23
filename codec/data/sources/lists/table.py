"""Tables, in which each row names a recording: by its path in any column, or by its id in the first."""

import itertools
import math
import re
import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

from codec.audio.decoders import is_audio_name
from codec.data.sources.lists import fields, headings
from codec.data.sources.lists.entries import Entry
from codec.data.sources.lists.text import Line
from codec.errors import CodecError

ROWS_TRIED = 200
"""A table's separator and the meaning of its columns are told from this many lines."""
_MAX_LINES_A_ROW = 100
_LEAST_VARIETY = 0.9
_QUOTED = re.compile(r' *"((?:[^"]|"")*+)" *')
_ID = re.compile(r"[^\s\d|,;]*\d[^\s|,;]*")
_ID_HEADING = re.compile(r"(\w+_)?(id|key|name|utt|utterance)")
_PHRASE = re.compile(r"[^\W\d][^\w\s]* +\W*[^\W\d]|[^\W\d\x00-\x7f]")
"""Two words, or a letter beyond ASCII, since not every script has spaces."""


def entries(
    source: object, lines: Iterable[Line], exists: Callable[[str], bool], holds_transcripts: bool = False
) -> Iterator[Entry | str]:
    """An entry for each row, or the reason why it gives none. There are none at all if the lines are no table.

    `exists` says whether a path or an id is that of a recording. Without a header, single words are taken for labels,
    unless the table is known to be one that `holds_transcripts`.
    """
    lines = iter(lines)
    sample = list(itertools.islice(lines, ROWS_TRIED))
    table = _Table(source, [line for _, line in sample], exists, holds_transcripts)
    if table.keys:
        yield from table.entries(itertools.chain(sample[table.first_row :], lines))


def names_paths(lines: Sequence[str]) -> bool:
    """Whether the table that starts with these lines names its recordings by path, and not by id."""
    # One path among many ids is a transcript that happens to end like a file's name.
    return 10 * sum(map(_has_path, lines)) > sum(_ID.match(line) is not None for line in lines)


class _Table:
    """What a table's first lines show: its separator, its header, its column of text, and its `keys`.

    Those are the columns that name recordings.
    """

    def __init__(self, source: object, sample: list[str], exists: Callable[[str], bool], words_count: bool) -> None:
        self._source, self._exists, self._by_path = source, exists, names_paths(sample)
        self._separator = self._separator_of(sample)
        rows = [split(line, self._separator) for line in sample]
        self._header, self.first_row = self._header_among(rows)
        self._headings = [value(cell) for cell in self._header]
        names, rows = [headings.spelled(cell) for cell in self._header], rows[self.first_row :]

        counts = Counter(column for row in rows for column in self._keys_in(row))
        keys = sorted(column for column, count in counts.items() if 2 * count > max(counts.values()))
        headed = [names.index(name) for name in headings.PATH if name in names and names.index(name) in keys]
        self.keys = headed[:1] or keys
        if len(self.keys) > 1:
            listed = " and ".join(str(column + 1) for column in keys)
            raise CodecError(f"{source} has audio files in columns {listed}. Add a header that calls one `path`.")
        usual_width = statistics.median_low([len(row) for row in rows] or [0])
        self._width = len(names) or (usual_width if self._by_path else max(usual_width, 3))  # `ID|text|normalized`
        self._text = next((names.index(name) for name in headings.TEXT if name in names), None)
        if not names and self._separator not in ",;":  # A transcript's own commas would hide where it ends.
            others = [column for column in range(self._width) if column not in keys]
            self._text = _column_of_text(rows, others, words_count)
        elif not names and not self._by_path:
            self.keys = []  # Ids without their texts make no table.

    def _separator_of(self, sample: list[str]) -> str:
        def score(separator: str) -> tuple[int, int]:
            """How many of the recordings that the rows then name exist, and how many they name."""
            rows = (split(line, separator) for line in sample)
            names = [value(row[column]) for row in rows for column in self._keys_in(row)]
            return sum(map(self._exists, names)), len(names)

        if self._by_path:  # A path may hold commas, so only the files can tell where it starts.
            return max("\t,;|", key=score)
        # A space follows the id in `ID | text` too, so it comes last. With a newline, each line is one cell.
        return next((separator for separator in "\t|,; " if 2 * score(separator)[1] >= len(sample)), "\n")

    def _keys_in(self, row: list[str]) -> list[int]:
        """The columns in which the row seems to name a recording."""
        if self._by_path:
            return [column for column, cell in enumerate(row) if _is_path(cell)]
        return [0] if any(row[1:]) and (self._exists(value(row[0])) or _ID.fullmatch(value(row[0]))) else []

    def _header_among(self, rows: list[list[str]]) -> tuple[list[str], int]:
        """The header, or [] if no row above the first recording has a known heading, and where the body starts."""
        above = list(itertools.takewhile(lambda row: not self._keys_in(row), rows))
        counts = [sum(map(headings.is_known, row)) if self._by_path else _is_header_of_ids(row) for row in above]
        if not any(counts):  # Above the first path lie titles. Above the first id, it may as well be a damaged row.
            return [], len(above) if self._by_path else 0
        _, place = max(zip(counts, itertools.count()))
        return above[place], place + 1

    def entries(self, lines: Iterator[Line]) -> Iterator[Entry | str]:
        (key,) = self.keys
        for number, line in _joined(lines, self._separator) if self._by_path and self._text is not None else lines:
            row = split(line, self._separator)
            first = value(row[0])
            if (first.startswith("#") and not self._exists(first)) or not (first or any(map(value, row))):
                continue
            if key >= len(row) or (self._by_path and not _is_path(row[key])):
                yield f"Entry {number} of {self._source} names no audio file."
            else:
                yield self._entry(number, row, key)

    def _entry(self, number: int, row: list[str], key: int) -> Entry:
        is_too_wide = any(map(str.strip, row[self._width :]))
        # A last column of text is often written without quotes, commas and all.
        if is_too_wide and self._by_path and self._text == self._width - 1 and self._separator != "\t":
            is_too_wide = bool(self._keys_in(row[self._text :]))
            row = [*row[: self._text], self._separator.join(row[self._text :])]
        file, text = value(row[key]), None if is_too_wide else self._transcript(row, key)
        if self._headings:
            # A cell that a row lacks is NaN, and not empty, so that a segment does not become its whole file.
            others = {
                heading: value(row[column]) if column < len(row) and not is_too_wide else math.nan
                for column, heading in enumerate(self._headings)
                if column not in (key, self._text)
            }
            entry = fields.entry_of(self._source, number, file, text, others)
        else:
            entry = Entry(number, file, text, cells=(*row[:key], *row[key + 1 :]))
        entry.is_too_wide = is_too_wide and self._text is not None
        return entry

    def _transcript(self, row: list[str], key: int) -> str | None:
        """The row's text, without the table's own padding and quotes."""
        if self._text is None or self._text >= len(row):
            return None
        is_spaced = not self._by_path and all(cell.startswith(" ") for cell in row[1:])
        is_padded = is_spaced or any(cell != cell.strip() for cell in (row[key], *self._header))
        text = row[self._text].strip() if is_padded else row[self._text]
        if self._separator == " " or not (quoted := _QUOTED.fullmatch(text)):
            return text
        # Corpora write quotes between tabs and bars as they are, and spreadsheets escape them. So there, the outer
        # quotes are taken off only if the writer had a reason to add them, or if it quotes other cells too.
        had_reason = self._separator in ",;" or any(mark in quoted[1] for mark in ('"', "\n", self._separator))
        return quoted[1].replace('""', '"') if had_reason or _QUOTED.fullmatch(row[key]) else text


def split(line: str, separator: str) -> list[str]:
    """A row's cells as they are written. The `csv` module would not tell which were quoted, or which quote is stray.

    A space divides a line only once, into an id and the rest.
    """
    if separator == " ":
        return [*re.split(r"[ \t]+", line.strip(" \t"), maxsplit=1), ""][:2]
    if '"' not in line:
        return line.split(separator)
    return [cell for cell, _ in re.findall(f"({_QUOTED.pattern}|[^{separator}]*)[{separator}]", line + separator)]


def value(cell: str) -> str:
    """A path, a heading or a number without the spaces and quotes around it."""
    quoted = '"' in cell and _QUOTED.fullmatch(cell)
    return quoted[1].replace('""', '"').strip() if quoted else cell.strip().strip('"')


def _joined(lines: Iterator[Line], separator: str) -> Iterator[Line]:
    """The lines, with those of a quoted cell joined. A quote that would swallow another path is a stray one."""
    held: list[Line] = []
    row = ""
    for number, line in lines:
        if held and (len(held) >= _MAX_LINES_A_ROW or (_has_path(line) and _has_path(row))):
            yield from held
            held = []
        row = row + "\n" * (number - held[-1][0]) + line if held else line
        held.append((number, line))
        is_open = row.count('"') % 2 and re.search(f'(^|[{separator}]) *"([^"]|"")*+$', row)
        if not is_open:
            is_one = len(held) > 1 and all(_QUOTED.fullmatch(cell) for cell in split(row, separator) if "\n" in cell)
            yield from [(held[0][0], row)] if is_one else held
            held = []
    yield from held


def _is_path(cell: str) -> bool:
    return "." in cell and is_audio_name(value(cell)) and "://" not in cell  # MLS lists where its audio came from.


def _has_path(line: str) -> bool:
    return any(map(_is_path, re.split(r"[\t,;|]", line)))


def _is_header_of_ids(row: list[str]) -> bool:
    first, *rest = map(headings.spelled, row)
    return first in headings.PATH or bool(_ID_HEADING.fullmatch(first)) or any(name in headings.TEXT for name in rest)


def _column_of_text(rows: list[list[str]], columns: list[int], words_count: bool) -> int | None:
    """Without a header: the first of `columns` that holds phrases, and does not repeat itself as speakers do."""
    phrases = Counter(column for row in rows for column, cell in enumerate(row) if _PHRASE.search(cell))
    texts = [column for column in columns if 2 * phrases[column] >= len(rows)] or (columns[:2] if words_count else [])
    variety = {column: len({row[column] for row in rows if len(row) > max(texts)}) for column in texts}
    return next((column for column in texts if variety[column] >= _LEAST_VARIETY * max(variety.values())), None)
