"""An entry whose parts have names: an object in JSON, or a row of a parquet file or of a table with a header."""

import json
import math
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from codec.data.sources.lists import headings
from codec.data.sources.lists.entries import Entry
from codec.errors import CodecError

_EMPTY = (None, "", math.nan)
_to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=str).encode


class _Keys(NamedTuple):
    """Those of an entry's keys that mean its path and its text, the best first, and those of its times."""

    paths: list[str]
    texts: list[str]
    times: headings.Times


def file_of(fields: Mapping[str, Any]) -> str:
    """The path of the entry's audio, or "" if it has none. Hugging Face writes it as `{"audio": {"path": ...}}`."""
    return next(filter(None, (_path_in(fields[key]) for key in _keys(tuple(fields)).paths)), "")


def text_of(fields: Mapping[str, Any]) -> str | None:
    """The entry's transcript. Some writers turn one that is all digits into a number."""
    values = (fields[key] for key in _keys(tuple(fields)).texts)
    return next((str(value) for value in values if type(value) in (str, int)), None)


def entry_of(source: object, number: int, file: str, text: str | None, fields: Mapping[str, Any]) -> Entry:
    """The entry for this file and text, with the times and the other columns among `fields`."""
    times = _keys(tuple(fields)).times
    unclear = [seconds_of(fields[key]) for key in times.unclear]
    if unclear and all(time is not None and math.isfinite(time) for time in unclear):
        raise CodecError(
            f"The columns {' and '.join(times.unclear)} of {source} look like the times of segments, but their unit "
            "is unclear. Call them `start` and `end` for seconds, and add `_ms` or `_samples` for those units. To "
            "read the files whole, give them other names."
        )
    start, end, seconds = (_time(fields, column) for column in (times.start, times.end, times.duration))
    if end is not None:
        start, seconds = (math.nan, None) if start is None else (start, end - start)
    elif seconds is not None and times.start:
        start = start or 0
    used = [column.heading for column in (times.start, times.end, times.duration) if column]
    others = {key: value for key, value in fields.items() if key not in used}
    return Entry(number, file, text, start, seconds, columns_json=columns_json(others, file, text), times=times)


def columns_json(fields: Mapping[str, Any], file: str | None = None, text: str | None = None) -> str:
    """A `Recording.columns_json` of the fields that are not empty, apart from those that gave `file` and `text`."""
    keys = _keys(tuple(fields))
    used = [key for key in keys.paths if _path_in(fields[key]) == file]
    used += [key for key in keys.texts if str(fields[key]) == text][:1]
    others = {key: value for key, value in fields.items() if key and key not in used and value not in _EMPTY}
    # Bytes that are not UTF-8 could not be stored.
    return _to_json(others).encode(errors="replace").decode() if others else ""


def seconds_of(given: object) -> float | None:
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


def _path_in(value: Any) -> str:
    path = value.get("path") if isinstance(value, dict) else value
    return path if isinstance(path, str) else ""


def _time(fields: Mapping[str, Any], column: headings.Time | None) -> float | None:
    """In seconds, or in samples if the column counts those."""
    if column is None or (time := seconds_of(fields[column.heading])) is None:
        return None
    return time / (column.per_second or 1)


@lru_cache(64)
def _keys(keys: tuple[str, ...]) -> _Keys:
    spelled = {headings.spelled(key): key for key in keys}
    paths, texts = ([spelled[name] for name in names if name in spelled] for names in (headings.PATH, headings.TEXT))
    return _Keys(paths, texts, headings.times_among(keys))
