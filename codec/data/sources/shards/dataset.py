"""A WebDataset, parquet or Arrow shard, or a folder of them, optionally followed by `@SPLIT`."""

import itertools
import os
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from codec.audio.decoders import is_audio_name
from codec.data import index_cache, unpacking
from codec.data.corpus import Corpus, Recording
from codec.data.members import Member, Scan, ShardRecording
from codec.data.sources import walking
from codec.data.sources.lists import pairing
from codec.data.sources.lists.entries import Entry, to_corpus
from codec.data.sources.lists.fields import entry_of, text_of
from codec.data.sources.request import Request
from codec.data.sources.shards import arrow, parquet, splits, webdataset
from codec.errors import CodecError, CodecWarning

_CACHE_NAME = "shards-5"
"""The number is the version of what `Scan` stores in the index cache."""
_NUMBERED = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<total>\d{5})[^/\\]*")
_MAX_NAME_BYTES = 255


class Format(Protocol):
    """What the module of a shard format offers."""

    @property
    def SUFFIXES(self) -> tuple[str, ...]: ...

    def has_signature(self, path: str) -> bool:
        """Whether the file starts as this format does, whatever its name."""

    def scan(self, path: str, member_done: Callable[[], None]) -> Scan:
        """What the shard holds."""

    def unpack(self, path: str, stream: str, members: Sequence[Member]) -> unpacking.Contents:
        """The bytes of the members of one compressed stream."""


_FORMATS: list[Format] = [webdataset, parquet, arrow]


def is_shard_name(path: str) -> bool:
    return any(path.lower().endswith(kind.SUFFIXES) for kind in _FORMATS) and not arrow.is_cache(path)


def recognises(path: Path) -> bool:
    """A folder that also holds audio files is read as any folder, unless a split is named."""
    path, split = _without_split(path)
    if path.is_file():
        return not split and _format_of(str(path)) is not None
    has_shards = False
    for name in walking.files_in(path):
        if (is_audio_name(name) and not split) or os.path.basename(name) == "features.json":  # That marks TFDS.
            return False
        has_shards = has_shards or is_shard_name(name)
    return has_shards


def index(path: Path, request: Request) -> Corpus:
    path, split = _without_split(path)
    left_out: list[str] = []
    shards = [str(path)]
    if path.is_dir():
        names = filter(is_shard_name, walking.files_in(path, left_out.append, request.progress))
        shards = _of_split(path, names, split, request)
    found = _read(path, shards, split, request, no_audio=left_out.append)
    left_out += found.left_out
    if len(shards) == 1 and not found.recordings:
        raise CodecError(left_out[0] if left_out else f"{shards[0]} has no rows.")
    return Corpus(found.recordings, left_out)


def joined_with(files: Sequence[Recording], folder: Path, shards: Iterable[str], request: Request) -> Corpus:
    """A folder's audio `files`, and the recordings of the `shards` among them.

    A shard that holds only those files, as an archive does beside what was unpacked from it, adds only transcripts.
    """
    others: list[str] = []
    try:
        found = _read(folder, _of_split(folder, shards, "", request), "", request, no_audio=others.append)
    except CodecError as error:
        if request.ask_split or isinstance(error, pairing.Ambiguity):
            raise
        _warn(f"Only the audio files in {folder} are read, and none of its shards. {error}")
        return Corpus(files, [])
    if others:
        _warn(f"Passed over {len(others):,} of the archives and tables in {folder}. The first: {others[0]}")
    loose = {item.identity for item in files}
    with_more = {item.path for item in found.recordings if item.whole_identity not in loose}
    copies = {item.identity: item for item in found.recordings if item.path not in with_more}
    joined = list(files)
    for place, item in enumerate(joined):
        if item.text is None and (copy := copies.get(item.identity)):
            joined[place] = replace(item, text=copy.text, columns_json=item.columns_json or copy.columns_json)
    return Corpus(joined + [item for item in found.recordings if item.path in with_more], found.left_out)


def _of_split(folder: Path, shards: Iterable[str], split: str, request: Request) -> list[str]:
    names = sorted(os.path.relpath(shard, folder) for shard in shards)
    chosen = [os.path.join(folder, name) for name in splits.chosen(folder, names, split, request.ask_split)]
    _warn_of_missing(chosen)
    return chosen


def _read(path: Path, shards: list[str], split: str, request: Request, no_audio: Callable[[str], None]) -> Corpus:
    """The recordings of these shards of the source `path`. `no_audio` is told of each shard that has none."""
    root, progress = path if path.is_dir() else path.parent, request.progress
    left_out: list[str] = []
    # Taken before the shards are read, so that one that changes meanwhile is not trusted.
    modified = {shard: os.stat(shard).st_mtime_ns if os.path.exists(shard) else 0 for shard in shards}
    probe = partial(_scan, lambda: progress(0, 0))
    scans = index_cache.probe_all(path / _CACHE_NAME / split, shards, probe, progress)
    recordings: list[Recording] = []
    named_files: list[Entry] = []
    remarks: list[str] = []
    for shard, stored in zip(shards, scans, strict=True):
        if isinstance(stored, str):
            left_out.append(stored)
            continue
        scan = Scan(*stored)
        if scan.doubts and not request.audio_only:
            raise pairing.Ambiguity(shard, scan.doubts)
        members = [Member(*fields) for fields in scan.members]
        recordings += _recordings(shard, Path(shard).relative_to(root).as_posix(), members, modified[shard])
        for row, name, cells in scan.files:
            named_files.append(entry_of(shard, row, _locate(name, shard, root), text_of(cells), cells))
        if scan.no_audio:
            no_audio(scan.no_audio)
        left_out += scan.left_out
        remarks += scan.warnings
    if named_files:
        found = to_corpus(path, named_files, [str(root)], progress, times_in_doubt=True, is_all=not recordings)
        recordings += found.recordings
        left_out += found.left_out
    if path.is_dir() and (cuts := next(path.glob("cuts.*.jsonl*"), None)):
        _warn(f"{path} is read as plain shards, without the transcripts in Lhotse Shar's cuts, such as {cuts.name}.")
    if remarks:
        _warn(remarks[0] + (f" The same goes for {len(remarks) - 1:,} more." if len(remarks) > 1 else ""))
    return Corpus(recordings, left_out)


def _warn(message: str) -> None:
    warnings.warn(message, CodecWarning, stacklevel=3)


def _without_split(path: Path) -> tuple[Path, str]:
    if path.exists() or "@" not in path.name:
        return path, ""
    name, _, split = str(path).rpartition("@")
    return Path(name), split


def _format_of(path: str) -> Format | None:
    by_name = (kind for kind in _FORMATS if path.lower().endswith(kind.SUFFIXES))
    return next(itertools.chain(by_name, (kind for kind in _FORMATS if kind.has_signature(path))), None)


def _warn_of_missing(shards: Sequence[str]) -> None:
    """Names such as train-00003-of-00064.parquet show when a download is not complete."""
    numbers = defaultdict(set)
    for match in filter(None, map(_NUMBERED.fullmatch, shards)):
        numbers[match["stem"], int(match["total"])].add(match["number"])
    for (stem, total), present in numbers.items():
        if len(present) < total:
            _warn(f"Only {len(present):,} of the {total:,} shards {stem}-*-of-{total:05} are there.")


def _scan(member_done: Callable[[], None], shard: str) -> Any:
    with open(shard, "rb") as file:
        if file.read(24) == b"version https://git-lfs.":
            raise CodecError(f"{shard} is only a Git LFS pointer. Fetch its content with `git lfs pull`.")
    return (_format_of(shard) or webdataset).scan(shard, member_done)


def _locate(name: str, shard: str, root: Path) -> str:
    """Where the file that a shard names is: beside the shard, in the folder above it, or in the source's folder."""
    folders = [os.path.dirname(shard), os.path.join(os.path.dirname(shard), os.pardir), str(root)]
    paths = [os.path.abspath(os.path.join(start, name)) for start in folders]
    return next(filter(os.path.exists, paths), paths[0])


def _recordings(shard: str, shard_name: str, members: Sequence[Member], modified: int) -> Iterator[Recording]:
    packs = _packs(shard, members)
    for member, name in zip(members, _distinct_names(members), strict=True):
        yield ShardRecording(
            name=f"{shard_name}/{name}",
            path=shard,
            sample_rate=member.sample_rate,
            frames=member.frames,
            identity=member.identity,
            text=member.text,
            columns_json=member.columns_json,
            member=name,
            place=member.place,
            size=member.size,
            pack=packs.get((member.stream, member.place)),
            modified=modified,
        )


def _distinct_names(members: Sequence[Member]) -> Iterator[str]:
    """A name of its own for each member. `codec tokenize` makes it a path, which must stay in its folder."""
    taken: set[str] = set()
    repeats: dict[str, int] = defaultdict(lambda: 1)
    for member in members:
        *folders, last = re.split(r"[/\\\0]", member.name)
        folders = [os.fsdecode(os.fsencode(part)[:_MAX_NAME_BYTES]) for part in folders]
        name = plain = "/".join(part for part in [*folders, last] if part not in ("", ".", "..")) or "audio"
        while name in taken:
            repeats[plain] += 1
            name = f"{plain}~{repeats[plain]}"
        taken.add(name)
        yield name


def _packs(shard: str, members: Sequence[Member]) -> dict[tuple[str | None, int], unpacking.Pack]:
    """The pack of each compressed member, by its stream and place."""
    streams: dict[str, dict[int, Member]] = defaultdict(dict)
    for member in members:
        if member.stream is not None:
            streams[member.stream][member.place] = member
    packs: dict[tuple[str | None, int], unpacking.Pack] = {}
    shard_bytes = 0
    for name, by_place in streams.items():
        ordered = list(by_place.values())
        stream = partial((_format_of(shard) or webdataset).unpack, shard, name, ordered)
        stretches = defaultdict(list)
        for member in ordered:
            stretches[shard_bytes // unpacking.STRETCH_BYTES].append(member)
            shard_bytes += member.size
        cost = 0
        for stretch, held in stretches.items():
            cost += sum(member.size for member in held)
            places = range(held[0].place, held[-1].place + 1)
            pack = unpacking.Pack(stream, places, stretch, cost, is_last=held[-1] is ordered[-1])
            packs |= {(name, member.place): pack for member in held}
    return packs
