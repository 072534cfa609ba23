"""One WebDataset shard: a tar of audio files, with their transcripts in other members."""

import bz2
import gzip
import io
import lzma
import os
import posixpath
import re
import tarfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, BinaryIO

from codec.audio.decoders import is_audio_name
from codec.data.members import Member, Scan, probe, window
from codec.data.sources.lists import json_list, pairing
from codec.data.sources.lists.entries import Entry
from codec.data.sources.lists.text import Line, parsed
from codec.data.sources.shards.allowance import Allowance, Excess
from codec.data.unpacking import Contents
from codec.errors import CodecError

SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst")
MAX_PACKED_BYTES = 1 << 30
"""A member of a compressed tar is held in memory while it is read."""
_MAX_HEADER_BYTES = 1 << 20
_OPENERS: dict[bytes, Callable[[BinaryIO], Any]] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}
_ZSTANDARD = b"\x28\xb5\x2f\xfd"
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
    members: dict[str, Member] = {}
    texts: dict[str, bytes] = {}
    left_out: list[str] = []
    faults: list[str] = []
    by_name: dict[str, Member] = {}
    uses = Counter[str]()
    with _open(path) as archive:
        for header in _headers(archive, left_out):
            name = posixpath.normpath(header.name)
            # macOS adds a "._" member of metadata beside each real one.
            if header.isdir() or posixpath.basename(name).startswith("._"):
                continue
            # A name that comes again lies in a folder of its own, so that its second use takes the second text.
            uses[name] += 1
            key = name.lstrip("/") if uses[name] == 1 else f"~{uses[name]}/{name.lstrip('/')}"
            if is_audio_name(name):
                try:
                    members[key] = by_name[name] = _recording(archive, header, name, by_name)
                except (_DamagedStream, Excess):
                    raise
                except CodecError as error:
                    left_out.append(str(error))
            elif name.lower().endswith(pairing.SUFFIXES) and not name.lower().endswith(".gz"):
                if not header.isreg() or not 0 <= header.size <= pairing.MAX_TEXT_BYTES:
                    faults.append(f"{name} is a link, or is over {pairing.MAX_TEXT_BYTES:,} bytes.")
                elif len(content := archive.content(header.size)) == header.size:
                    archive.allowance.spend(entries=content.count(b"\n") + content.count(b"\r"))
                    texts[key] = content
            member_done()
    if not members and not left_out:
        return Scan([], [], [], [], no_audio=f"{path} holds no audio files.")
    paired = _paired(members, texts)
    for key, member in members.items():
        text, columns = paired.described(key)
        members[key] = member._replace(text=text, columns_json=columns)
    faults += paired.faults()
    return Scan(list(members.values()), [], left_out, [pairing.losses(path, faults)] if faults else [], paired.doubts)


def _paired(members: dict[str, Member], texts: dict[str, bytes]) -> pairing.Pairing:
    def lines_of(name: str) -> Iterator[Line]:
        lines = enumerate(re.split(r"\r\n?|\n", texts[name].decode("utf-8-sig", "surrogateescape")), 1)
        return (line for line in lines if line[1].strip())

    def entries_of(name: str) -> list[Entry | str] | None:
        if not name.lower().endswith((".json", ".jsonl")):
            return None
        values = ((number, parsed(line)) for number, line in lines_of(name))
        return json_list.entries_among(name, values, lambda done, total: None)

    paired = pairing.Pairing({key: item.frames / item.sample_rate for key, item in members.items()}, True)
    paired.read(texts, texts.__getitem__, lines_of, entries_of)
    return paired


def unpack(path: str, stream: str, members: Sequence[Member]) -> Contents:
    """The bytes of `members`, which ascend, from a compressed shard."""
    with _open(path) as archive:
        for member in members:
            archive.seek(member.place)
            yield member.place, archive.content(member.size)


class _DamagedStream(CodecError):
    """The compression is damaged. Its checksum comes at the end, so nothing before can be trusted either."""


class _Archive:
    """The unpacked bytes of a tar, as tarfile reads them. A stream that is cut short simply ends."""

    def __init__(self, path: str, file: BinaryIO, compressed: bool) -> None:
        self.path, self.file, self.compressed = path, file, compressed
        self.allowance = Allowance(path, "If it is sound, decompress it first.")
        self._position = self._furthest = 0
        self.blank_bytes = 0
        """How much has been read in blocks of zeros."""

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int) -> None:
        self._position = offset

    def read(self, size: int) -> bytes:
        """A header, or its long name or attributes. tarfile asks for as many bytes as the header claims."""
        if not 0 <= size <= _MAX_HEADER_BYTES:
            raise Excess(
                f"{self.path} is damaged: a header in it claims {size:,} bytes, and the limit is "
                f"{_MAX_HEADER_BYTES:,}. Fetch it again."
            )
        self.allowance.spend(entries=1 + size // 1024)
        return self.content(size)

    def content(self, size: int) -> bytes:
        if self.compressed and self._position + size > self._furthest:
            self.allowance.spend(self._position + size - self._furthest)
            self._furthest = self._position + size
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
            tar.pax_headers = {}  # tarfile would copy those that are global for every member.
            yield header
            end, archive.blank_bytes = tar.offset, 0
        is_whole = _is_padding(archive.tell() - end, archive)
    except (_DamagedStream, Excess):
        raise
    except (tarfile.TarError, ValueError, OverflowError, RecursionError, IndexError):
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
    if not header.isreg() or header.issparse() or header.size < 0:
        raise CodecError(f"{described} is a link or a sparse file. Pack it with --dereference and without --sparse.")
    if not archive.compressed:
        present = os.fstat(archive.file.fileno()).st_size - header.offset_data
        content = window(archive.file, header.offset_data, header.size)
    elif header.size <= MAX_PACKED_BYTES:
        data = archive.content(header.size)
        present, content = len(data), io.BytesIO(data)
    else:
        raise CodecError(
            f"{described} is over {MAX_PACKED_BYTES:,} bytes, the limit in a compressed tar. Decompress the tar."
        )
    if present < header.size:
        raise CodecError(f"{described} is cut short.")
    stream = "tar" if archive.compressed else None
    return Member(name, stream, header.offset_data, header.size, *probe(content, described))
