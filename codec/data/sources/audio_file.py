"""One audio or video file, whatever its name."""

from pathlib import Path

from codec.data.corpus import Corpus
from codec.data.index_cache import Progress
from codec.data.probing import probe_files


def recognises(path: Path) -> bool:
    return path.exists()


def index(path: Path, progress: Progress) -> Corpus:
    return probe_files(path, [str(path)], str(path.parent), progress)
