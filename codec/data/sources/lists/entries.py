"""From the entries of a list to recordings."""

import math
import os
import sys
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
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
from codec.data.sources.lists.text import is_unicode
from codec.errors import CodecError, CodecWarning

_details = attrgetter("text", "name", "columns_json", "cells")
_TOO_WIDE = "has too many cells, so its transcript is not used. Put quotes around a cell that holds the separator."
_NOT_UNICODE = "is not UTF-8, so its transcript is not used. Save the list as UTF-8."
_REPEATED = (
    "lists the same audio again with other details, and only the first counts. If these are segments, call their "
    "times `start` and `end`."
)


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
    cells: tuple[str, ...] = ()
    """In a table without a header, the other cells of its row. They may hold times, or other spellings of its text."""
    is_too_wide: bool = False
    """Whether its row has more cells than its table has columns, so that it is unclear which is the text."""

    @property
    def text_fault(self) -> str:
        """Why its transcript cannot be used, or "" if nothing is wrong."""
        return _TOO_WIDE if self.is_too_wide else "" if is_unicode(self.text or "") else _NOT_UNICODE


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
    by_file, by_path, left_out = defaultdict(list), defaultdict(list), []
    for entry in listed:
        progress(0, 0)
        if isinstance(entry, str):
            left_out.append(entry)
        else:
            entry.file = sys.intern(entry.file)  # The segments of a file share its name.
            by_file[entry.file].append(entry)
    if not by_file:
        first = left_out[0] if left_out else "It needs a path in each line or row."
        raise CodecError(f"{source} names no audio files that can be used. {first}")
    for name, path in locate_all(list(by_file), roots).items():
        by_path[path] += by_file.pop(name)
    files = probe_files(source, by_path, os.path.commonpath(list(set(map(os.path.dirname, by_path)))), progress)
    if is_all:
        files.check_most_are_usable(source)

    found, losses = _cut(source, files.recordings, by_path, progress)
    if times_in_doubt and len(found.left_out) > len(found.recordings):
        _drop_times(source, files.recordings, by_path, found.left_out[0])
        found, losses = _cut(source, files.recordings, by_path, progress)
    for loss, numbers in losses.items():
        more = f" The same goes for {len(numbers) - 1:,} more." if numbers[1:] else ""
        warn(f"Entry {min(numbers)} of {source} {loss}{more}")
    return Corpus(found.recordings, left_out + files.left_out + found.left_out)


def _cut(
    source: Path, files: Iterable[Recording], by_path: Mapping[str, list[Entry]], progress: Progress
) -> tuple[Corpus, dict[str, list[int]]]:
    """The recordings that the entries ask of the `files`, and the numbers of the entries that suffer each loss."""
    by_name: dict[str, Recording] = {}
    left_out, losses = [], defaultdict(list)
    for whole in files:
        progress(0, 0)
        entries = sorted(by_path[whole.path], key=lambda entry: entry.start or 0)
        channels = _channel_count(whole.path) if any(entry.channel is not None for entry in entries) else 1
        by_identity: dict[str, Entry] = {}
        for entry in entries:
            try:
                recording = _recording(whole, entry, channels)
            except CodecError as error:
                left_out.append(f"Entry {entry.number} of {source}: {error}")
                continue
            if (earlier := by_identity.setdefault(recording.identity, entry)) is not entry:
                if _details(earlier) != _details(entry):
                    losses[_REPEATED].append(entry.number)
                continue
            if entry.text_fault:
                losses[entry.text_fault].append(entry.number)
                recording = replace(recording, text=None)
            # Lists that were joined may use an id twice, and a prepared dataset tells recordings apart by name.
            while recording.name in by_name:
                recording = replace(recording, name=f"{recording.name}~{len(by_name)}")
            by_name[recording.name] = recording
    return Corpus(list(by_name.values()), left_out), losses


def _recording(whole: Recording, entry: Entry, channels: int) -> Recording:
    name = entry.name if entry.name and _is_relative_path(entry.name) else None
    if entry.channel is not None and channels > 2:
        raise CodecError(f"One of the {channels} channels of {whole.path} cannot be read alone. Save it as a file.")
    if entry.channel is not None and entry.channel >= channels:
        raise CodecError(f"{whole.path} has no channel {entry.channel}. The first is 0.")
    channel = entry.channel if channels == 2 else None
    if entry.start is not None or channel is not None:
        unit = whole.sample_rate if entry.times and entry.times.start and not entry.times.start.per_second else 1
        start, seconds = (entry.start or 0) / unit, entry.seconds and entry.seconds / unit
        if math.isnan(start + (seconds or 0)):
            raise CodecError("Its start or its end is missing, or is not a time in seconds.")
        segment = segment_of(
            whole, start, seconds, name=name, text=entry.text, channel=channel, columns_json=entry.columns_json
        )
        if segment.frames < whole.frames or channel is not None:
            return segment
    return replace(whole, name=name or whole.name, text=entry.text, columns_json=entry.columns_json)


def _drop_times(source: Path, files: Sequence[Recording], by_path: dict[str, list[Entry]], first_fault: str) -> None:
    """Make the entries ask for whole files, if their times are no numbers or tell where the files were cut from."""
    parts = [entry for whole in files for entry in by_path[whole.path] if _is_a_part(entry, whole)]
    if 2 * len(parts) > len(files) and (times := parts[0].times):
        names = " and ".join(column.heading for column in (times.start, times.end or times.duration) if column)
        raise CodecError(
            f"Most times under {names} in {source} do not fit their files. {first_fault} If they are not seconds, "
            "add `_ms` or `_samples` to their headings. To read the files whole, give these columns other names."
        )
    warn(f"Most times in {source} are not seconds within their files, so the files are read whole. {first_fault}")
    for path, (first, *others) in by_path.items():
        by_path[path] = [Entry(first.number, path) if others else replace(first, start=None)]


def _is_a_part(entry: Entry, whole: Recording) -> bool:
    """Whether the entry's duration is a number that differs from its file's, in every unit that it might have."""
    if entry.start is None or entry.seconds is None or math.isnan(entry.start + entry.seconds):
        return False
    return all(abs(entry.seconds / unit - whole.seconds) > TOLERANCE_SECONDS for unit in (1, 1000, whole.sample_rate))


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


def warn(message: str) -> None:
    """Tell the user of a loss that leaves the audio usable."""
    warnings.warn(message, CodecWarning, stacklevel=2)
