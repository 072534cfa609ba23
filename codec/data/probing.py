"""Audio files as recordings. Each is opened once, for its rate, its length and its identity."""

import io
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from codec.audio.decoders import open_decoder
from codec.data import index_cache
from codec.data.corpus import Corpus, Recording, file_identity
from codec.data.recording_table import RecordingTable, write_table
from codec.errors import CodecError


def probe_files(source: Path, paths: Iterable[str], root: str, progress: index_cache.Progress) -> Corpus:
    """The files at `paths` as recordings in the order of their paths, named relative to `root`."""
    paths, prefix = sorted(set(paths)), os.path.join(root, "")
    left_out = []

    def recordings() -> Iterator[Recording]:
        for path, found in zip(paths, index_cache.probe_all(source, paths, _probe, progress), strict=True):
            if isinstance(found, str):
                left_out.append(found)
            else:
                yield Recording(path.removeprefix(prefix), path, *found)

    write_table(table := io.BytesIO(), recordings())
    return Corpus(RecordingTable(table.getvalue()), left_out)


def _probe(path: str) -> tuple[int, int, str]:
    with open_decoder(Path(path)) as decoder:
        if (frames := decoder.frames) <= 0:
            raise CodecError(f"{path} holds no samples.")
        return decoder.sample_rate, frames, file_identity(path)
