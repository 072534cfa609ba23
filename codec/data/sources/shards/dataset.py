"""A WebDataset, parquet or Arrow shard, or a folder of them, optionally followed by `@SPLIT`."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from types import ModuleType

from codec.audio.decoders import is_audio_name
from codec.data import index_cache
from codec.data.corpus import Corpus, Recording
from codec.data.members import ShardRecording
from codec.data.sources import walking
from codec.data.sources.lists import pairing
from codec.data.sources.lists.entries import to_corpus, warn
from codec.data.sources.lists.fields import entry_of, text_of
from codec.data.sources.request import Request
from codec.data.sources.shards import splits, webdataset
from codec.data.sources.shards.scanning import Member, Scan
from codec.data.unpacking import Stream
from codec.errors import CodecError

_TABLE_SUFFIXES = (".parquet", ".parq", ".pq", ".arrow")
_ARROW_CACHE = re.compile(r"cache-[0-9a-f]{16}.*\.arrow")
"""`Dataset.map` and `filter` leave such files, which repeat the dataset that they lie beside."""
_NUMBERED = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<total>\d{5})[^/\\]*")
_MAX_NAME_BYTES = 255


def is_shard_name(path: str) -> bool:
    has_suffix = path.lower().endswith(webdataset.SUFFIXES + _TABLE_SUFFIXES)
    return has_suffix and not _ARROW_CACHE.fullmatch(os.path.basename(path))


def recognises(path: Path) -> bool:
    """A folder that also holds audio files is read as any folder, unless a split is named."""
    path, split = splits.named_in(path)
    if path.is_file():
        return not split and (is_shard_name(str(path)) or _is_table(str(path)) or webdataset.is_tar(str(path)))
    has_shards = False
    for name in walking.files_in(path):
        if (is_audio_name(name) and not split) or os.path.basename(name) == "features.json":  # That marks TFDS.
            return False
        has_shards = has_shards or is_shard_name(name)
    return has_shards


def index(path: Path, request: Request) -> Corpus:
    path, split = splits.named_in(path)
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
        warn(f"Only the audio files in {folder} are read, and none of its shards. {error}")
        return Corpus(files, [])
    if others:
        warn(f"Passed over {len(others):,} of the archives and tables in {folder}. The first: {others[0]}")
    joined = list(files)
    loose = {item.identity for item in joined}
    with_more = {item.path for item in found.recordings if item.whole_identity not in loose}
    copies = {item.identity: item for item in found.recordings if item.path not in with_more}
    for place, item in enumerate(joined):
        if item.text is None and (copy := copies.get(item.identity)):
            joined[place] = replace(item, text=copy.text, columns_json=item.columns_json or copy.columns_json)
    return Corpus(joined + [item for item in found.recordings if item.path in with_more], found.left_out)


def _of_split(folder: Path, shards: Iterable[str], split: str, request: Request) -> list[str]:
    names = sorted(os.path.relpath(shard, folder) for shard in shards)
    chosen = [os.path.join(folder, name) for name in splits.chosen(folder, names, split, request.ask_split)]
    # Names such as train-00003-of-00064.parquet show when a download is not complete.
    numbered = {match.groups() for match in map(_NUMBERED.fullmatch, chosen) if match}
    for (stem, total), present in sorted(Counter((stem, int(total)) for stem, _, total in numbered).items()):
        if present < total:
            warn(f"Only {present:,} of the {total:,} shards {stem}-*-of-{total:05} are there.")
    return chosen


def _read(path: Path, shards: list[str], split: str, request: Request, no_audio: Callable[[str], None]) -> Corpus:
    """The recordings of these shards of the source `path`. `no_audio` is told of each shard that has none."""

    def scan_of(shard: str) -> tuple[int, Scan]:
        with open(shard, "rb") as file:
            if file.read(24) == b"version https://git-lfs.":
                raise CodecError(f"{shard} is only a Git LFS pointer. Fetch its content with `git lfs pull`.")
        # The time is taken first, so that a shard that changes meanwhile is not trusted.
        return os.stat(shard).st_mtime_ns, _format_of(shard).scan(shard, lambda: request.progress(0, 0))

    root = path if path.is_dir() else path.parent
    recordings: list[Recording] = []
    left_out, named_files, lost_texts = [], [], []
    scans = index_cache.probe_all(path / f"shards@{split}", shards, scan_of, request.progress)
    for shard, stored in zip(shards, scans, strict=True):
        modified, scan = (0, Scan([stored])) if isinstance(stored, str) else (stored[0], Scan(*stored[1]))
        if scan.doubts and not request.audio_only:
            raise pairing.Ambiguity(shard, scan.doubts)
        if scan.no_audio:
            no_audio(scan.no_audio)
        members = [Member(*fields) for fields in scan.found if not isinstance(fields, str)]
        recordings += _recordings(shard, Path(shard).relative_to(root).as_posix(), members, modified)
        left_out += [reason for reason in scan.found if isinstance(reason, str)]
        lost_texts += [pairing.losses(shard, list(scan.lost_texts))] if scan.lost_texts else []
        for row, name, cells in scan.files:
            named_files.append(entry_of(shard, row, _locate(name, shard, root), text_of(cells), cells))
    if named_files:
        found = to_corpus(path, named_files, [str(root)], request.progress, times_in_doubt=True, is_all=not recordings)
        recordings += found.recordings
        left_out += found.left_out
    if path.is_dir() and (cuts := next(path.glob("cuts.*.jsonl*"), None)):
        warn(f"{path} is read as plain shards, without the transcripts in Lhotse Shar's cuts, such as {cuts.name}.")
    if lost_texts:
        warn(lost_texts[0] + (f" The same goes for {len(lost_texts) - 1:,} more." if lost_texts[1:] else ""))
    return Corpus(recordings, left_out)


def _is_table(path: str) -> bool:
    with suppress(OSError), open(path, "rb") as file:
        if file.read(4) == b"PAR1":
            return True
    return path.lower().endswith(_TABLE_SUFFIXES)


def _format_of(shard: str) -> ModuleType:
    """The module that can `scan` the shard, and `unpack` its streams."""
    if not _is_table(shard):
        return webdataset
    from codec.data.sources.shards import columnar  # Other sources need not wait for pyarrow.

    return columnar


def _locate(name: str, shard: str, root: Path) -> str:
    """Where the file that a shard names is: beside the shard, in the folder above it, or in the source's folder."""
    folders = [os.path.dirname(shard), os.path.join(os.path.dirname(shard), os.pardir), str(root)]
    paths = [os.path.abspath(os.path.join(start, name)) for start in folders]
    return next(filter(os.path.exists, paths), paths[0])


def _recordings(shard: str, shard_name: str, members: Sequence[Member], modified: int) -> Iterator[Recording]:
    """Each member gets a name of its own. `codec tokenize` makes it a path, which must stay in its folder."""
    last_places = dict(sorted((member.stream, member.place) for member in members if member.stream))
    streams = {of: Stream(_format_of(shard).unpack, shard, of, last, modified) for of, last in last_places.items()}
    taken: set[str] = set()
    repeats = Counter[str]()
    for member in members:
        *folders, last = re.split(r"[/\\\0]", member.name)
        folders = [os.fsdecode(os.fsencode(part)[:_MAX_NAME_BYTES]) for part in folders]
        name = plain = "/".join(part for part in [*folders, last] if part not in ("", ".", "..")) or "audio"
        while name in taken:
            repeats[plain] += 1
            name = f"{plain}~{repeats[plain] + 1}"
        taken.add(name)
        fields = member._asdict()
        fields.update(name=f"{shard_name}/{name}", stream=streams.get(member.stream))
        yield ShardRecording(**fields, path=shard, member=name, modified=modified)
