"""A Kaldi data folder: `wav.scp`, and optionally `segments`, `text` and `utt2spk`."""

import math
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from codec.data.corpus import Corpus
from codec.data.sources import walking
from codec.data.sources.lists import cells
from codec.data.sources.lists.entries import Entry, to_corpus, warn
from codec.data.sources.lists.fields import columns_json
from codec.data.sources.lists.paths import child, roots_of
from codec.data.sources.lists.text import lines_of
from codec.data.sources.request import Request
from codec.errors import CodecError

_TO_THE_END = -1
_ID_AND_REST = re.compile(r"[ \t]*([^ \t]+)[ \t]*(.*)")


def _spellings(name: str) -> tuple[str, ...]:
    return name, f"{name}.gz", f"{name}.txt"


def recognises(path: Path) -> bool:
    if path.is_dir():
        return child(path, *_spellings("wav.scp")) is not None
    name = path.name.lower()
    is_in_data_folder = name in ("segments", "text") and recognises(path.parent)
    return path.is_file() and (name.endswith(".scp") or name in _spellings("wav.scp") or is_in_data_folder)


def index(path: Path, request: Request) -> Corpus:
    data = path if path.is_dir() else path.parent
    scp, segments, text = (child(data, *_spellings(name)) for name in ("wav.scp", "segments", "text"))
    if scp is None or (path.is_file() and path not in (scp, segments, text)):
        scp, segments, text = path, None, None  # Another `.scp` file is a list of its own.
    files = _files(scp)
    listed = _segments(segments, files) if segments else iter(files.values())
    if text and text.is_file():
        listed = _with_transcripts(listed, text)
    if scp.name.lower() in _spellings("wav.scp") and (speakers := child(data, "utt2spk")):
        listed = _with_speakers(listed, speakers)
    found = to_corpus(segments or scp, listed, roots_of(scp), request.progress)
    if path.is_dir() and (missed := walking.audio_missed_by(found, path, request.progress)):
        warn(
            f"{path} is read by its wav.scp, which passes over {len(missed):,} of its audio files, such as {missed[0]}."
        )
    return found


def _table(path: Path) -> Iterator[tuple[int, str, str]]:
    """Each line's number, its id and the rest of it."""
    for number, line in lines_of(path):
        if match := _ID_AND_REST.match(line):
            yield number, match[1], match[2].rstrip(" \t")


def _files(scp: Path) -> dict[str, Entry | str]:
    """For each recording's id, its entry or the reason why it cannot be used."""
    files: dict[str, Entry | str] = {}
    for number, name, rest in _table(scp):
        entry: Entry | str = Entry(number, file := cells.value(rest), name=name)
        if file.endswith("|"):
            entry = (
                f"Entry {number} of {scp} is a command, and commands are never run. Write its audio to a file, and "
                "list that. FLAC, MP3 and SPHERE files can be listed as they are."
            )
        elif re.search(r"\.ark:\d+(\[.*\])?$", file):
            entry = f"Entry {number} of {scp} is inside a Kaldi archive. Write its audio to a file, and list that."
        elif not file:
            entry = f"Entry {number} of {scp} needs an id and a path."
        earlier = files.setdefault(name, entry)
        if earlier is not entry and not (isinstance(earlier, Entry) and earlier.file == file):
            raise CodecError(f"Entry {number} of {scp} uses the id {name} again. Give each recording its own.")
    return files


def _segments(path: Path, files: dict[str, Entry | str]) -> Iterator[Entry | str]:
    for number, line in lines_of(path):
        fields = line.split()
        if len(fields) not in (4, 5) or not all(re.fullmatch("[0-9]{1,3}", channel) for channel in fields[4:]):
            yield f"Entry {number} of {path} must be an id, a recording's id, a start, an end and perhaps a channel."
            continue
        name, recording, *times = fields[:4]
        whole = files.get(recording, f"Entry {number} of {path} is of {recording}, which wav.scp does not list.")
        if isinstance(whole, str):
            yield whole
            continue
        start, end = (math.nan if time is None else time for time in map(cells.seconds, times))
        channel = int(fields[4]) if fields[4:] else None
        yield Entry(number, whole.file, None, start, None if end == _TO_THE_END else end - start, name, channel)


def _with_speakers(listed: Iterator[Entry | str], path: Path) -> Iterator[Entry | str]:
    columns = {name: sys.intern(columns_json({"speaker": speaker})) for _, name, speaker in _table(path)}
    for entry in listed:
        if isinstance(entry, Entry) and entry.name:
            entry.columns_json = columns.get(entry.name, "")
        yield entry


def _with_transcripts(listed: Iterator[Entry | str], path: Path) -> Iterator[Entry | str]:
    transcripts: dict[str, str | None] = {}
    for _, name, rest in _table(path):
        transcripts[name] = rest if transcripts.get(name, rest) == rest else None
    unused, lacking, left_out = set(transcripts), [], 0
    for entry in listed:
        if isinstance(entry, Entry) and entry.name:
            entry.text = transcripts.get(entry.name)
            unused.discard(entry.name)
            if entry.text is None:
                lacking.append(entry.name)
        else:
            left_out += 1
        yield entry
    if lacking:
        warn(f"{path} has no transcript, or two that differ, for {len(lacking):,} of the ids, such as {lacking[0]}.")
    if len(unused) > left_out:
        warn(f"{path} has transcripts for {len(unused):,} ids that have no audio, such as {min(unused)}.")
