"""`--decoded`: another codec's outputs, matched to the source's recordings by name."""

import os
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from codec.audio.decoders import audio_stem, is_audio_name
from codec.audio.reading import fit, resample
from codec.data.clips import Excerpt, read_clip
from codec.data.corpus import Recording
from codec.data.probing import probe_files
from codec.data.segments import Segment
from codec.data.sources.walking import files_in
from codec.errors import CodecError, CodecWarning
from codec.evaluation import alignment, saving
from codec.evaluation.clips import AudioFormat, FileNames, formats_of

_LENGTH_TOLERANCE_SECONDS = 1.0
_CLIP_SPAN = re.compile(r"#\d+-\d+$")


class Match(NamedTuple):
    file: Recording
    start: float
    """Where the clip begins in the file, in seconds."""
    seconds: float
    """How long the whole file should be."""


def parse_all(arguments: Iterable[str]) -> list[tuple[Path, float | None]]:
    """A folder that is named twice, by any path, counts once for each stated bitrate, or once if it has none."""
    distinct: dict[tuple[Path, float | None], Path] = {}
    for path, kbps in map(parse, arguments):
        distinct.setdefault((path.resolve(), kbps), path)
    with_rate = {folder for folder, kbps in distinct if kbps}
    return [(path, kbps) for (folder, kbps), path in distinct.items() if kbps or folder not in with_rate]


def parse(argument: str) -> tuple[Path, float | None]:
    """`FOLDER` or `FOLDER@KBPS`, as the folder and the bitrate that its user states."""
    path, kbps = Path(argument).expanduser(), None
    name, _, rate = argument.rpartition("@")
    if name and not path.exists() and Path(name).expanduser().is_dir():
        if not re.fullmatch(r"\d+\.?\d*|\.\d+", rate) or float(rate) == 0:
            raise CodecError(f"In --decoded {argument}, {rate!r} is not a bitrate. Give it in kbps, as in {name}@6.")
        path, kbps = Path(name).expanduser(), float(rate)
    if not path.is_dir():
        raise CodecError(f"--decoded needs a folder, and {path} {'is a file' if path.exists() else 'does not exist'}.")
    return path, kbps


class DecodedFolder:
    def __init__(self, path: Path, kbps: float | None, recordings: Sequence[Recording]) -> None:
        """`recordings` are all those of the source, whether or not they are scored."""
        self.path, self.kbps = path, kbps
        found = probe_files(path, filter(is_audio_name, files_in(path)), str(path), lambda done, total: None)
        self._unreadable, self._saved, self._file_names = found.left_out, saving.listed(path), FileNames(recordings)
        if not found.recordings:
            cause = f" that can be read. The first: {found.left_out[0]}" if found.left_out else "."
            raise CodecError(f"{path} holds no audio files{cause}")
        inside = os.path.join(os.path.abspath(path), "")
        if 0 < sum(item.location.startswith(inside) for item in recordings) < len(recordings):
            raise CodecError(f"{path} lies inside the source, so its files would count as originals. Move it out.")
        self._all = found.recordings
        self._by_stem: dict[str, list[Recording]] = defaultdict(list)
        for file in found.recordings:
            self._by_stem[audio_stem(file.name)].append(file)
        self._owners: dict[str, set[str]] = defaultdict(set)
        """The source's recordings that go by each name. A name that several share matches none."""
        in_use = {*self._by_stem, *(_CLIP_SPAN.sub("", name) for name in self._by_stem)}
        for recording in recordings:
            for holder in _holders(recording):
                for name in in_use.intersection(_names(holder)):
                    self._owners[name].add(holder.location)

    def find(self, excerpt: Excerpt) -> Match | None:
        """A file of the clip itself, or else of its recording, or of the recording that its segment is cut from."""
        recording = excerpt.recording
        if file := self._called(audio_stem(self._file_names.of(excerpt))):
            return Match(file, 0, min(excerpt.seconds, recording.seconds - excerpt.start))
        whole_name = self._file_names.of(Excerpt(recording, 0, recording.seconds))
        if file := self._called(audio_stem(whole_name)):
            return Match(file, excerpt.start, recording.seconds)
        for holder in _holders(recording):
            for name in _names(holder):
                if len(self._owners[name]) == 1 and (file := self._called(name)):
                    return Match(file, recording.offset - holder.offset + excerpt.start, holder.seconds)
        return None

    def formats(self, excerpts: Sequence[Excerpt]) -> list[AudioFormat]:
        """The sample rate and channel count of the files that are needed."""
        found = formats_of(match.file for match in map(self.find, excerpts) if match)
        if not found:
            self.check(excerpts)
        return found

    def check(self, excerpts: Sequence[Excerpt]) -> None:
        """Every clip needs a file, since scores of different clips would not compare. Spare files get a warning."""
        matches = [self.find(excerpt) for excerpt in excerpts]
        used = {match.file.name for match in matches if match}
        spare = [file.name for file in self._all if file.name not in used and not self._is_of_source(file)]
        unmatched = (
            f"Of its files, {len(spare):,} match no recording of the source, such as {spare[0]}." if spare else ""
        )
        if missing := [excerpt for excerpt, match in zip(excerpts, matches, strict=True) if match is None]:
            first = missing[0]
            sentences = [
                f"{self.path} has no audio for {len(missing):,} of the {len(excerpts):,} clips.",
                f"The first is {first}, which needs {audio_stem(first.recording.name)} with any audio extension.",
                unmatched,
                f"A file there cannot be read: {self._unreadable[0]}" if self._unreadable else "",
                "Give the source, --whole and --clips with which it was saved." if self._saved else "",
            ]
            raise CodecError(" ".join(filter(None, sentences)))
        if spare:
            warnings.warn(f"{self.path} holds audio that is not scored. {unmatched}", CodecWarning, stacklevel=2)
        odd = [m for m in matches if m and abs(m.file.seconds - m.seconds) > _LENGTH_TOLERANCE_SECONDS]
        if odd:
            warnings.warn(
                f"{odd[0].file.path} lasts {odd[0].file.seconds:.1f} s, and its original {odd[0].seconds:.1f} s. "
                f"{len(odd):,} of the {len(excerpts):,} clips have a file of the wrong length. "
                "What is missing is scored as silence.",
                CodecWarning,
                stacklevel=2,
            )

    def read(self, excerpt: Excerpt, original: np.ndarray, sample_rate: int) -> tuple[np.ndarray, float]:
        """The clip's decoded audio, in the format of `original` and aligned with it, and its delay in seconds.

        A codec's delay is a whole number of its own samples, so the audio is aligned before it is resampled.
        """
        match, (channels, length) = self.find(excerpt), original.shape
        assert match, "`check` comes first."
        rate = match.file.sample_rate
        wanted = resample(original, sample_rate, rate, channels)
        # A second on each side is for the resampler, and the rest for the search.
        reach = round(alignment.MAX_DELAY_SECONDS * rate)
        padded = _stretch(match.file, match.start * rate - rate - reach, wanted.shape[1] + 2 * (rate + reach), channels)
        # What `--save-audio` wrote was scored where it stands, and must get the same scores again.
        is_aligned = self._saved.get(match.file.name) == match.file.identity
        delay = 0 if is_aligned else alignment.delay(wanted, padded[:, rate:-rate], rate)
        audio = resample(padded[:, reach + delay :], rate, sample_rate, channels)
        return audio[:, sample_rate : sample_rate + length], delay / rate

    def _called(self, name: str) -> Recording | None:
        """The one file that has this name with an audio extension."""
        found = self._by_stem.get(name, [])
        if len(found) > 1:
            raise CodecError(f"In {self.path}, both {found[0].name} and {found[1].name} match {name}. Keep only one.")
        return found[0] if found else None

    def _is_of_source(self, file: Recording) -> bool:
        return any(
            self._owners.get(name) for name in (audio_stem(file.name), _CLIP_SPAN.sub("", audio_stem(file.name)))
        )


def _stretch(file: Recording, start: float, length: int, channels: int) -> np.ndarray:
    """[channels, length] from a position that may lie between two frames. Outside the file there is silence."""
    first = round(start)
    before = max(0, -first)
    audio = np.zeros((0, channels), np.float32)
    if first < file.frames:
        audio = read_clip(file, first + before, length - before, file.sample_rate, channels)
    return alignment.advanced(fit(np.pad(audio, ((before, 0), (0, 0))), length).T, start - first)


def _holders(recording: Recording) -> Iterator[Recording]:
    """The recording, and any that it is a part of."""
    yield recording
    # One channel of a stereo recording cannot be told from a file of both.
    if isinstance(recording, Segment) and recording.channel is None:
        yield from _holders(recording.whole)


def _names(recording: Recording) -> Iterator[str]:
    """What a decoded file may be called, without its extension: any end of the recording's name, or of its path.

    So a file may lack folders that the recording has, but a file in another folder is another's.
    """
    for path in [recording.name, *([recording.location] if type(recording) is Recording else [])]:
        parts = Path(path).parts
        for first in range(len(parts)):
            yield (name := "/".join(parts[first:]))
            yield audio_stem(name)
