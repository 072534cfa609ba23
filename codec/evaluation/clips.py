"""The clips that are scored: which they are, what their files are called, and their original audio."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import islice
from typing import IO, Self

import numpy as np

from codec.audio.decoders import audio_stem
from codec.data.clips import Excerpt, spread
from codec.data.corpus import Recording
from codec.errors import CodecError
from codec.tokens.names import hashed_path, path_for

SECONDS = 10
MAX_WHOLE_SECONDS = 3600
"""A whole recording is held in memory, several times over."""

AudioFormat = tuple[int, int]
"""A sample rate and a number of channels."""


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


class FileNames:
    """Gives each clip of a source a file name of its own, such as `talk.wav` or `talk#10-20.wav`."""

    def __init__(self, recordings: Sequence[Recording]) -> None:
        self._stems = Counter(audio_stem(recording.name).casefold() for recording in recordings)
        self._names = Counter(recording.name.casefold() for recording in recordings)

    def of(self, excerpt: Excerpt) -> str:
        name = excerpt.recording.name
        if self._stems[audio_stem(name).casefold()] == 1:
            name = audio_stem(name)
        elif self._names[name.casefold()] > 1:
            name += f"#{excerpt.recording.identity}"
        if not is_whole(excerpt):
            name += f"#{excerpt.start:.10g}-{excerpt.start + excerpt.seconds:.10g}"
        # Hidden files and folders are passed over when a folder is read.
        return hashed_path(name, ".wav") if "/." in f"/{name}" else path_for(name, ".wav")


def formats_of(recordings: Iterable[Recording]) -> list[AudioFormat]:
    """The formats of those that can be read. The others are reported when their turn comes."""
    formats = []
    for recording in {recording.location: recording for recording in recordings}.values():
        with suppress(CodecError), closing(recording.blocks()) as blocks:
            formats += [(recording.sample_rate, min(2, block.shape[1])) for block in islice(blocks, 1)]
    return formats


def common_format(systems: Sequence[AudioFormat], originals: Sequence[AudioFormat]) -> AudioFormat:
    """As much of the originals as the best system can keep. The others are marked down for what they lack."""
    rate, channels = np.minimum(np.max(systems, axis=0), np.max(originals or systems, axis=0)).tolist()
    return rate, channels


@dataclass(frozen=True)
class Clip:
    """An excerpt that could be read. Its audio waits on disk, since every system and each trial of Opus needs it."""

    excerpt: Excerpt
    channels: int
    samples: int
    store: IO[bytes]
    position: int

    @classmethod
    def stored(cls, excerpt: Excerpt, audio: np.ndarray, store: IO[bytes]) -> Self:
        position = store.seek(0, os.SEEK_END)
        store.write(audio.astype(np.float32).tobytes())
        store.flush()
        return cls(excerpt, len(audio), audio.shape[1], store, position)

    def original(self) -> np.ndarray:
        """[channels, samples], in the format in which systems are compared."""
        self.store.seek(self.position)
        return np.frombuffer(self.store.read(4 * self.channels * self.samples), np.float32).reshape(self.channels, -1)
