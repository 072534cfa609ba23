"""A Kaldi data folder: `wav.scp`, and optionally `segments`, `text` and `utt2spk`."""

import math
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from codec.data.corpus import Corpus
from codec.data.sources import walking
from codec.data.sources.lists import fields, table
from codec.data.sources.lists.entries import Entry, to_corpus, warn
from codec.data.sources.lists.paths import child, roots_of
from codec.data.sources.lists.text import lines_of
from codec.data.sources.request import Request
from codec.errors import CodecError

_TO_THE_END = -1


def recognises(path: Path) -> bool:
    name = path.name.lower()
    if path.is_dir():
        return _part(path, "wav.scp") is not None
    is_part = name in ("wav.scp.gz", "wav.scp.txt", "segments", "text") and recognises(path.parent)
    return path.is_file() and (name.endswith(".scp") or is_part)


def index(path: Path, request: Request) -> Corpus:
    folder = path if path.is_dir() else path.parent
    scp, segments, text, speakers = (_part(folder, name) for name in ("wav.scp", "segments", "text", "utt2spk"))
    if scp is None or path not in (folder, scp, segments, text):  # Another `.scp` file is a list of its own.
        scp, segments, text, speakers = path, None, None, None
    files = _files(scp)
    listed = _segments(segments, files) if segments else iter(files.values())
    if text and text.is_file():
        listed = _with_transcripts(listed, text)
    if speakers:
        listed = _with_speakers(listed, speakers)
    found = to_corpus(segments or scp, listed, roots_of(scp), request.progress)
    if path.is_dir() and (missed := walking.audio_missed_by(found, path, request.progress)):
        warn(f"The wav.scp of {path} passes over {len(missed):,} of its audio files, such as {missed[0]}.")
    return found


def _part(folder: Path, name: str) -> Path | None:
    return child(folder, name, f"{name}.gz", f"{name}.txt")


def _files(scp: Path) -> dict[str, Entry | str]:
    """For each recording's id, its entry or the reason why it cannot be used."""
    files: dict[str, Entry | str] = {}
    for number, line in lines_of(scp):
        name, file = table.split(line, " ")
        entry: Entry | str = Entry(number, file := table.value(file), name=name)
        if file.endswith("|") or re.search(r"\.ark:\d+(\[.*\])?$", file):
            fault = "is a command, and commands are never run" if file.endswith("|") else "is inside a Kaldi archive"
            entry = f"Entry {number} of {scp} {fault}. List a file of its audio instead: FLAC, MP3 and SPHERE will do."
        elif not file:
            entry = f"Entry {number} of {scp} needs an id and a path."
        earlier = files.setdefault(name, entry)
        if earlier is not entry and not (isinstance(earlier, Entry) and earlier.file == file):
            raise CodecError(f"Entry {number} of {scp} uses the id {name} again. Give each recording its own.")
    return files


def _segments(path: Path, files: dict[str, Entry | str]) -> Iterator[Entry | str]:
    for number, line in lines_of(path):
        cells = line.split()
        if len(cells) not in (4, 5) or not all(re.fullmatch("[0-9]{1,3}", channel) for channel in cells[4:]):
            yield f"Entry {number} of {path} must be an id, a recording's id, a start, an end and perhaps a channel."
            continue
        whole = files.get(cells[1], f"Entry {number} of {path} is of {cells[1]}, which wav.scp does not list.")
        if isinstance(whole, str):
            yield whole
            continue
        start, end = (math.nan if time is None else time for time in map(fields.seconds_of, cells[2:4]))
        channel = int(cells[4]) if cells[4:] else None
        yield Entry(number, whole.file, None, start, None if end == _TO_THE_END else end - start, cells[0], channel)


def _with_speakers(listed: Iterator[Entry | str], path: Path) -> Iterator[Entry | str]:
    rows = (table.split(line, " ") for _, line in lines_of(path))
    columns = {name: sys.intern(fields.columns_json({"speaker": speaker})) for name, speaker in rows}
    for entry in listed:
        if isinstance(entry, Entry) and entry.name:
            entry.columns_json = columns.get(entry.name, "")
        yield entry


def _with_transcripts(listed: Iterator[Entry | str], path: Path) -> Iterator[Entry | str]:
    transcripts: dict[str, str | None] = {}
    for name, text in (table.split(line, " ") for _, line in lines_of(path)):
        transcripts[name] = text if transcripts.get(name, text) == text else None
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
