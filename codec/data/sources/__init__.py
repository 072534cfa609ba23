"""The kinds of SOURCE, and the choice between them.

To add a layout of corpus, write one file that is a `Kind`, and give it a line in `KINDS`. If the layout lists its
audio, put the file in `lists/`, make an `Entry` of each row, and hand those to `to_corpus`, as `kaldi.py` does.
"""

import os
import re
from pathlib import Path
from typing import Protocol

from codec.audio.decoders import AUDIO_SUFFIXES
from codec.data.corpus import Corpus
from codec.data.index_cache import Progress
from codec.data.sources import arrays, audio_file, folder, manifest_folder, token_folders
from codec.data.sources.lists import file_list, json_list, kaldi, lhotse
from codec.data.sources.request import Request
from codec.data.sources.shards import dataset, tfds
from codec.errors import CodecError


class Kind(Protocol):
    """What the module of a kind of source offers."""

    def recognises(self, path: Path) -> bool:
        """Whether the file or folder is of this kind. Every source is asked about, so the answer must be quick."""

    def index(self, path: Path, request: Request) -> Corpus:
        """The recordings that it holds, and a reason for each that cannot be used."""


KINDS: list[Kind] = [
    kaldi,  # wav.scp, or its folder
    dataset,  # WebDataset, parquet and Arrow shards
    tfds,  # TensorFlow Datasets, and what `codec prepare` writes
    lhotse,  # Lhotse's cuts, supervisions and recordings
    json_list,  # any other list in JSON, such as NeMo's
    file_list,  # any other list: lines, CSV, TSV, and tables of ids
    manifest_folder,  # a folder with a manifest of NeMo or Lhotse
    folder,  # any other folder
    audio_file,  # any other file
]
"""The first kind that recognises a source reads it."""
_NOT_AUDIO = "A source must be audio. Check the order of the arguments, or make audio of it with `codec detokenize`."
_PATTERN = re.compile(r"\{.*(\.\.|,).*\}|\*")


def index(
    source: str, progress: Progress = lambda done, total: None, *, ask_split: bool = False, audio_only: bool = False
) -> Corpus:
    """The recordings of a source. It is an error if most cannot be read; a few bad files are only left out.

    `Request` says what the options mean.
    """
    path = Path(source).expanduser()
    if owner := token_folders.owner_of(path):
        raise CodecError(f"{source} is part of the token folder {owner}. {_NOT_AUDIO}")
    kind = next((kind for kind in KINDS if kind.recognises(path)), None)
    if kind is None:
        hint = " Patterns are not expanded: give the folder that holds the files." if _PATTERN.search(source) else ""
        raise CodecError(f"{source} does not exist.{hint}")
    found = kind.index(path, Request(progress, ask_split, audio_only))
    found.check_most_are_usable(source)
    if not found.recordings and token_folders.is_token_folder(path):
        raise CodecError(f"{source} is a token folder. {_NOT_AUDIO}")
    if not found.recordings:
        raise CodecError(f"{source} holds no audio files (looked for {', '.join(sorted(AUDIO_SUFFIXES))}).")
    return found


def absolute(source: str) -> str:
    """The same source, named so that it is found from any working folder."""
    return source if source.startswith(("tfds:", arrays.PREFIX)) else os.path.abspath(os.path.expanduser(source))
