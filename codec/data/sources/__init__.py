"""What a SOURCE holds: an audio file, a folder, a file list or a TFDS dataset."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from codec.data import arrays, datasets, file_lists, index_cache
from codec.data.corpus import Corpus, Recording, file_identity
from codec.data.decoders import AUDIO_SUFFIXES, is_audio_name, open_decoder
from codec.data.index_cache import Progress
from codec.errors import CodecError


def index(source: str, progress: Progress = lambda done, total: None) -> Corpus:
    """The recordings of a source. It is an error if most cannot be read; a few bad files are only left out."""
    found = _find(source, progress)
    if len(found.left_out) > len(found.recordings):
        total = len(found.left_out) + len(found.recordings)
        raise CodecError(
            f"{len(found.left_out)} of the {total} files in {source} cannot be read. The first: {found.left_out[0]}"
        )
    if not found.recordings:
        raise CodecError(f"{source} holds no audio files (looked for {', '.join(sorted(AUDIO_SUFFIXES))}).")
    return found


def absolute(source: str) -> str:
    """The same source, named so that it is found from any working folder."""
    return source if source.startswith(("tfds:", arrays.PREFIX)) else os.path.abspath(os.path.expanduser(source))


def _find(source: str, progress: Progress) -> Corpus:
    path = Path(source).expanduser()
    if source.startswith("tfds:") or (not path.exists() and "@" in path.name):
        return datasets.index(source, progress)
    if not path.exists():
        raise CodecError(f"{source} does not exist.")
    if path.is_dir():
        paths = list(_audio_files(str(path), progress))
        if not paths and datasets.versions_in(path):
            return datasets.index(source, progress)
        return _probed(path, paths, str(path), [], progress)
    if not file_lists.is_list(path):
        return _probed(path, [str(path)], str(path.parent), [], progress)
    paths, left_out = file_lists.read(path)
    return _probed(path, paths, os.path.commonpath([os.path.dirname(item) for item in paths]), left_out, progress)


def _audio_files(root: str, progress: Progress) -> Iterator[str]:
    seen = set()
    for folder, subfolders, names in os.walk(root, followlinks=True):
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
        yield from (os.path.join(folder, name) for name in names if is_audio_name(name) and not name.startswith("._"))


def _probed(source: Path, paths: Sequence[str], root: str, left_out: list[str], progress: Progress) -> Corpus:
    """The files at `paths` as recordings, named relative to `root`. Those that cannot be read join `left_out`."""
    paths = sorted(set(paths))
    recordings = []
    for path, found in zip(paths, index_cache.probe_all(source, paths, _probe, progress), strict=True):
        if isinstance(found, str):
            left_out.append(found)
        else:
            recordings.append(Recording(path.removeprefix(os.path.join(root, "")), path, *found))
    return Corpus(recordings, left_out)


def _probe(path: str) -> Any:
    """A file's sample rate, length and identity, as the index cache stores them."""
    with open_decoder(Path(path)) as decoder:
        if (frames := decoder.frames) <= 0:
            raise CodecError(f"{path} holds no samples.")
        return [decoder.sample_rate, frames, file_identity(path)]
