"""A folder of audio files, at any depth."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from codec.data.corpus import Corpus
from codec.data.decoders import is_audio_name
from codec.data.index_cache import Progress
from codec.data.probing import probe_files


def recognises(path: Path) -> bool:
    return path.is_dir()


def index(path: Path, progress: Progress) -> Corpus:
    unreadable: list[str] = []
    paths = filter(is_audio_name, files_in(path, unreadable.append, progress))
    found = probe_files(path, paths, str(path), progress)
    return Corpus(found.recordings, unreadable + found.left_out)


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
