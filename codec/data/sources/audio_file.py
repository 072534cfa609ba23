"""One audio or video file, whatever its name."""

from pathlib import Path

from codec.data.corpus import Corpus
from codec.data.probing import probe_files
from codec.data.sources.request import Request


def recognises(path: Path) -> bool:
    return path.exists()


def index(path: Path, request: Request) -> Corpus:
    return probe_files(path, [str(path)], str(path.parent), request.progress)
