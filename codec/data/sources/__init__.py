"""The kinds of SOURCE, one in each file, and the choice between them."""

import os
import re
from pathlib import Path
from typing import Protocol

from codec.audio.decoders import AUDIO_SUFFIXES
from codec.data.corpus import Corpus
from codec.data.index_cache import Progress
from codec.data.sources import arrays, audio_file, folder, manifest_folder, token_folders
from codec.data.sources.lists import common_voice, file_list, id_list, json_list, kaldi, lhotse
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
    kaldi,
    dataset,
    tfds,
    lhotse,
    json_list,
    common_voice,
    id_list,
    file_list,
    manifest_folder,
    folder,
    audio_file,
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
