"""A folder of audio files at any depth, with their transcripts, and with any shards that lie among them."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from codec.audio.decoders import is_audio_name
from codec.data.corpus import Corpus, Recording
from codec.data.index_cache import Progress
from codec.data.probing import probe_files
from codec.data.sources.lists import file_list, headings, json_list, pairing
from codec.data.sources.lists.entries import Entry, warn
from codec.data.sources.lists.pairing import Pairing
from codec.data.sources.lists.paths import locate_all, roots_of
from codec.data.sources.lists.text import first_lines, is_json, lines_of
from codec.data.sources.request import Request
from codec.data.sources.shards import dataset
from codec.data.sources.walking import files_in
from codec.errors import CodecError

_KALDI_FOLDERS_NAMED = 5


def recognises(path: Path) -> bool:
    return path.is_dir()


def index(path: Path, request: Request) -> Corpus:
    left_out: list[str] = []
    paths = list(files_in(path, left_out.append, request.progress))
    _point_to_kaldi_folders(path, paths)
    found = probe_files(path, filter(is_audio_name, paths), str(path), request.progress)
    recordings = found.recordings
    texts = [] if request.audio_only else [name for name in paths if name.lower().endswith(pairing.SUFFIXES)]
    if texts and recordings:
        recordings = _with_transcripts(path, recordings, texts, request.progress)
    if packed := list(filter(dataset.is_shard_name, paths)):
        joined = dataset.joined_with(recordings, path, packed, request)
        recordings, left_out = joined.recordings, left_out + joined.left_out
    return Corpus(recordings, left_out + found.left_out)


def _point_to_kaldi_folders(path: Path, paths: Sequence[str]) -> None:
    """Kaldi folders below the source are its splits, and only the user knows which is meant."""
    found = sorted({os.path.dirname(name) for name in paths if os.path.basename(name) in ("wav.scp", "wav.scp.gz")})
    if not found:
        return
    names = ", ".join(found[:_KALDI_FOLDERS_NAMED]) + (" and others" if found[_KALDI_FOLDERS_NAMED:] else "")
    if not any(map(is_audio_name, paths)):
        raise CodecError(f"{path} holds no audio files, but it holds Kaldi folders: {names}. Name one.")
    warn(f"The audio files in {path} are read whole. For segments and transcripts, name a Kaldi folder: {names}.")


def _with_transcripts(
    root: Path, recordings: Sequence[Recording], texts: Iterable[str], progress: Progress
) -> list[Recording]:
    def content_of(name: str) -> bytes:
        progress(0, 0)
        try:
            with open(os.path.join(root, name), "rb") as file:
                return file.read(min(os.fstat(file.fileno()).st_size, pairing.MAX_TEXT_BYTES + 1))
        except OSError as error:
            raise CodecError(f"{name} cannot be read: {error.strerror}.") from None

    recordings = list(recordings)
    paired = Pairing({item.name: item.seconds for item in recordings})
    # A pipe would never end.
    names = [path.removeprefix(os.path.join(root, "")) for path in texts if os.path.isfile(path)]
    paired.read(names, content_of, lambda name: lines_of(root / name), lambda name: _listed(root / name, progress))
    for place, item in enumerate(recordings):
        text, columns = paired.described(item.name)
        recordings[place] = replace(item, text=text, columns_json=columns)
    if paired.doubts:
        raise pairing.Ambiguity(root, paired.doubts)
    if faults := paired.faults():
        warn(pairing.losses(root, faults))
    return recordings


def _listed(path: Path, progress: Progress) -> Iterable[Entry | str] | None:
    """The entries of a list of paths, or None if the file is no such list."""
    progress(0, 0)
    if is_json(path):
        return _located(path, json_list.entries(path, progress))
    lines = first_lines(path)
    if not file_list.names_audio(lines):
        return None
    words = {headings.spelled(word) for word in re.split(r"[\t,;]", "\t".join(lines))}
    says_more = any("\t" in line or "|" in line for line in lines) or not words.isdisjoint(
        headings.PATH + headings.TEXT
    )
    return _located(path, list(file_list.entries(path, roots_of(path))) if says_more else [])


def _located(path: Path, listed: list[Entry | str]) -> Iterator[Entry | str]:
    """The entries with paths that start from the list's own folder. A bare name stays, and is looked up as an id."""
    names = [entry.file for entry in listed if isinstance(entry, Entry) and re.search(r"[/\\]", entry.file)]
    located, folder = locate_all(names, roots_of(path)), os.path.abspath(path.parent)
    for entry in listed:
        if isinstance(entry, Entry) and entry.file in located:
            entry.file = os.path.join(os.curdir, os.path.relpath(located[entry.file], folder))
        yield entry
