"""The files below a folder."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from codec.audio.decoders import is_audio_name
from codec.data.corpus import Corpus
from codec.data.index_cache import Progress
from codec.data.sources import token_folders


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
        yield from (os.path.join(folder, name) for name in names if not name.startswith("._") and name not in tokens)
