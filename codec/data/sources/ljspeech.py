"""LJSpeech and the corpora that copy its layout: lines of `ID|text|normalized text`, and the files `wavs/ID.wav`."""

import os
import statistics
from collections.abc import Iterator
from pathlib import Path

from codec.data.corpus import Corpus
from codec.data.decoders import is_audio_name
from codec.data.index_cache import Progress
from codec.data.lists import cells, headings, transcripts
from codec.data.lists.entries import Entry, to_corpus
from codec.data.lists.paths import child
from codec.data.lists.text import first_lines, lines_of
from codec.data.sources import file_list

_USUAL_CELLS = 3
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
    rows = [(number, line.split("|")) for number, line in lines_of(path)]
    width = max(_USUAL_CELLS, statistics.median_low([len(row) for _, row in rows] or [0]))
    column = _text_column([row for _, row in rows], files)
    for place, (number, row) in enumerate(rows):
        name = cells.value(row[0])
        is_header = place == 0 and headings.spelled(name) in _ID_HEADINGS
        if not "".join(row).strip() or (name not in files and (is_header or name.startswith("#"))):
            continue
        if "".join(row[width:]).strip():
            yield f"Entry {number} of {path} has more cells than the others."
            continue
        if row[0].endswith(" ") or all(cell.startswith(" ") for cell in row[1:]):  # The bars have spaces beside them.
            row = [cell.strip() for cell in row]
        text = cells.transcript(row[column], "|", cells.is_quoted(row[0])) if column < len(row) else None
        yield Entry(number, files.get(name, f"{name}.wav"), text)


def _text_column(rows: list[list[str]], files: dict[str, str]) -> int:
    """The column that a header names. Without one it is the second, or the third in Piper's `ID|speaker|text`."""
    if rows and cells.value(rows[0][0]) not in files:
        named = cells.column_of(headings.TEXT, [headings.spelled(cell) for cell in rows[0]])
        if named:
            return named
    return transcripts.most_varied(rows, (1, 2))


def _files(path: Path) -> dict[str, str]:
    """The names of the audio files in `wavs`, by id. An id may have the file's suffix."""
    try:
        names = sorted(filter(is_audio_name, os.listdir(roots(path)[0])))
    except OSError:
        return {}
    return {os.path.splitext(name)[0]: name for name in names} | {name: name for name in names}
