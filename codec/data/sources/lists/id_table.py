"""Tables whose lines start with a recording's id: `ID TEXT` as in LibriSpeech, `ID|text` as in LJSpeech, and so on."""

import itertools
import re
import statistics
from collections.abc import Container, Iterable, Iterator, Sequence

from codec.data.sources.lists import cells, fields, headings, transcripts
from codec.data.sources.lists.entries import Entry
from codec.data.sources.lists.text import Line

_SPACE = " "
_ROWS_TRIED = 200
_USUAL_CELLS = 3
_ID_HEADING = re.compile(r"(\w+_)?(id|key|name|utt|utterance)")


def separator_of(lines: Sequence[str], ids: Container[str] = ()) -> str | None:
    """What follows the id in these lines, or None if most do not start with one of `ids` or a word with a digit."""

    def starts_with_id(line: str, separator: str) -> bool:
        first, *rest = _split(line, separator)
        name = cells.value(first)
        return any(rest) and (name in ids or re.fullmatch(r"[^\s\d|,;]*\d[^\s|,;]*", name) is not None)

    for separator in ("\t", "|", ",", ";", _SPACE):
        if lines and 2 * sum(starts_with_id(line, separator) for line in lines) >= len(lines):
            return separator
    return None


def entries(source: str, lines: Iterable[Line], ids: Container[str], is_trusted: bool) -> Iterator[Entry | str]:
    """For each row, an entry whose `file` is its id. There are none if this is no such table.

    Without a header, single words are transcripts only in a table that `is_trusted` to hold transcripts.
    """
    lines = iter(lines)
    sample = list(itertools.islice(lines, _ROWS_TRIED))
    if (separator := separator_of([line for _, line in sample], ids)) is None:
        return
    rows = [_split(line, separator) for _, line in sample]
    header = [cells.value(cell) for cell in rows[0]] if _is_header(rows[0], ids) else []
    width = len(header) or max(_USUAL_CELLS, statistics.median_low(map(len, rows)))
    if header:
        column = cells.column_of(headings.TEXT, [headings.spelled(name) for name in header])
    elif separator in ",;":  # A transcript's own commas would make it unclear where it ends.
        return
    else:
        column = transcripts.column_of_phrases(rows, range(1, width))
        if column is None and not is_trusted:
            return
        column = column or transcripts.most_varied(rows, (1, 2))
    for number, line in itertools.chain(sample[bool(header) :], lines):
        row = _split(line, separator)
        name = cells.value(row[0])
        if not "".join(row).strip() or (name.startswith("#") and name not in ids):
            continue
        if "".join(row[width:]).strip():
            yield f"Entry {number} of {source} has more cells than the others."
            continue
        if row[0].endswith(" ") or all(cell.startswith(" ") for cell in row[1:]):  # The bars have spaces beside them.
            row = [cell.strip() for cell in row]
        text = None
        if column and column < len(row):
            text = cells.transcript(row[column], separator, cells.is_quoted(row[0])) if separator != _SPACE else row[1]
        if header:
            others = {key: cells.value(cell) for key, cell in zip(header[1:], row[1:], strict=False)}
            others.pop(header[column or 0], None)
            yield fields.entry_of(source, number, name, text, dict.fromkeys(header[1:]) | others)
        else:
            yield Entry(number, name, text, versions=tuple(row[1:]))


def _split(line: str, separator: str) -> list[str]:
    if separator == _SPACE:
        return [*re.split(r"[ \t]+", line.strip(" \t"), maxsplit=1), ""][:2]
    return cells.split(line, separator) if separator in ",;" else line.split(separator)


def _is_header(row: Sequence[str], ids: Container[str]) -> bool:
    first, *rest = (headings.spelled(cell) for cell in row)
    is_heading = first in headings.PATH or _ID_HEADING.fullmatch(first) is not None
    return cells.value(row[0]) not in ids and (is_heading or any(name in headings.TEXT for name in rest))
