"""A table as a source: plain lines, CSV or TSV of paths, or the ids and texts of LJSpeech, LibriSpeech or MLS."""

import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from codec.audio.decoders import is_audio_name
from codec.data.corpus import Corpus
from codec.data.index_cache import Progress
from codec.data.sources import walking
from codec.data.sources.lists import table
from codec.data.sources.lists.entries import Entry, to_corpus, warn
from codec.data.sources.lists.paths import child, locate, roots_of
from codec.data.sources.lists.text import first_lines, lines_of
from codec.data.sources.request import Request

_SUFFIXES = (".csv", ".tsv", ".txt", ".lst", ".list", ".json", ".jsonl", ".ndjson", ".gz")


def recognises(path: Path) -> bool:
    return path.is_file() and path.suffix.lower() in _SUFFIXES


def index(path: Path, request: Request) -> Corpus:
    lines, roots = first_lines(path, table.ROWS_TRIED), roots_of(path)
    # Common Voice and LJSpeech name their files without the folder that holds them.
    is_like_ljspeech = False
    if audio_folder := child(Path(roots[0]), "wavs", "clips"):
        roots.insert(1, str(audio_folder))
        is_like_ljspeech = any(os.path.isfile(audio_folder / line.partition("|")[0].strip()) for line in lines[:10])
    # fairseq's first line is the folder that the rest are in.
    if lines and os.path.isdir(stated := path.parent / lines[0].strip().strip('",;\t')):
        roots.insert(0, os.path.abspath(stated))
    listed = (
        entries(path, roots, is_like_ljspeech) if table.names_paths(lines) else _entries_by_id(path, request.progress)
    )
    return to_corpus(path, listed, roots, request.progress, times_in_doubt=True)


def entries(path: Path, roots: list[str], holds_transcripts: bool = False) -> Iterator[Entry | str]:
    """Those of a table of paths, which may start from any of the `roots`."""

    def exists(name: str) -> bool:
        return any(os.path.exists(locate(root, name)) for root in roots)

    return table.entries(path, lines_of(path), exists, holds_transcripts)


def _entries_by_id(path: Path, progress: Progress) -> Iterator[Entry | str]:
    """Those of a table of ids, each with the path of its file. An id stands for any format, as many convert them."""
    root = os.path.abspath(child(path.parent, "wavs") or path.parent)
    files = defaultdict(list)
    for file in sorted(filter(is_audio_name, walking.files_in(Path(root), progress=progress))):
        name = os.path.basename(file)
        for key in (name, os.path.splitext(name)[0], os.path.splitext(os.path.relpath(file, root))[0]):
            files[key].append(file)
    # LibriSpeech names a table after the start of its ids, so a line that was lost shows.
    unlisted = {name for name in files if name.startswith(path.name.partition(".")[0] + "-") and "." not in name}
    for entry in table.entries(path, lines_of(path), files.__contains__, holds_transcripts=True):
        if isinstance(entry, Entry):
            unlisted.discard(entry.file)
            own = files.get(entry.file, [])
            own = [file for file in own if os.path.dirname(file) == root] or own
            if len(set(map(os.path.dirname, own))) == 1:
                entry.file = max(own, key=lambda file: (file.endswith(".flac"), file))
            else:
                fault = f"may be {own[0]} or {own[-1]}" if own else f"is the name of no audio file in {root}"
                entry = f"Entry {entry.number} of {path} starts with {entry.file}, which {fault}."
        yield entry
    if unlisted:
        warn(f"{path} has no line for {len(unlisted):,} of its chapter's files, such as {files[min(unlisted)][0]}.")
