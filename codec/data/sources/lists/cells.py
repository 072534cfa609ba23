"""The cells of a table's row: as paths, as headings, as times and as transcripts."""

import math
import re
from collections.abc import Sequence
from functools import cache

NO_SEPARATOR = "\0"
"""With this separator, each line is one cell, commas and all."""
_QUOTED = r' *"(?:[^"]|"")*+" *'


def split(line: str, separator: str) -> list[str]:
    """A row's cells as they are written, quotes and all. A quote that is not closed is an ordinary character."""
    if '"' not in line or separator == NO_SEPARATOR:
        return line.split(separator)
    return _cell_pattern(separator).findall(line + separator)


@cache
def _cell_pattern(separator: str) -> re.Pattern[str]:
    escaped = re.escape(separator)
    return re.compile(f"({_QUOTED}|[^{escaped}]*){escaped}")


def is_quoted(cell: str) -> bool:
    return '"' in cell and re.fullmatch(_QUOTED, cell) is not None


def value(cell: str) -> str:
    """A path, a heading or a number without the spaces and quotes around it."""
    return _unquoted(cell).strip() if is_quoted(cell) else cell.strip().strip('"')


def transcript(cell: str, separator: str, all_quoted: bool = False) -> str:
    """A transcript as its writer had it.

    Corpora write quotes between tabs and bars as they are, and spreadsheets escape them. So there, the outer quotes
    are taken off only if the writer had a reason to add them, or if it quotes `all` cells.
    """
    if not is_quoted(cell):
        return cell
    inner = _unquoted(cell)
    was_escaped = all_quoted or separator in ",;" or any(character in inner for character in ('"', separator, "\n"))
    return inner if was_escaped else cell


def _unquoted(cell: str) -> str:
    return cell.strip()[1:-1].replace('""', '"')


def column_of(names: Sequence[str], headings: Sequence[str]) -> int | None:
    """The place among `headings` of the first of `names` that is there."""
    return next((headings.index(name) for name in names if name in headings), None)


def seconds(given: object) -> float | None:
    """A time that is a number or text such as `1.5`, `1,5` or `0:01:30.5`. It is None if empty, and NaN if no time."""
    if given is None or (isinstance(given, str) and not given.strip()):
        return None
    try:
        return float(given) if isinstance(given, int | float | str) and not isinstance(given, bool) else math.nan
    except (ValueError, OverflowError):
        clock = re.fullmatch(r"(?:(?:(\d{1,9}):)?(\d{1,9}):)?(\d{1,9}(?:[.,]\d+)?)", str(given).strip())
    if clock is None:
        return math.nan
    hours, minutes, rest = clock.groups("0")
    return 3600 * int(hours) + 60 * int(minutes) + float(rest.replace(",", "."))
