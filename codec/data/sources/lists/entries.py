"""From the entries of a list to recordings."""

import math
import os
import sys
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from pathlib import Path

import soundfile

from codec.data.corpus import Corpus, Recording
from codec.data.index_cache import Progress
from codec.data.probing import probe_files
from codec.data.segments import TOLERANCE_SECONDS, segment_of
from codec.data.sources.lists.headings import Times
from codec.data.sources.lists.paths import locate_all
from codec.errors import CodecError, CodecWarning

_details = attrgetter("text", "name", "columns_json", "row_hash")
_ENTRIES_A_SIGN = 10_000
"""After this many entries, `progress` hears that the work goes on."""


@dataclass(slots=True)
class Entry:
    """What a list says of one recording."""

    number: int
    """Its line, or its place in a JSON array."""
    file: str
    """The path as the list spells it."""
    text: str | None = None
    start: float | None = None
    """In seconds, unless `times` count samples. It is None for a whole file, and NaN if it cannot be read."""
    seconds: float | None = None
    """None if it lasts to the end of the file."""
    name: str | None = None
    """The list's id for it."""
    channel: int | None = None
    columns_json: str = ""
    times: Times | None = None
    """The columns that gave its times, if only their headings tell what they mean."""
    versions: tuple[str, ...] = ()
    """The cells of a row without headings, which may hold its text in other spellings."""
    row_hash: int = 0
    """In a table without a header, a hash of the other cells. Rows that differ may be segments."""

    def span_in(self, whole: Recording) -> tuple[float, float | None]:
        """Its start and its duration in seconds."""
        in_samples = self.times and self.times.start and self.times.start.per_second is None
        per_second = whole.sample_rate if in_samples else 1
        return (self.start or 0) / per_second, None if self.seconds is None else self.seconds / per_second


def to_corpus(
    source: Path,
    listed: Iterable[Entry | str],
    roots: Sequence[str],
    progress: Progress,
    *,
    times_in_doubt: bool = False,
    is_all: bool = True,
) -> Corpus:
    """The recordings of the list `source`, in the order of their files and times.

    `listed` gives each entry, or the reason why it cannot be used. Relative paths start from one of the `roots`.
    With `times_in_doubt`, the times may mean something else, which shows if most of them do not fit their files.
    It is an error if most files cannot be read, but only if the list `is_all` that the source holds.
    """
    by_file: dict[str, list[Entry]] = {}
    left_out = []
    for count, entry in enumerate(listed):
        if isinstance(entry, str):
            left_out.append(entry)
        else:
            entry.file = sys.intern(entry.file)  # The segments of a file share its name.
            by_file.setdefault(entry.file, []).append(entry)
        if count % _ENTRIES_A_SIGN == 0:
            progress(0, 0)
    if not by_file:
        first = f" {left_out[0]}" if left_out else " It needs a path in each line or row."
        raise CodecError(f"{source} names no audio files that can be used.{first}")

    by_path: dict[str, list[Entry]] = {}
    for name, path in locate_all(list(by_file), roots).items():
        by_path.setdefault(path, []).extend(by_file.pop(name))
    common_folder = os.path.commonpath(list({os.path.dirname(path) for path in by_path}))
    files = probe_files(source, by_path, common_folder, progress)
    if is_all:
        files.check_most_are_usable(source)
    left_out += files.left_out

    cutter = _Cutter(source)
    for whole in files.recordings:
        cutter.cut(whole, by_path[whole.path])
        progress(0, 0)
    if times_in_doubt and len(cutter.left_out) > len(cutter.recordings):
        cutter = _uncut(source, [(whole, by_path[whole.path]) for whole in files.recordings], cutter.left_out[0])
    cutter.warn_of_losses()
    return Corpus(cutter.recordings, left_out + cutter.left_out)


def _uncut(source: Path, files: Sequence[tuple[Recording, list[Entry]]], first_fault: str) -> "_Cutter":
    """The files whole, if their times are no numbers, or tell where in a longer original they were cut from."""
    cutter, parts = _Cutter(source), []
    for whole, entries in files:
        parts += [entry for entry in entries if _is_a_part(entry, whole)]
        only = entries[0] if len(entries) == 1 else Entry(entries[0].number, whole.path)
        cutter.cut(whole, [replace(only, start=None)])
    if 2 * len(parts) > len(files) and (times := parts[0].times):
        names = " and ".join(column.heading for column in (times.start, times.end or times.duration) if column)
        raise CodecError(
            f"Most times under {names} in {source} do not fit their files. {first_fault} If they are not seconds, "
            "add `_ms` or `_samples` to their headings. To read the files whole, give these columns other names."
        )
    warn(f"Most times in {source} are not seconds within their files, so the files are read whole. {first_fault}")
    return cutter


def _is_a_part(entry: Entry, whole: Recording) -> bool:
    """Whether the entry's duration is a number that differs from its file's, in every unit that it might have."""
    if entry.start is None or entry.seconds is None or math.isnan(entry.start + entry.seconds):
        return False
    return all(abs(entry.seconds / unit - whole.seconds) > TOLERANCE_SECONDS for unit in (1, 1000, whole.sample_rate))


class _Cutter:
    """Makes recordings of entries, a file at a time, and keeps what could not be carried over."""

    def __init__(self, source: Path) -> None:
        self._source = source
        self._names: set[str] = set()
        self._repeats: list[int] = []
        self._not_unicode: list[int] = []
        self.recordings: list[Recording] = []
        self.left_out: list[str] = []

    def cut(self, whole: Recording, entries: list[Entry]) -> None:
        """Add the recordings that `entries` ask of the file `whole`. Audio that is listed twice counts once."""
        channels = _channel_count(whole.path) if any(entry.channel is not None for entry in entries) else 0
        seen: dict[str, Entry] = {}
        for entry in sorted(entries, key=lambda entry: entry.start or 0):
            try:
                recording = self._recording(whole, entry, channels)
            except CodecError as error:
                self.left_out.append(f"Entry {entry.number} of {self._source}: {error}")
                continue
            earlier = seen.setdefault(recording.identity, entry)
            if earlier is entry:
                self.recordings.append(self._named_apart(recording))
            elif _details(earlier) != _details(entry):
                self._repeats.append(entry.number)

    def _recording(self, whole: Recording, entry: Entry, channels: int) -> Recording:
        text, channel = entry.text, entry.channel
        if text and not is_unicode(text):
            self._not_unicode.append(entry.number)
            text = None
        name = entry.name if entry.name and _is_relative_path(entry.name) else None
        if channel is not None and channels > 2:
            raise CodecError(f"One of the {channels} channels of {whole.path} cannot be read alone. Save it as a file.")
        if channel is not None and channel >= channels:
            raise CodecError(f"{whole.path} has no channel {channel}. The first is 0.")
        if channels == 1:
            channel = None
        if entry.start is not None or channel is not None:
            start, seconds = entry.span_in(whole)
            if math.isnan(start + (seconds or 0)):
                raise CodecError("Its start or its end is missing, or is not a time in seconds.")
            segment = segment_of(
                whole, start, seconds, name=name, text=text, channel=channel, columns_json=entry.columns_json
            )
            if segment.frames < whole.frames or channel is not None:
                return segment
        return replace(whole, name=name or whole.name, text=text, columns_json=entry.columns_json)

    def _named_apart(self, recording: Recording) -> Recording:
        """Lists that were joined may use an id twice, and a prepared dataset tells recordings apart by name."""
        if recording.name in self._names:
            recording = replace(recording, name=f"{recording.name}~{len(self.recordings)}")
        self._names.add(recording.name)
        return recording

    def warn_of_losses(self) -> None:
        if self._repeats:
            warn(
                f"{self._source} lists the same audio again with other details, and only the first counts: "
                f"{some_entries(self._repeats)}. If these are segments, call their times `start` and `end`."
            )
        if self._not_unicode:
            warn(
                f"{self._source} has transcripts that are not UTF-8, and their audio is used without them: "
                f"{some_entries(self._not_unicode)}. Save it as UTF-8."
            )


def _channel_count(path: str) -> int:
    """The file's own count, since decoding mixes more than two channels down."""
    try:
        return int(soundfile.info(os.fsencode(path)).channels)
    except soundfile.LibsndfileError:
        import av

        with open(path, "rb") as file, av.open(file, "r", options={"protocol_whitelist": "file"}) as container:
            return len(container.streams.audio[0].codec_context.layout.channels)


def _is_relative_path(name: str) -> bool:
    """Tokens are stored under a recording's name, which must not lead out of their folder."""
    return not name.startswith("/") and ".." not in name.split("/") and "\0" not in name and is_unicode(name)


def is_unicode(text: str) -> bool:
    """Whether the text is free of the surrogates that stand for bytes of another encoding."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def some_entries(numbers: Sequence[int]) -> str:
    """The first of the entries and how many follow, as in "entry 7 and 2 more"."""
    return f"entry {min(numbers)}" + (f" and {len(numbers) - 1:,} more" if len(numbers) > 1 else "")


def warn(message: str) -> None:
    """Tell the user of a loss that leaves the audio usable."""
    warnings.warn(message, CodecWarning, stacklevel=2)
