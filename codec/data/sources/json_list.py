"""Lists in JSON or JSON Lines, such as the manifests of NeMo and AudioCraft."""

import itertools
import math
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

from codec.data.corpus import Corpus
from codec.data.index_cache import Progress
from codec.data.lists import cells, headings
from codec.data.lists.entries import Entry, to_corpus
from codec.data.lists.paths import roots_of
from codec.data.lists.text import is_json, json_values
from codec.data.sources import file_list


def recognises(path: Path) -> bool:
    return file_list.recognises(path) and is_json(path)


def index(path: Path, progress: Progress) -> Corpus:
    listed = list(_entries(path, progress))
    # NeMo leaves an offset of zero out. In a list without offsets, a duration only describes the whole file.
    if any(isinstance(entry, Entry) and entry.start is not None for entry in listed):
        for entry in listed:
            if isinstance(entry, Entry) and entry.start is None:
                entry.start = 0
    return to_corpus(path, listed, roots_of(path), progress, times_in_doubt=not is_nemo(path))


def is_nemo(path: Path) -> bool:
    """Whether a JSON file is a manifest of NeMo's, which alone calls the path `audio_filepath`."""
    first_values = itertools.islice(json_values(path), 10)
    return any(isinstance(value, dict) and "audio_filepath" in map(cells.heading, value) for _, value in first_values)


def _entries(path: Path, progress: Progress) -> Iterator[Entry | str]:
    for number, value in json_values(path):
        progress(0, 0)
        fields: dict[str, Any] = value if isinstance(value, dict) else {"path": value}
        files, texts, starts, ends, durations = _keys(tuple(fields))
        file = next((fields[key] for key in files if isinstance(fields[key], str)), "")
        if not file or "\0" in file:
            yield f"Entry {number} of {path} names no audio file."
            continue
        text = next((fields[key] for key in texts if isinstance(fields[key], str)), None)
        start, end, seconds = (cells.seconds(fields[keys[0]]) if keys else None for keys in (starts, ends, durations))
        if starts and end is not None:
            start = math.nan if start is None else start
            seconds = end - start
        if seconds is None and starts and cells.heading(starts[0]) != "offset":
            start = None  # A start alone may as well be the time of day at which the file was recorded.
        others = [str(item) for item in fields.values() if item is not file] if start is None else []
        yield Entry(number, file, text, start, seconds, row_hash=hash(tuple(others)))


@lru_cache(64)
def _keys(keys: tuple[str, ...]) -> list[list[str]]:
    """Those of an entry's keys that mean its path, its text, its start, its end and its duration, the best first."""
    spelled = {cells.heading(key): key for key in keys}
    meanings = (headings.PATH, headings.TEXT, headings.START, headings.END, headings.DURATION)
    return [[spelled[name] for name in names if name in spelled] for names in meanings]
