"""A split of Common Voice: a TSV file whose `path` column names files in the folder `clips` beside it."""

import os
from pathlib import Path

from codec.data.corpus import Corpus
from codec.data.sources.lists import file_list, headings
from codec.data.sources.lists.paths import child, roots_of
from codec.data.sources.lists.text import first_lines
from codec.data.sources.request import Request


def recognises(path: Path) -> bool:
    if not file_list.recognises(path) or child(path.parent, "clips") is None:
        return False
    words_by_line = (set(headings.spelled(line).split("_")) for line in first_lines(path))
    return any("path" in words and words & {"sentence", "client"} for words in words_by_line)


def index(path: Path, request: Request) -> Corpus:
    clips = os.path.abspath(child(path.parent, "clips") or path.parent)
    return file_list.index(path, request, [clips, *roots_of(path)])
