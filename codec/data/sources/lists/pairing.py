"""Pairing the recordings of a folder or a tar with their transcripts, by each recording's id."""

import codecs
import itertools
import json
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from codec.audio.decoders import is_audio_name
from codec.data.sources.lists import fields, headings, id_table
from codec.data.sources.lists.entries import Entry, is_unicode
from codec.data.sources.lists.text import Line
from codec.errors import CodecError

_JSON_SUFFIXES = (".json", ".jsonl", ".jsonl.gz")
SUFFIXES = (".txt", ".text", ".lab", ".tsv", ".csv", *_JSON_SUFFIXES)
MAX_TEXT_BYTES = 1 << 24
_TEXT_ENDINGS = (".txt", ".text", ".original.txt", *(f".{key}.txt" for key in headings.TEXT), ".normalized.txt", ".lab")
_JSON_ENDINGS = (".json", ".metadata.json", ".meta.json")
_SAYS_TEXT = re.compile(r"trans(?![a-z])|transcript|text|(?<!\.)txt|prompt|sentence", re.IGNORECASE)
_TIMED = re.compile(r"\s*(0\s+\d{4,}\s|\d+\.\d+\s+\d+\.\d+\s|(\d+\s+)?[\d:.,]+ --> )")
"""How labels and subtitles start: with times in samples, in seconds, or as in SRT."""
_LAST_PART = re.compile(r"(\.[^.]+|[_-](mic|ch|channel)\d+)$", re.IGNORECASE)
_SAME_LENGTH_SECONDS = 0.1
_METADATA, _STATED, _LIKELY, _STRAY = 3, 2, 1, 0
"""How much a text file counts: a file `metadata.*`; one that is known to hold transcripts; one that often does; and
one such as `notes.txt`, whose text is not used."""


class _Claim(NamedTuple):
    """What one text file says of one recording."""

    weight: tuple[int, int, int]
    """The length of the id by which it was found, how much its file counts, and how near the two lie."""
    source: str
    entry: Entry


class Pairing:
    """Is given the text files, and then tells each recording's transcript. All paths are relative, with slashes.

    A recording's id is its name, with or without its suffix, and without a last part such as `_mic1` or `.left`.
    """

    def __init__(self, seconds: Mapping[str, float], numbered_parts: bool = False) -> None:
        """`seconds` has each recording's length. With `numbered_parts`, `a.1.flac` is of `a`, as in WebDataset."""
        self._seconds = seconds
        self._usual_length = Counter(seconds.values()).most_common(1)[0][0] if seconds else 0
        self.ids: dict[str, list[str]] = {}
        for path in seconds:
            for name in _ids_of(posixpath.basename(path), numbered_parts):
                self.ids.setdefault(name, []).append(path)
        folders = set(map(posixpath.dirname, seconds))
        self._above_audio = {above for folder in folders for above, _ in _cuts(folder)}
        self._places: dict[str, dict[tuple[str, str | None], list[str]]] = {}
        self._claims: dict[str, list[_Claim]] = defaultdict(list)
        self._faults: list[str] = []
        self._strays: dict[str, str] = {}
        """Each stray file that names a recording without a transcript, and the first such recording."""
        self.doubts: list[str] = []
        """A message for each that is ambiguous."""

    def read(
        self,
        paths: Iterable[str],
        content_of: Callable[[str], bytes],
        lines_of: Callable[[str], Iterable[Line]],
        entries_of: Callable[[str], Iterable[Entry | str] | None],
    ) -> None:
        """Take in the text files. `entries_of` reads one that is a list of paths, and gives None for any other."""
        own: dict[tuple[str, str, bool], tuple[int, str]] = {}
        tables = []
        for path in sorted(paths):
            if (named := self._named_after(posixpath.basename(path))) is None:
                tables.append(path)
                continue
            name, place = named
            key = posixpath.dirname(path), name, path.lower().endswith(".json")
            own[key] = min(own.get(key, (place, path)), (place, path))
        for (_, name, is_json), (_, path) in own.items():
            try:
                entry = _own_entry(path, name, content_of(path), is_json)
            except CodecError as error:
                self._faults.append(str(error))
                continue
            self._add(path, self._rank_of_own(path, is_json), entry, is_own=True)
        for path in tables:
            try:
                self._read_table(path, lines_of, entries_of(path))
            except CodecError as error:
                self._faults.append(str(error))

    def described(self, path: str) -> tuple[str | None, str]:
        """The recording's transcript, and its `columns_json`."""
        claims = sorted(self._claims.pop(path, ()), key=lambda claim: claim.weight, reverse=True)
        columns = [claim.entry.columns_json for claim in claims if claim.entry.columns_json]
        if len(set(columns)) > 1:
            columns = [json.dumps({key: value for part in columns[::-1] for key, value in json.loads(part).items()})]
        with_text = [claim for claim in claims if claim.entry.text is not None]
        if with_text and all(claim.weight[1] == _STRAY for claim in with_text):
            self._strays.setdefault(with_text[0].source, path)
        with_text = [claim for claim in with_text if claim.weight[1] > _STRAY]
        for best, other in itertools.product(with_text[:1], with_text[1:]):
            if other.weight == best.weight and _letters(best).isdisjoint(_letters(other)):
                self.doubts.append(
                    f"{path} has transcripts that differ, in {' and '.join(sorted({best.source, other.source}))}. "
                    "Remove one, or give a list of the recordings as the source."
                )
                return None, ""
        return with_text[0].entry.text if with_text else None, columns[0] if columns else ""

    def faults(self) -> list[str]:
        """A reason for each text that is not used, once the recordings are `described`."""
        return self._faults + [
            f"{source} has text for {path}, but nothing says that it is a transcript. If it is, put `transcript` in "
            "the name of that table or folder."
            for source, path in self._strays.items()
        ]

    def _rank_of_own(self, path: str, is_json: bool) -> int:
        if is_json or path.lower().endswith(".lab"):
            return _LIKELY
        folder = posixpath.dirname(path)
        return _STATED if folder in self._above_audio or _SAYS_TEXT.search(folder) else _STRAY

    def _named_after(self, file: str) -> tuple[str, int] | None:
        """The id that a text file is named after, and the place of its ending in the order of preference."""
        lower = file.lower()
        for place, ending in enumerate(_TEXT_ENDINGS + _JSON_ENDINGS):
            if lower.endswith(ending) and file[: -len(ending)] in self.ids:
                return file[: -len(ending)], place
        return None

    def _read_table(
        self, path: str, lines_of: Callable[[str], Iterable[Line]], listed: Iterable[Entry | str] | None
    ) -> None:
        name = posixpath.basename(path).lower()
        is_trusted = _SAYS_TEXT.search(name) is not None
        if not (is_trusted or name.endswith(_JSON_SUFFIXES) or _has_bars_or_heading(lines_of(path))):
            rank = _STRAY
        elif name.startswith("metadata."):
            rank, is_trusted = _METADATA, True
        else:
            rank = _STATED if is_trusted or listed is not None else _LIKELY
        if listed is None:
            listed = id_table.entries(path, lines_of(path), self.ids, is_trusted)
        faults, has_texts = [], False
        for entry in listed:
            if isinstance(entry, str):
                faults.append(entry)
                continue
            has_texts = has_texts or entry.text is not None
            if fault := self._add(path, rank, entry):
                faults.append(f"Entry {entry.number} of {path} {fault}.")
        if has_texts and rank > _LIKELY:
            self._faults += faults

    def _add(self, source: str, rank: int, entry: Entry, is_own: bool = False) -> str:
        """Give the entry to the recordings that it is of. Returns what keeps it from that, or "".

        A file that `is_own`, being named after the id, reaches down one folder. From higher up, the name is chance.
        """
        if not is_unicode(entry.text or ""):
            return "is not UTF-8"
        stated_folder, name = posixpath.split(entry.file.replace("\\", "/"))
        if name not in self.ids and is_audio_name(name):  # The files have been converted since.
            name = posixpath.splitext(name)[0]
        folder = posixpath.normpath(posixpath.join(posixpath.dirname(source), stated_folder))
        paths, nearness = self._nearest(name, "" if folder == "." else folder, only_beside=bool(stated_folder))
        if is_own and posixpath.dirname(source) in self._above_audio:
            paths = [path for path in paths if path.count("/") <= source.count("/") + 1]
        if not paths:
            return f"is of {entry.file}, which is not among the recordings"
        if entry.start is not None and not self._covers(entry, paths[0]):
            return "is a segment. For segments, give the list as the source"
        if other := next((path for path in paths if not self._may_share_text(paths[0], path)), None):
            if entry.text is not None and rank > _STRAY:
                self.doubts.append(
                    f"The transcript for {name} in {source} may be of {paths[0]} or of {other}. Move it into its "
                    "recording's folder, or give a list of the recordings as the source."
                )
            return ""
        for path in paths:
            length = min(len(name), len(posixpath.splitext(posixpath.basename(path))[0]))
            self._claims[path].append(_Claim((length, rank, nearness), source, entry))
        return ""

    def _covers(self, entry: Entry, path: str) -> bool:
        """Whether an entry with times is as long as the recording, which has then been cut to them."""
        if entry.seconds is None:
            return entry.start == 0
        return abs(entry.seconds - self._seconds[path]) <= _SAME_LENGTH_SECONDS

    def _nearest(self, name: str, folder: str, only_beside: bool) -> tuple[list[str], int]:
        """The recordings with this id that a text in `folder` is meant for, and how many folders lead to both.

        They lie beside it, or else below it. If the folder has no audio at all, they lie where one folder of its path
        is replaced by others, as `wav/anna` does for `txt/anna`.
        """
        having = self.ids.get(name, [])
        places = self._places.get(name) or _by_place(having)
        if len(having) > 2:
            self._places[name] = places
        wanted: list[tuple[str, str | None]] = [(folder, None)]
        if not only_beside:
            wanted.append((folder, ""))
        if not only_beside and folder not in self._above_audio:
            for above, rest in reversed(list(_cuts(folder))):
                wanted += [(above, rest), (above, rest.partition("/")[2])]
        if (found := next((place for place in wanted if place in places), None)) is None:
            return [], 0
        return places[found], found[0].count("/") + bool(found[0])

    def _may_share_text(self, first: str, second: str) -> bool:
        """Whether two recordings with one id are versions of one utterance, such as a clean and a noisy one."""
        if posixpath.dirname(first) == posixpath.dirname(second):
            return True
        is_telling = self._seconds[first] != self._usual_length
        differ_in_format = posixpath.splitext(first)[1] != posixpath.splitext(second)[1]
        is_as_long = abs(self._seconds[first] - self._seconds[second]) <= _SAME_LENGTH_SECONDS
        return is_as_long if differ_in_format else is_telling and self._seconds[first] == self._seconds[second]


def _has_bars_or_heading(lines: Iterable[Line]) -> bool:
    """Whether a table shows that it holds transcripts: as the `ID|text` of speech synthesis, or by a heading."""
    first = [line for _, line in itertools.islice(lines, 5)]
    words = {headings.spelled(word) for line in first for word in re.split(r"[\t,;|]", line)}
    return all(re.match(r"[^|]*\S\s*\|", line) for line in first) or not words.isdisjoint(headings.TEXT)


def _ids_of(file: str, numbered_parts: bool) -> Iterator[str]:
    yield file
    name = posixpath.splitext(file)[0]
    while name:
        yield name
        last = _LAST_PART.search(name)
        name = name[: last.start()] if last and (numbered_parts or not last[0][1:].isdigit()) else ""


def _cuts(folder: str) -> Iterator[tuple[str, str]]:
    """Each way to cut a folder's path in two, from ("", folder) to (folder, "")."""
    parts = folder.split("/") if folder else []
    return (("/".join(parts[:place]), "/".join(parts[place:])) for place in range(len(parts) + 1))


def _by_place(paths: Iterable[str]) -> dict[tuple[str, str | None], list[str]]:
    """The paths under each start and end of their folder's path, and under the whole of it with None."""
    places: dict[tuple[str, str | None], list[str]] = defaultdict(list)
    for path in paths:
        cuts = list(_cuts(posixpath.dirname(path)))
        places[cuts[-1][0], None].append(path)
        for number, (start, _) in enumerate(cuts):
            for _, end in cuts[number:]:
                places[start, end].append(path)
    return places


def _own_entry(path: str, name: str, content: bytes, is_json: bool) -> Entry:
    """What a file that is named after its recording says: its text without the last line end, or its JSON's keys."""
    if len(content) > MAX_TEXT_BYTES:
        raise CodecError(f"{path} is over {MAX_TEXT_BYTES:,} bytes.")
    try:
        is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        whole = content.decode("utf-16" if is_utf16 else "utf-8-sig")
        given = json.loads(whole) if is_json else None
    except (ValueError, RecursionError) as error:
        raise CodecError(f"{path} is not {'UTF-8 text' if isinstance(error, UnicodeError) else 'JSON'}.") from None
    if not is_json and _TIMED.match(whole):
        raise CodecError(f"{path} holds labels or subtitles with their times, and not a plain transcript.")
    if not is_json:
        return Entry(1, name, whole.removesuffix("\n").removesuffix("\r"))
    items = given.items() if isinstance(given, dict) else ()
    plain = {key: value for key, value in items if not isinstance(value, list | dict)}
    if not is_unicode((text := fields.text_of(plain)) or ""):
        raise CodecError(f"{path} is not UTF-8 text.")
    return Entry(1, name, text, columns_json=fields.columns_json(plain, fields.file_of(plain), text))


def _letters(claim: _Claim) -> set[str]:
    """Each version of the claim's text, without the case and the punctuation in which copies tend to differ."""
    return {re.sub(r"[\W_]", "", text.casefold()) for text in (claim.entry.text or "", *claim.entry.versions)}


def losses(source: object, faults: list[str]) -> str:
    """The warning for a `Pairing`'s faults."""
    return f"{len(faults):,} of the transcripts or their lists in {source} cannot be used. The first: {faults[0]}"


class Ambiguity(CodecError):
    """The error for a `Pairing`'s doubts."""

    def __init__(self, source: object, doubts: Sequence[str]) -> None:
        more = f" The same goes for {len(doubts) - 1:,} more." if len(doubts) > 1 else ""
        super().__init__(f"In {source}: {doubts[0]}{more}")
