"""A chapter of LibriSpeech: a file `*.trans.txt` with lines of `ID TEXT`, beside the files `ID.flac`."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from codec.data.corpus import Corpus
from codec.data.decoders import is_audio_name
from codec.data.index_cache import Progress
from codec.data.lists.entries import Entry, to_corpus, warn
from codec.data.lists.text import lines_of

SUFFIX = ".trans.txt"


def recognises(path: Path) -> bool:
    return path.name.lower().endswith(SUFFIX) and path.is_file()


def index(path: Path, progress: Progress) -> Corpus:
    return to_corpus(path, entries(path), roots(path), progress)


def roots(path: Path) -> list[str]:
    """The folder that the names in the list start from."""
    return [os.path.abspath(path.parent)]


def id_and_text(line: str) -> tuple[str, str]:
    name, *text = re.split(r"[ \t]+", line.strip(" \t"), maxsplit=1)
    return name, "".join(text)


def entries(path: Path) -> Iterator[Entry | str]:
    """An id stands for the audio file of that name, since many people convert the FLAC files."""
    names = sorted(filter(is_audio_name, os.listdir(path.parent)), key=lambda name: (name.endswith(".flac"), name))
    files = {os.path.splitext(name)[0]: name for name in names}
    unlisted = {name for name in files if name.startswith(path.name[: -len(SUFFIX)] + "-")}
    for number, line in lines_of(path):
        name, text = id_and_text(line)
        yield Entry(number, files.get(name, f"{name}.flac"), text)
        unlisted.discard(name)
    if unlisted:
        warn(f"{path} has no line for {len(unlisted):,} of its chapter's files, such as {files[min(unlisted)]}.")
