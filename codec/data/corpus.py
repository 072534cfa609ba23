"""The recordings in a source, and the split into training and validation."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from codec.data.decoders import BLOCK, open_decoder
from codec.errors import CodecError

AUDIO_SUFFIXES = frozenset({
    ".3gp", ".aac", ".ac3", ".aif", ".aifc", ".aiff", ".amr", ".ape", ".au", ".avi", ".caf", ".flac", ".m4a", ".m4b",
    ".mka", ".mkv", ".mov", ".mp2", ".mp3", ".mp4", ".oga", ".ogg", ".opus", ".sph", ".w64", ".wav", ".wave", ".webm",
    ".wma", ".wv",
})  # fmt: skip


@dataclass(frozen=True, slots=True)
class Recording:
    name: str
    """Its path within the source, which stays the same when the source moves."""
    path: str
    sample_rate: int
    frames: int

    @property
    def seconds(self) -> float:
        return self.frames / self.sample_rate

    def blocks(self, start: int = 0, size: int = BLOCK) -> Iterator[np.ndarray]:
        with open_decoder(Path(self.path)) as decoder:
            yield from decoder.blocks(start, size)


@dataclass(frozen=True)
class Corpus:
    recordings: list[Recording]
    left_out: list[str]
    """Why, for each file that could not be used."""


def index(source: str) -> Corpus:
    root = Path(source).expanduser()
    if not root.exists():
        raise CodecError(f"{source} does not exist.")
    paths = sorted(_audio_files(root)) if root.is_dir() else [root]
    if not paths:
        raise CodecError(f"{source} holds no audio files (looked for {', '.join(sorted(AUDIO_SUFFIXES))}).")
    recordings, left_out = [], []
    for path in paths:
        try:
            with open_decoder(path) as decoder:
                frames = decoder.frames
            if frames <= 0:
                raise CodecError(f"{path} holds no samples.")
            name = path.relative_to(root).as_posix() if root.is_dir() else path.name
            recordings.append(Recording(name, str(path), decoder.sample_rate, frames))
        except CodecError as error:
            left_out.append(str(error))
    if len(left_out) > len(recordings):
        raise CodecError(
            f"{len(left_out)} of the {len(paths)} files in {source} cannot be read. The first: {left_out[0]}"
        )
    return Corpus(recordings, left_out)


def _audio_files(root: Path) -> Iterator[Path]:
    seen = set()
    for folder, subfolders, names in os.walk(root, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:
            subfolders.clear()
            continue
        seen.add(real)
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        # macOS leaves a "._" file of metadata beside each real one.
        names = [name for name in names if not name.startswith("._") and Path(name).suffix.lower() in AUDIO_SUFFIXES]
        yield from (Path(folder, name) for name in names)


def split(recordings: Sequence[Recording], share: float) -> tuple[list[Recording], list[Recording]]:
    """Training and validation recordings. A file's side follows from its name, so it holds as a corpus grows."""
    draws = {name: _uniform(name) for name in {recording.name for recording in recordings}}
    if share == 0 or len(draws) == 1:
        return list(recordings), []
    held = {name for name, draw in draws.items() if draw < share} | {min(draws, key=draws.__getitem__)}
    held.discard(max(draws, key=draws.__getitem__))
    return [item for item in recordings if item.name not in held], [item for item in recordings if item.name in held]


def _uniform(name: str) -> float:
    return int.from_bytes(hashlib.sha256(os.fsencode(name)).digest()[:8]) / 2**64
