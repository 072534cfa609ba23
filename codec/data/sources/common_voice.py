"""A split of Common Voice: a TSV file whose `path` column names files in the folder `clips` beside it."""

import os
from collections.abc import Iterator
from pathlib import Path

from codec.data.corpus import Corpus
from codec.data.index_cache import Progress
from codec.data.lists import headings
from codec.data.lists.entries import Entry
from codec.data.lists.paths import child, roots_of
from codec.data.lists.text import first_lines
from codec.data.sources import file_list


def recognises(path: Path) -> bool:
    if not file_list.recognises(path) or child(path.parent, "clips") is None:
        return False
    words_by_line = (set(headings.spelled(line).split("_")) for line in first_lines(path))
    return any("path" in words and words & {"sentence", "client"} for words in words_by_line)


def index(path: Path, progress: Progress) -> Corpus:
    return file_list.index(path, progress, roots(path))


def roots(path: Path) -> list[str]:
    """The folders that the names in the list may start from."""
    return [os.path.abspath(child(path.parent, "clips") or path.parent), *roots_of(path)]


def entries(path: Path) -> Iterator[Entry | str]:
    return file_list.entries(path, roots(path))
