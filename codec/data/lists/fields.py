"""An entry whose parts have names: an object in JSON, or a row of a parquet file."""

import math
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from codec.data.lists import cells, headings


def file_of(fields: Mapping[str, Any]) -> str:
    """The path of the entry's audio, or "" if it has none. Hugging Face writes it as `{"audio": {"path": ...}}`."""
    values = (fields[key] for key in _keys(tuple(fields))[0])
    paths = (value.get("path") if isinstance(value, dict) else value for value in values)
    return next((path for path in paths if isinstance(path, str)), "")


def text_of(fields: Mapping[str, Any]) -> str | None:
    """The entry's transcript. Some writers turn one that is all digits into a number."""
    values = (fields[key] for key in _keys(tuple(fields))[1])
    return next((str(value) for value in values if type(value) in (str, int)), None)


def times_of(fields: Mapping[str, Any]) -> tuple[float | None, float | None]:
    """The entry's start and duration, as an `Entry` holds them."""
    starts, ends, durations = _keys(tuple(fields))[2:]
    start, end, seconds = (cells.seconds(fields[keys[0]]) if keys else None for keys in (starts, ends, durations))
    if not starts:
        return None, seconds
    if end is not None:
        return (math.nan, None) if start is None else (start, end - start)
    if seconds is not None:
        return start or 0, seconds
    # A start alone may as well be the time of day at which the file was recorded.
    return start if cells.heading(starts[0]) == "offset" else None, None


@lru_cache(64)
def _keys(keys: tuple[str, ...]) -> list[list[str]]:
    """Those of an entry's keys that mean its path, its text, its start, its end and its duration, the best first."""
    spelled = {cells.heading(key): key for key in keys}
    meanings = (headings.PATH, headings.TEXT, *headings.times_among(spelled))
    return [[spelled[name] for name in names if name in spelled] for names in meanings]
