"""The clips that are scored: which they are, what their files are called, and their original audio."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from codec.data.clips import Excerpt, spread
from codec.data.corpus import Recording
from codec.data.decoders import AUDIO_SUFFIXES
from codec.errors import CodecError
from codec.inference.tokens.names import hashed_path, path_for

SECONDS = 10
MAX_WHOLE_SECONDS = 3600
"""A whole recording is held in memory, several times over."""


def choose(recordings: Sequence[Recording], limit: int, whole: bool) -> list[Excerpt]:
    """At most `limit` clips, or whole recordings, spread evenly."""
    if not whole:
        return spread(recordings, SECONDS, limit)
    positions = np.linspace(0, len(recordings) - 1, min(limit, len(recordings))).round().astype(int)
    chosen = [recordings[position] for position in positions]
    if (longest := max(chosen, key=lambda recording: recording.seconds)).seconds > MAX_WHOLE_SECONDS:
        raise CodecError(
            f"{longest.name} lasts {longest.seconds:,.0f} s, and --whole takes recordings of up to "
            f"{MAX_WHOLE_SECONDS:,} s. Leave out --whole, or list segments of it."
        )
    return [Excerpt(recording, 0, recording.seconds) for recording in chosen]


def is_whole(excerpt: Excerpt) -> bool:
    return excerpt.start == 0 and excerpt.seconds >= excerpt.recording.seconds


def stem(name: str) -> str:
    """The name without an audio extension. Any other dot is a part of the name."""
    start, dot, extension = name.rpartition(".")
    return start if start and (dot + extension).lower() in AUDIO_SUFFIXES else name


class FileNames:
    """Gives each clip of a source a file name of its own, such as `talk.wav` or `talk#10-20.wav`."""

    def __init__(self, recordings: Sequence[Recording]) -> None:
        self._stems = Counter(stem(recording.name).casefold() for recording in recordings)
        self._names = Counter(recording.name.casefold() for recording in recordings)

    def of(self, excerpt: Excerpt) -> str:
        name = excerpt.recording.name
        if self._stems[stem(name).casefold()] == 1:
            name = stem(name)
        elif self._names[name.casefold()] > 1:
            name += f"#{excerpt.recording.identity}"
        if not is_whole(excerpt):
            name += f"#{excerpt.start:.10g}-{excerpt.start + excerpt.seconds:.10g}"
        # Hidden files and folders are passed over when a folder is read.
        return hashed_path(name, ".wav") if "/." in f"/{name}" else path_for(name, ".wav")


@dataclass(frozen=True)
class Clip:
    """An excerpt that could be read. Its audio waits on disk, since every system and each trial of Opus needs it."""

    excerpt: Excerpt
    samples: int
    store: Path

    def original(self) -> np.ndarray:
        """[channels, samples], in the form in which systems are compared."""
        return np.load(self.store)


def read(excerpt: Excerpt, sample_rate: int, channels: int, store: Path) -> Clip:
    audio = excerpt.read(sample_rate, channels).T
    if not audio.any():
        raise CodecError(f"{excerpt} is silent.")
    np.save(store, audio)
    return Clip(excerpt, audio.shape[1], store)
