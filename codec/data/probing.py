"""Audio files as recordings. Each is opened once, for its rate, its length and its identity."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from codec.audio.decoders import open_decoder
from codec.data import index_cache
from codec.data.corpus import Corpus, file_identity
from codec.data.packed_files import PackedFiles
from codec.errors import CodecError


def probe_files(source: Path, paths: Iterable[str], root: str, progress: index_cache.Progress) -> Corpus:
    """The files at `paths` as recordings in the order of their paths, named relative to `root`."""
    paths = sorted(set(paths))
    recordings, left_out = PackedFiles(root), []
    for path, found in zip(paths, index_cache.probe_all(source, paths, _probe, progress), strict=True):
        if isinstance(found, str):
            left_out.append(found)
        else:
            recordings.append(path, *found)
    return Corpus(recordings, left_out)


def _probe(path: str) -> Any:
    """A file's sample rate, length and identity, as the index cache stores them."""
    with open_decoder(Path(path)) as decoder:
        if (frames := decoder.frames) <= 0:
            raise CodecError(f"{path} holds no samples.")
        return [decoder.sample_rate, frames, file_identity(path)]
