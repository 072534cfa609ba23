"""LJSpeech and the corpora that copy its layout: lines of `ID|text|normalized text`, and the files `wavs/ID.wav`."""

import os
from collections.abc import Iterator
from pathlib import Path

from codec.data.corpus import Corpus
from codec.data.decoders import is_audio_name
from codec.data.index_cache import Progress
from codec.data.lists import cells, headings
from codec.data.lists.entries import Entry, to_corpus
from codec.data.lists.paths import child
from codec.data.lists.text import first_lines, lines_of
from codec.data.sources import file_list

_MAX_CELLS = 3
_ID_HEADINGS = ("id", *headings.PATH)


def recognises(path: Path) -> bool:
    if not file_list.recognises(path) or child(path.parent, "wavs") is None:
        return False
    names = [cells.value(line.partition("|")[0]) for line in first_lines(path) if "|" in line]
    files = _files(path) if names else {}
    # Names with their suffix make an ordinary list, unless the files are only in `wavs`.
    return any(name in files and not (path.parent / name).exists() for name in names)


def index(path: Path, progress: Progress) -> Corpus:
    return to_corpus(path, entries(path), roots(path), progress)


def roots(path: Path) -> list[str]:
    """The folder that the names in the list start from."""
    return [os.path.abspath(child(path.parent, "wavs") or path.parent)]


def entries(path: Path) -> Iterator[Entry | str]:
    """The transcript is the first text: what was read out, before numbers were spelled as words."""
    files = _files(path)
    for place, (number, line) in enumerate(lines_of(path)):
        first, *texts = line.split("|")
        name = cells.value(first)
        if name not in files and (name.startswith("#") or (place == 0 and cells.heading(name) in _ID_HEADINGS)):
            continue
        if len(texts) >= _MAX_CELLS and any(text.strip() for text in texts[_MAX_CELLS - 1 :]):
            yield f"Entry {number} of {path} has more cells than an id, a text and a normalized text."
        elif name or any(texts):
            if first.endswith(" "):  # The bars have spaces around them.
                texts = [text.strip() for text in texts]
            text = cells.transcript(texts[0], "|", cells.is_quoted(first)) if texts else None
            yield Entry(number, files.get(name, f"{name}.wav"), text)


def _files(path: Path) -> dict[str, str]:
    """The names of the audio files in `wavs`, by id. An id may have the file's suffix."""
    try:
        names = sorted(filter(is_audio_name, os.listdir(roots(path)[0])))
    except OSError:
        return {}
    return {os.path.splitext(name)[0]: name for name in names} | {name: name for name in names}
