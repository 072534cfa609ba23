"""A folder of audio files at any depth, with their transcripts, and with any shards that lie among them."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from codec.audio.decoders import is_audio_name
from codec.data.corpus import Corpus, Recording
from codec.data.index_cache import Progress
from codec.data.probing import probe_files
from codec.data.sources.lists import file_list, headings, json_list, pairing, table
from codec.data.sources.lists.entries import Entry, warn
from codec.data.sources.lists.paths import locate_all, roots_of
from codec.data.sources.lists.text import first_lines, lines_of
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

    paired = pairing.Pairing({item.name: item.seconds for item in recordings})
    names = [path.removeprefix(os.path.join(root, "")) for path in texts if os.path.isfile(path)]  # No pipes.
    paired.read(names, content_of, lambda name: lines_of(root / name), lambda name: _listed(root / name, progress))
    described = []
    for item in recordings:
        text, columns = paired.described(item.name)
        described.append(replace(item, text=text, columns_json=columns))
    if paired.doubts:
        raise pairing.Ambiguity(root, paired.doubts)
    if faults := paired.faults():
        warn(pairing.losses(root, faults))
    return described


def _listed(path: Path, progress: Progress) -> list[Entry | str] | None:
    """The entries of a list of paths, or None if the file is no such list.

    Paths are made to start from the list's own folder. A bare name stays, and is looked up as an id.
    """
    progress(0, 0)
    lines, roots = first_lines(path, table.ROWS_TRIED), roots_of(path)
    if json_list.recognises(path):
        listed = json_list.entries(path, progress)
    elif table.names_paths(lines):
        words = {headings.spelled(word) for line in lines for word in re.split("[,;]", line)}
        says_more = re.search(r"[\t|]", "".join(lines)) or words.intersection(headings.PATH + headings.TEXT)
        listed = list(file_list.entries(path, roots)) if says_more else []
    else:
        return None
    with_folders = [entry for entry in listed if isinstance(entry, Entry) and re.search(r"[/\\]", entry.file)]
    located = locate_all([entry.file for entry in with_folders], roots)
    for entry in with_folders:
        entry.file = os.path.join(os.curdir, os.path.relpath(located[entry.file], roots[0]))
    return listed
