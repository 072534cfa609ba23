"""A folder of audio files, at any depth, with the transcripts that well-known corpora keep beside them."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from codec.data.corpus import Corpus
from codec.data.decoders import is_audio_name
from codec.data.index_cache import Progress
from codec.data.lists.entries import transcripts_by_path, warn
from codec.data.probing import probe_files
from codec.data.sources import common_voice, librispeech, ljspeech, parquet, webdataset
from codec.errors import CodecError

_TRANSCRIPT_LISTS = re.compile(r"(\.trans\.txt|metadata\.csv|(validated|other|train|dev|test)\.tsv)$", re.IGNORECASE)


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
    found = probe_files(path, filter(is_audio_name, paths), str(path), progress)
    recordings = found.recordings
    if texts := _transcripts(paths, progress):
        recordings = [replace(item, text=texts.get(os.path.abspath(item.path))) for item in recordings]
    return Corpus(recordings, unreadable + found.left_out)


def _transcripts(paths: Sequence[str], progress: Progress) -> dict[str, str]:
    """What the lists of LibriSpeech, LJSpeech and Common Voice among `paths` say, by the audio's absolute path."""
    texts: dict[str, str] = {}
    for path in map(Path, sorted(filter(_TRANSCRIPT_LISTS.search, paths))):
        progress(0, 0)
        try:
            for kind in (librispeech, ljspeech, common_voice):
                if kind.recognises(path):
                    texts |= transcripts_by_path(path, kind.entries(path), kind.roots(path))
                    break
        except CodecError as error:
            warn(f"{error} The audio is used without its transcripts.")
    return texts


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
    """The paths of all files below `root`, but for hidden folders. `unreadable` is told of each folder that fails."""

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
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        # macOS leaves a "._" file of metadata beside each real one.
        yield from (os.path.join(folder, name) for name in names if not name.startswith("._"))
