"""Lists in JSON or JSON Lines, such as the manifests of NeMo and AudioCraft."""

import itertools
import re
from collections.abc import Iterable
from pathlib import Path

from codec.data.corpus import Corpus
from codec.data.index_cache import Progress
from codec.data.sources.lists import fields, file_list, headings
from codec.data.sources.lists.entries import Entry, to_corpus
from codec.data.sources.lists.paths import roots_of
from codec.data.sources.lists.text import first_lines, json_values
from codec.data.sources.request import Request
from codec.errors import CodecError

_OPENING = re.compile(r'\s*(\[\s*$|\{\s*"|\[\s*[{"]|\{\s*$)')
_NESTED_CORPUS = re.compile(r'"audios"\s*:\s*\[\s*($|\{)')


def recognises(path: Path) -> bool:
    return file_list.recognises(path) and any(map(_OPENING.match, first_lines(path)))


def index(path: Path, request: Request) -> Corpus:
    listed = entries(path, request.progress)
    return to_corpus(path, listed, roots_of(path), request.progress, times_in_doubt=not is_nemo(path))


def is_nemo(path: Path) -> bool:
    """Whether a JSON file is a manifest of NeMo's, which alone calls the path `audio_filepath`."""
    first_values = itertools.islice(json_values(path), 10)
    return any(isinstance(row, dict) and "audio_filepath" in map(headings.spelled, row) for _, row in first_values)


def entries(path: Path, progress: Progress) -> list[Entry | str]:
    """An entry for each value, or the reason why it gives none."""
    if any(map(_NESTED_CORPUS.search, first_lines(path))):
        raise CodecError(
            f"{path} nests its segments under `audios`, as GigaSpeech and WenetSpeech do. Make manifests of it with "
            "`lhotse prepare`, such as `lhotse prepare gigaspeech CORPUS MANIFESTS`, and give one of those."
        )
    return entries_among(path, json_values(path), progress)


def entries_among(source: object, values: Iterable[tuple[int, object]], progress: Progress) -> list[Entry | str]:
    """The same for numbered values that have been parsed."""
    listed: list[Entry | str] = []
    for number, value in values:
        progress(0, 0)
        row = value if isinstance(value, dict) else {"path": value}
        if (file := fields.file_of(row)) and "\0" not in file:
            listed.append(fields.entry_of(source, number, file, fields.text_of(row), row))
        else:
            listed.append(f"Entry {number} of {source} names no audio file.")
    # NeMo leaves an offset of zero out. In a list without offsets, a duration only describes the whole file.
    usable = [entry for entry in listed if isinstance(entry, Entry)]
    if any(entry.start is not None for entry in usable):
        for entry in usable:
            entry.start = entry.start or 0
    return listed
