"""One WebDataset shard: a tar of audio files, with transcripts in the members that share their keys."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import os
import posixpath
import tarfile
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, BinaryIO

from codec.data.decoders import is_audio_name
from codec.data.lists import headings
from codec.data.members import Member, Scan, probe, window
from codec.data.sources import librispeech
from codec.data.unpacking import Contents
from codec.errors import CodecError

SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst")
MAX_PACKED_BYTES = 1 << 30
"""A member of a compressed tar is held in memory while it is read."""
MAX_TEXT_BYTES = 1 << 24
_OPENERS: dict[bytes, Callable[[BinaryIO], Any]] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}
_ZSTANDARD = b"\x28\xb5\x2f\xfd"
_TEXT_ENDINGS = (".txt", ".text", *(f".{key}.txt" for key in headings.TEXT), ".json", ".metadata.json", ".meta.json")
_BLANK = bytes(tarfile.BLOCKSIZE)
_MAX_PADDING = tarfile.RECORDSIZE + tarfile.BLOCKSIZE
"""The most zeros that tar writes at the end of an archive."""


def has_signature(path: str) -> bool:
    """Whether the file starts like a tar, once it is unpacked."""
    try:
        with _open(path) as archive:
            return archive.read(tarfile.BLOCKSIZE)[257:262] == b"ustar"
    except (OSError, CodecError):
        return False


def scan(path: str, member_done: Callable[[], None]) -> Scan:
    """Go through the shard once, for its recordings and their transcripts."""
    found = Scan([], [], [], [])
    by_name: dict[str, Member] = {}
    texts: dict[str, list[str | None]] = defaultdict(list)
    with _open(path) as archive:
        for header in _headers(archive, found.left_out):
            name = posixpath.normpath(header.name)
            # macOS adds a "._" member of metadata beside each real one.
            if header.isdir() or posixpath.basename(name).startswith("._"):
                continue
            if is_audio_name(name):
                try:
                    by_name[name] = _recording(archive, header, name, by_name)
                    found.members.append(by_name[name])
                except _DamagedStream:
                    raise
                except CodecError as error:
                    found.left_out.append(str(error))
                    # It keeps its turn among members of the same name, so that no other takes its transcript.
                    found.members.append(Member(name, None, 0, 0, 0, 0, ""))
            elif name.lower().endswith(librispeech.SUFFIX):
                for line in filter(str.strip, (_transcript(archive, header, found.warnings) or "").split("\n")):
                    key, text = librispeech.id_and_text(line.removesuffix("\r"))
                    texts[posixpath.join(posixpath.dirname(name), f"{key}.txt")].append(text)
            elif name.lower().endswith(_TEXT_ENDINGS):
                stem, suffix = posixpath.splitext(name)
                texts[stem + suffix.lower()].append(_transcript(archive, header, found.warnings))
            member_done()
    if not found.members and not found.left_out:
        raise CodecError(f"{path} holds no audio files.")
    return found._replace(members=[member for member in _with_transcripts(found.members, texts) if member.frames])


def unpack(path: str, stream: str, members: Sequence[Member]) -> Contents:
    """The bytes of `members`, which ascend, from a compressed shard."""
    with _open(path) as archive:
        for member in members:
            archive.seek(member.place)
            yield member.place, archive.read(member.size)


class _DamagedStream(CodecError):
    """The compression is damaged. Its checksum comes at the end, so nothing before can be trusted either."""


class _Archive:
    """The unpacked bytes of a tar, as tarfile reads them. A stream that is cut short simply ends."""

    def __init__(self, path: str, file: BinaryIO, compressed: bool) -> None:
        self.path, self.file, self.compressed = path, file, compressed
        self._position = 0
        self.blank_bytes = 0
        """How much has been read in blocks of zeros."""

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int) -> None:
        self._position = offset

    def read(self, size: int) -> bytes:
        try:
            self.file.seek(self._position)
            data = self.file.read(size)
        except EOFError:
            return b""
        except (OSError, zlib.error, lzma.LZMAError) as error:
            if getattr(error, "errno", None):
                raise
            raise _DamagedStream(f"{self.path} is damaged ({error}). Fetch it again.") from None
        self._position += len(data)
        self.blank_bytes += len(data) if data == _BLANK else 0
        return data


@contextmanager
def _open(path: str) -> Iterator[_Archive]:
    with open(path, "rb") as file:
        start = file.read(tarfile.BLOCKSIZE)
        file.seek(0)
        if start.startswith(_ZSTANDARD):
            raise CodecError(f"{path} is compressed with Zstandard. Unpack it first, with `zstd -d`.")
        opener = next((opener for magic, opener in _OPENERS.items() if start.startswith(magic)), None)
        if opener is None or start[257:262] == b"ustar":
            yield _Archive(path, file, compressed=False)
        else:
            with opener(file) as unpacked:
                yield _Archive(path, unpacked, compressed=True)


def _headers(archive: _Archive, losses: list[str]) -> Iterator[tarfile.TarInfo]:
    """Every member whose header is whole. `losses` is told of each gap, which tarfile would pass over in silence."""
    end = 0
    try:
        # Without `ignore_zeros`, reading would stop at a damaged header, and after the first of several joined tars.
        tar = tarfile.TarFile(archive.path, fileobj=archive, ignore_zeros=True, encoding="utf-8")  # type: ignore[arg-type]
        while (header := tar.next()) is not None:
            gap = header.offset - end
            if gap and not _is_padding(gap, archive) and not (end == 0 and tar.pax_headers):
                losses.append(f"{archive.path} is damaged from byte {end:,} to {header.offset:,}; that part is lost.")
            yield header
            end, archive.blank_bytes = tar.offset, 0
        is_whole = _is_padding(archive.tell() - end, archive)
    except _DamagedStream:
        raise
    except (tarfile.TarError, ValueError, OverflowError):
        is_whole = False
    if not is_whole and end == 0:
        raise CodecError(f"{archive.path} is not a tar, or is cut short or damaged. Fetch it again.")
    if not is_whole:
        losses.append(f"{archive.path} is cut short or damaged near byte {end:,}; whatever followed is lost.")


def _is_padding(gap: int, archive: _Archive) -> bool:
    """Whether the bytes since the last member are the zeros that end a tar."""
    return gap == archive.blank_bytes and 2 * tarfile.BLOCKSIZE <= gap <= _MAX_PADDING


def _recording(archive: _Archive, header: tarfile.TarInfo, name: str, earlier: dict[str, Member]) -> Member:
    described = f"{name} in {archive.path}"
    if header.islnk() and (target := earlier.get(posixpath.normpath(header.linkname))):
        return target._replace(name=name)
    if not header.isreg() or header.issparse():
        raise CodecError(f"{described} is a link or a sparse file. Pack it with --dereference and without --sparse.")
    if not archive.compressed:
        present = os.fstat(archive.file.fileno()).st_size - header.offset_data
        content = window(archive.file, header.offset_data, header.size)
    elif header.size <= MAX_PACKED_BYTES:
        data = archive.read(header.size)
        present, content = len(data), io.BytesIO(data)
    else:
        raise CodecError(
            f"{described} is over {MAX_PACKED_BYTES:,} bytes, the limit in a compressed tar. Decompress the tar."
        )
    if present < header.size:
        raise CodecError(f"{described} is cut short.")
    stream = "tar" if archive.compressed else None
    return Member(name, stream, header.offset_data, header.size, *probe(content, described))


def _transcript(archive: _Archive, header: tarfile.TarInfo, warnings: list[str]) -> str | None:
    """The text of a member without its last line end, or the transcript that a JSON member holds."""
    described = f"{header.name} in {archive.path}"
    if not header.isreg() or header.size > MAX_TEXT_BYTES:
        warnings.append(f"{described} is a link, or is over {MAX_TEXT_BYTES:,} bytes, so it gives no transcript.")
        return None
    data = archive.read(header.size)
    if len(data) < header.size:
        return None
    try:
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
        if not header.name.lower().endswith(".json"):
            return text.removesuffix("\n").removesuffix("\r")
        entry = json.loads(text)
    except (ValueError, RecursionError) as error:
        problem = "is not UTF-8 text" if isinstance(error, UnicodeError) else "is not JSON"
        warnings.append(f"{described} {problem}, so it gives no transcript.")
        return None
    fields = {key.lower(): value for key, value in entry.items()} if isinstance(entry, dict) else {}
    return next((fields[key] for key in headings.TEXT if isinstance(fields.get(key), str)), None)


def _with_transcripts(members: Sequence[Member], texts: dict[str, list[str | None]]) -> Iterator[Member]:
    """`a.left.flac` takes `a.left.txt`, or else `a.txt`. If a name repeats, its second use takes the second text."""
    uses = Counter[str]()
    for member in members:
        use = uses[member.name]
        uses[member.name] += 1
        candidates = (texts.get(key + ending, []) for key in _keys(member.name) for ending in _TEXT_ENDINGS)
        transcripts = (versions[use] for versions in candidates if use < len(versions))
        yield member._replace(text=next((text for text in transcripts if text is not None), None))


def _keys(name: str) -> Iterator[str]:
    """The name without its last suffix, then without its last two, and so on."""
    key, suffix = posixpath.splitext(name)
    while suffix:
        yield key
        key, suffix = posixpath.splitext(key)
