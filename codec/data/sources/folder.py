"""A folder of audio files, at any depth, with the transcripts that well-known corpora keep beside them."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from codec.data import token_folders
from codec.data.corpus import Corpus
from codec.data.decoders import is_audio_name
from codec.data.index_cache import Progress
from codec.data.lists import headings
from codec.data.lists.entries import transcripts_by_path, warn
from codec.data.lists.paths import roots_of
from codec.data.lists.text import first_lines
from codec.data.probing import probe_files
from codec.data.sources import common_voice, file_list, json_list, librispeech, ljspeech, parquet, webdataset
from codec.errors import CodecError

_TRANSCRIPT_LISTS = re.compile(
    r"(\.trans\.txt|metadata\.(csv|jsonl)|(validated|other|train|dev|test)\.tsv)$", re.IGNORECASE
)
_KALDI_FOLDERS_NAMED = 5


def recognises(path: Path) -> bool:
    return path.is_dir()


def index(path: Path, progress: Progress) -> Corpus:
    unreadable: list[str] = []
    paths = list(files_in(path, unreadable.append, progress))
    if shards := sorted(filter(is_shard_name, paths)):
        warn(
            f"{path} is read for its audio files, and its shards are passed over ({len(shards):,}, such as "
            f"{shards[0]}). To read shards, name one, or a folder that holds no audio files."
        )
    _point_to_kaldi_folders(path, paths)
    found = probe_files(path, filter(is_audio_name, paths), str(path), progress)
    recordings = found.recordings
    if texts := _transcripts(paths, progress):
        recordings = [replace(item, text=texts.get(os.path.abspath(item.path))) for item in recordings]
    return Corpus(recordings, unreadable + found.left_out)


def _point_to_kaldi_folders(path: Path, paths: Sequence[str]) -> None:
    """Kaldi folders below the source are its splits, and only the user knows which is meant."""
    found = sorted({os.path.dirname(name) for name in paths if os.path.basename(name) in ("wav.scp", "wav.scp.gz")})
    if not found:
        return
    names = ", ".join(found[:_KALDI_FOLDERS_NAMED]) + (" and others" if found[_KALDI_FOLDERS_NAMED:] else "")
    if not any(map(is_audio_name, paths)):
        raise CodecError(f"{path} holds no audio files, but it holds Kaldi folders: {names}. Name one.")
    warn(f"The audio files in {path} are read whole. For segments and transcripts, name a Kaldi folder: {names}.")


def _transcripts(paths: Sequence[str], progress: Progress) -> dict[str, str]:
    """What the lists of well-known corpora and of Hugging Face among `paths` say, by the audio's absolute path."""
    texts: dict[str, str] = {}
    for path in map(Path, sorted(filter(_TRANSCRIPT_LISTS.search, paths))):
        progress(0, 0)
        try:
            for kind in (librispeech, ljspeech, common_voice):
                if kind.recognises(path):
                    texts |= transcripts_by_path(path, kind.entries(path), kind.roots(path))
                    break
            else:
                texts |= _of_ordinary_list(path, progress)
        except CodecError as error:
            warn(f"{error} The audio is used without its transcripts.")
    return texts


def _of_ordinary_list(path: Path, progress: Progress) -> dict[str, str]:
    """Many files called `metadata.csv` hold no transcripts and name no audio, which is no fault."""
    roots, lines = roots_of(path), first_lines(path)
    words = {headings.spelled(word) for line in lines for word in re.split(r"[\t,;|:]", line)}
    if words.isdisjoint(headings.TEXT) and not any(is_audio_name(line.partition("|")[0]) for line in lines):
        return {}
    listed = json_list.entries(path, progress) if json_list.recognises(path) else file_list.entries(path, roots)
    entries = list(listed)
    has_texts = any(not isinstance(entry, str) and entry.text is not None for entry in entries)
    return transcripts_by_path(path, entries, roots) if has_texts else {}


def is_shard_name(name: str) -> bool:
    return name.lower().endswith(webdataset.SUFFIXES + parquet.SUFFIXES)


def audio_missed_by(found: Corpus, path: Path, progress: Progress) -> list[str]:
    """The audio files below `path` that a list's recordings do not come from, unless its faults account for them."""
    used = set(map(os.path.realpath, {item.path for item in found.recordings}))
    audio = filter(is_audio_name, files_in(path, progress=progress))
    missed = sorted(file for file in audio if os.path.realpath(file) not in used)
    return missed if len(missed) > len(found.left_out) else []


def holds_audio(path: Path) -> bool:
    """Whether there is an audio file at any depth. The search ends at the first."""
    return any(map(is_audio_name, files_in(path)))


def files_in(
    root: Path,
    unreadable: Callable[[str], None] = lambda reason: None,
    progress: Progress = lambda done, total: None,
) -> Iterator[str]:
    """The paths of all files below `root`, but for hidden folders and tokens.

    `unreadable` is told of each folder that fails.
    """

    def failed(error: OSError) -> None:
        unreadable(f"The folder {error.filename} cannot be read: {error.strerror}.")

    seen = set()
    for folder, subfolders, names in os.walk(root, onerror=failed, followlinks=True):
        real = os.path.realpath(folder)
        if real in seen:
            subfolders.clear()
            continue
        seen.add(real)
        progress(0, 0)
        if "config.yaml" in names and {"checkpoints", "samples"} <= {*subfolders}:
            subfolders.remove("samples")  # A run's copies of its validation clips must not be trained on.
        tokens = token_folders.own_names(Path(folder)) if token_folders.HEADER in names else ()
        subfolders[:] = sorted(name for name in subfolders if not name.startswith(".") and name not in tokens)
        # macOS leaves a "._" file of metadata beside each real one.
        yield from (os.path.join(folder, name) for name in names if not name.startswith("._"))
