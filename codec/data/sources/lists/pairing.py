"""Pairing the recordings of a folder or a tar with their transcripts, by each recording's id."""

import functools
import itertools
import json
import posixpath
import re
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from codec.audio.decoders import audio_stem
from codec.data.sources.lists import fields, headings, table
from codec.data.sources.lists.entries import Entry
from codec.data.sources.lists.text import UTF16_MARKS, Line, parsed
from codec.errors import CodecError

_JSON_SUFFIXES = (".json", ".jsonl", ".jsonl.gz")
SUFFIXES = (".txt", ".text", ".lab", ".tsv", ".csv", *_JSON_SUFFIXES)
MAX_TEXT_BYTES = 1 << 24
_ENDINGS = (
    ".txt", ".text", ".original.txt", *(f".{key}.txt" for key in headings.TEXT), ".normalized.txt",
    ".json", ".metadata.json", ".meta.json", ".lab",
)  # fmt: skip
"""What may follow the id in the name of a recording's own file, the best first."""
_SAYS_TEXT = re.compile(r"trans(?![a-z])|transcript|text|(?<!\.)txt|prompt|sentence", re.IGNORECASE)
_TIMED = re.compile(r"\s*(0\s+\d{4,}\s|\d+\.\d+\s+\d+\.\d+\s|(\d+\s+)?[\d:.,]+ --> )")
"""How labels and subtitles start: with times in samples, in seconds, or as in SRT."""
_LAST_PART = re.compile(r"(\.[^.]+|[_-](mic|ch|channel)\d+)$", re.IGNORECASE)
_SAME_LENGTH_SECONDS = 0.1
_METADATA, _STATED, _LIKELY, _STRAY = 3, 2, 1, 0
"""How much a text file counts: a file `metadata.*`; one that is known to hold transcripts; one that often does; and
one such as `notes.txt`, whose text is not used."""


class _Claim(NamedTuple):
    """What one text file says of one recording. Claims count by their first three fields, in that order."""

    id_length: int
    rank: int
    nearness: int
    source: str
    entry: Entry


class Pairing:
    """Is given the text files, and then tells each recording's transcript. All paths are relative, with slashes.

    A recording's id is its name, with or without its suffix, and without a last part such as `_mic1` or `.left`.
    """

    def __init__(self, seconds: Mapping[str, float], numbered_parts: bool = False) -> None:
        """`seconds` has each recording's length. With `numbered_parts`, `a.1.flac` is of `a`, as in WebDataset."""
        self._seconds, self._usual_length = seconds, statistics.mode(seconds.values() or [0])
        self._by_id: dict[str, dict[str, list[str]]] = defaultdict(dict)
        """The recordings that have each id without a suffix, by their folder."""
        self._files = set(map(posixpath.basename, seconds))
        for path in seconds:
            folder, file = posixpath.split(path)
            for name in _ids_of(file, numbered_parts):
                self._by_id[name].setdefault(sys.intern(folder), []).append(path)
        self._starting, self._ending = defaultdict(set), defaultdict(set)
        """The folders of recordings, by each start and by each end of their paths."""
        for folder in set(map(posixpath.dirname, seconds)):
            for start, end in _cuts(folder):
                self._starting[start].add(folder)
                self._ending[end].add(folder)
        self._claims: dict[str, list[_Claim]] = defaultdict(list)
        self._faults: list[str] = []
        self._strays: dict[str, str] = {}
        self.doubts: list[str] = []
        """A message for each transcript that is ambiguous."""

    def read(
        self,
        paths: Iterable[str],
        content_of: Callable[[str], bytes],
        lines_of: Callable[[str], Iterable[Line]],
        entries_of: Callable[[str], Iterable[Entry | str] | None],
    ) -> None:
        """Take in the text files. `entries_of` reads one that is a list of paths, and gives None for any other."""
        taken = set()
        for _, name, path in sorted(map(self._named_after, paths)):
            kind = posixpath.dirname(path), name, path.lower().endswith(".json")
            try:
                if not name:
                    self._read_table(path, lines_of, entries_of(path))
                elif kind not in taken:  # Of a recording's own files in a folder, the best text and JSON count.
                    taken.add(kind)
                    self._read_own(path, name, content_of(path))
            except CodecError as error:
                self._faults.append(str(error))

    def described(self, path: str) -> tuple[str | None, str]:
        """The recording's transcript, and its `columns_json`."""
        claims = sorted(self._claims.pop(path, ()), key=lambda claim: claim[:3], reverse=True)
        columns = [claim.entry.columns_json for claim in claims if claim.entry.columns_json] or [""]
        if len(set(columns)) > 1:
            columns = [json.dumps({key: value for part in columns[::-1] for key, value in json.loads(part).items()})]
        texts = [claim for claim in claims if claim.entry.text is not None]
        if texts and all(claim.rank == _STRAY for claim in texts):
            self._strays.setdefault(texts[0].source, path)
        texts = [claim for claim in texts if claim.rank > _STRAY]
        for other in texts[1:]:
            if other[:3] == texts[0][:3] and _letters(other.entry).isdisjoint(_letters(texts[0].entry)):
                self.doubts.append(
                    f"{path} has transcripts that differ, in {' and '.join(sorted({texts[0].source, other.source}))}. "
                    "Remove one, or give a list of the recordings as the source."
                )
                return None, ""
        return texts[0].entry.text if texts else None, columns[0]

    def faults(self) -> list[str]:
        """A reason for each text that is not used, once the recordings are `described`."""
        return self._faults + [
            f"{source} has text for {path}, but nothing says that it is a transcript. If it is, put `transcript` in "
            "the name of that table or folder."
            for source, path in self._strays.items()
        ]

    def _named_after(self, path: str) -> tuple[int, str, str]:
        """The place of a text file's ending in `_ENDINGS`, the id before it or "" if there is none, and its path."""
        file = posixpath.basename(path)
        for place, ending in enumerate(_ENDINGS):
            if file.lower().endswith(ending) and self._has_id(name := file[: -len(ending)]):
                return place, name, path
        return len(_ENDINGS), "", path

    def _has_id(self, name: str) -> bool:
        return name in self._by_id or name in self._files

    def _read_own(self, path: str, name: str, content: bytes) -> None:
        """A file that is named after its recording gives its text without the last line end, or its JSON's keys."""
        if len(content) > MAX_TEXT_BYTES:
            raise CodecError(f"{path} is over {MAX_TEXT_BYTES:,} bytes.")
        try:
            whole = content.decode("utf-16" if content.startswith(UTF16_MARKS) else "utf-8-sig")
        except UnicodeError:
            raise CodecError(f"{path} is not UTF-8 text.") from None
        entry = Entry(1, name, whole.removesuffix("\n").removesuffix("\r"))
        if path.lower().endswith(".json"):
            given = parsed(whole)
            items = given.items() if isinstance(given, dict) else ()
            plain = {key: value for key, value in items if not isinstance(value, list | dict)}
            entry.text = fields.text_of(plain)
            entry.columns_json = fields.columns_json(plain, fields.file_of(plain), entry.text)
            if given is None or entry.text_fault:
                raise CodecError(f"{path} is not JSON in UTF-8.")
        elif _TIMED.match(whole):
            raise CodecError(f"{path} holds labels or subtitles with their times, and not a plain transcript.")
        folder = posixpath.dirname(path)
        rank = _STATED if folder in self._starting or _SAYS_TEXT.search(folder) else _STRAY
        self._add(path, _LIKELY if path.lower().endswith((".json", ".lab")) else rank, entry, is_own=True)

    def _read_table(
        self, path: str, lines_of: Callable[[str], Iterable[Line]], listed: Iterable[Entry | str] | None
    ) -> None:
        name = posixpath.basename(path).lower()
        if not (_SAYS_TEXT.search(name) or name.endswith(_JSON_SUFFIXES) or _has_bars_or_heading(lines_of(path))):
            rank = _STRAY
        elif name.startswith("metadata."):
            rank = _METADATA
        else:
            rank = _STATED if _SAYS_TEXT.search(name) or listed is not None else _LIKELY
        if listed is None:
            listed = table.entries(path, lines_of(path), self._has_id, holds_transcripts=rank > _LIKELY)
        faults, has_texts = [], False
        for entry in listed:
            if isinstance(entry, str):
                faults.append(entry)
                continue
            has_texts = has_texts or entry.text is not None or entry.is_too_wide
            if fault := entry.text_fault or self._add(path, rank, entry):
                faults.append(f"Entry {entry.number} of {path} {fault}")
        if has_texts and rank > _LIKELY:
            self._faults += faults

    def _add(self, source: str, rank: int, entry: Entry, is_own: bool = False) -> str:
        """Give the entry to the recordings that it is of. Returns what keeps it from that, or ""."""
        stated_folder, file = posixpath.split(entry.file.replace("\\", "/"))
        folder = posixpath.normpath(posixpath.join(posixpath.dirname(source), stated_folder))
        paths, nearness = self._nearest(file, "" if folder == "." else folder, only_beside=bool(stated_folder))
        if is_own and posixpath.dirname(source) in self._starting:  # From more than one folder up, the name is chance.
            paths = [path for path in paths if path.count("/") <= source.count("/") + 1]
        if not paths:
            return f"is of {entry.file}, which is not among the recordings."
        if entry.start is not None and not _covers(entry, self._seconds[paths[0]]):
            return "is a segment. For segments, give the list as the source."
        other = next((path for path in paths if not self._are_versions(paths[0], path)), None)
        if other and entry.text is not None and rank > _STRAY:
            self.doubts.append(
                f"The transcript for {file} in {source} may be of {paths[0]} or of {other}. Move it into its "
                "recording's folder, or give a list of the recordings as the source."
            )
        for path in () if other else paths:
            self._claims[path].append(_Claim(len(audio_stem(file)), rank, nearness, source, entry))
        return ""

    def _nearest(self, file: str, folder: str, only_beside: bool) -> tuple[list[str], int]:
        """The recordings that a text in `folder` means by the name `file`, and how many folders lead to both.

        They lie beside it, or else below it. If the folder has no audio at all, they lie where one folder of its path
        is replaced by others, as `wav/anna` does for `txt/anna`.
        """
        having = self._by_id.get(audio_stem(file), {})
        places = [(start, end) for start, rest in _cuts(folder) for end in (rest, rest.partition("/")[2])]
        for start, end in places[:1] if only_beside or folder in self._starting else places:
            if only_beside or folder in having:
                found = having.get(folder, [])
            else:  # Many folders may have this id, or start so, or end so. The fewest are gone through.
                groups = sorted([having, self._starting.get(start, ()), self._ending.get(end, ())], key=len)
                held = sorted(place for place in groups[0] if place in groups[1] and place in groups[2])
                found = [path for place in held for path in having[place]]
            if file in self._files:  # Otherwise any suffix will do, since many people convert the files.
                found = [path for path in found if posixpath.basename(path) == file]
            if found:
                return found, start.count("/") + bool(start)
        return [], 0

    def _are_versions(self, first: str, second: str) -> bool:
        """Whether two recordings with one id are versions of one utterance, such as a clean and a noisy one."""
        if posixpath.dirname(first) == posixpath.dirname(second):
            return True
        if posixpath.splitext(first)[1] != posixpath.splitext(second)[1]:
            return abs(self._seconds[first] - self._seconds[second]) <= _SAME_LENGTH_SECONDS
        return self._seconds[first] == self._seconds[second] != self._usual_length


def _covers(entry: Entry, seconds: float) -> bool:
    """Whether an entry with times is as long as its recording, which has then been cut to them."""
    return entry.start == 0 if entry.seconds is None else abs(entry.seconds - seconds) <= _SAME_LENGTH_SECONDS


def _has_bars_or_heading(lines: Iterable[Line]) -> bool:
    """Whether a table shows that it holds transcripts: as the `ID|text` of speech synthesis, or by a heading."""
    first = [line for _, line in itertools.islice(lines, 5)]
    words = {headings.spelled(word) for line in first for word in re.split(r"[\t,;|]", line)}
    return all(re.match(r"[^|]*\S\s*\|", line) for line in first) or not words.isdisjoint(headings.TEXT)


def _ids_of(file: str, numbered_parts: bool) -> Iterator[str]:
    name = audio_stem(file)
    while name:
        yield name
        last = _LAST_PART.search(name)
        name = name[: last.start()] if last and (numbered_parts or not last[0][1:].isdigit()) else ""


@functools.lru_cache(1024)
def _cuts(folder: str) -> list[tuple[str, str]]:
    """Each way to cut a folder's path in two, from (folder, "") to ("", folder)."""
    parts = folder.split("/") if folder else []
    return [("/".join(parts[:place]), "/".join(parts[place:])) for place in range(len(parts), -1, -1)]


def _letters(entry: Entry) -> set[str]:
    """Each version of the entry's text, without the case and the punctuation in which copies tend to differ."""
    return {re.sub(r"[\W_]", "", text.casefold()) for text in (entry.text or "", *entry.cells)}


def losses(source: object, faults: list[str]) -> str:
    """The warning for a `Pairing`'s faults."""
    return f"{len(faults):,} of the transcripts or their lists in {source} cannot be used. The first: {faults[0]}"


class Ambiguity(CodecError):
    """The error for a `Pairing`'s doubts."""

    def __init__(self, source: object, doubts: Sequence[str]) -> None:
        more = f" The same goes for {len(doubts) - 1:,} more." if len(doubts) > 1 else ""
        super().__init__(f"In {source}: {doubts[0]}{more}")
