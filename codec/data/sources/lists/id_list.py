"""A table of ids, such as LJSpeech's `metadata.csv` or LibriSpeech's `*.trans.txt`, with the audio below it."""

import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from codec.audio.decoders import is_audio_name
from codec.data.corpus import Corpus
from codec.data.sources import walking
from codec.data.sources.lists import cells, file_list, id_table
from codec.data.sources.lists.entries import Entry, to_corpus, warn
from codec.data.sources.lists.paths import child
from codec.data.sources.lists.text import first_lines, lines_of
from codec.data.sources.request import Request


def recognises(path: Path) -> bool:
    if not file_list.recognises(path):
        return False
    lines, wavs = first_lines(path), child(path.parent, "wavs")
    if not file_list.names_audio(lines):
        return id_table.separator_of(lines) is not None or (wavs is not None and any("|" in line for line in lines))
    # Names with their suffix make an ordinary list, unless the files are only in `wavs`.
    names = [cells.value(line.partition("|")[0]) for line in lines if "|" in line]
    return any(wavs and os.path.exists(wavs / name) and not os.path.exists(path.parent / name) for name in names)


def index(path: Path, request: Request) -> Corpus:
    root = Path(os.path.abspath(child(path.parent, "wavs") or path.parent))
    files = defaultdict(list)
    # An id stands for any format, since many people convert the files.
    for file in sorted(filter(is_audio_name, walking.files_in(root, progress=request.progress))):
        name = os.path.basename(file)
        for key in (name, os.path.splitext(name)[0], os.path.splitext(os.path.relpath(file, root))[0]):
            files[key].append(file)
    return to_corpus(path, _entries(path, root, files), [str(root)], request.progress, times_in_doubt=True)


def _entries(path: Path, root: Path, files: dict[str, list[str]]) -> Iterator[Entry | str]:
    # LibriSpeech names a table after the start of its ids, so a line that was lost shows.
    unlisted = {name for name in files if name.startswith(path.name.partition(".")[0] + "-") and "." not in name}
    for entry in id_table.entries(str(path), lines_of(path), files, is_trusted=True):
        if not isinstance(entry, str):
            unlisted.discard(entry.file)
            own = files.get(entry.file, [])
            beside = [file for file in own if os.path.dirname(file) == str(root)]
            if len(set(map(os.path.dirname, own := beside or own))) == 1:
                entry.file = max(own, key=lambda file: (file.endswith(".flac"), file))
            else:
                fault = f"may be {own[0]} or {own[-1]}" if own else f"is the name of no audio file in {root}"
                entry = f"Entry {entry.number} of {path} starts with {entry.file}, which {fault}."
        yield entry
    if unlisted:
        warn(f"{path} has no line for {len(unlisted):,} of its chapter's files, such as {files[min(unlisted)][0]}.")
