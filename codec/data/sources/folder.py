"""A folder of audio files, at any depth."""

import os
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

from codec.data.corpus import Corpus
from codec.data.decoders import is_audio_name
from codec.data.index_cache import Progress
from codec.data.probing import probe_files
from codec.data.sources import parquet, webdataset
from codec.errors import CodecWarning


def recognises(path: Path) -> bool:
    return path.is_dir()


def index(path: Path, progress: Progress) -> Corpus:
    unreadable: list[str] = []
    paths = list(files_in(path, unreadable.append, progress))
    if shards := sorted(filter(is_shard_name, paths)):
        warnings.warn(
            f"{path} is read for its audio files, and its shards are passed over ({len(shards):,}, such as "
            f"{shards[0]}). To read shards, name one, or a folder that holds no audio files.",
            CodecWarning,
            stacklevel=2,
        )
    found = probe_files(path, filter(is_audio_name, paths), str(path), progress)
    return Corpus(found.recordings, unreadable + found.left_out)


def is_shard_name(name: str) -> bool:
    return name.lower().endswith(webdataset.SUFFIXES + parquet.SUFFIXES)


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
