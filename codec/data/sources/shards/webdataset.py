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
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, BinaryIO

from codec.audio.decoders import is_audio_name
from codec.data.members import window
from codec.data.sources.lists import json_list, pairing
from codec.data.sources.lists.entries import Entry
from codec.data.sources.lists.text import Line, parsed
from codec.data.sources.shards.scanning import Allowance, Member, Scan, probe
from codec.data.unpacking import Contents
from codec.errors import CodecError

SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst")
MAX_PACKED_BYTES = 1 << 30
"""A member of a compressed tar is held in memory while it is read."""
_MAX_HEADER_BYTES = 1 << 20
_OPENERS: dict[bytes, Callable[[BinaryIO], Any]] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}
_BLANK = bytes(tarfile.BLOCKSIZE)
_PADDING = range(2 * tarfile.BLOCKSIZE, tarfile.RECORDSIZE + tarfile.BLOCKSIZE + 1)
"""How many zeros tar writes at the end of an archive."""


def is_tar(path: str) -> bool:
    """Whether the file starts like a tar, once it is unpacked."""
    with suppress(OSError, CodecError), open(path, "rb") as file:
        return _Archive(path, file).read(tarfile.BLOCKSIZE)[257:262] == b"ustar"
    return False


def scan(path: str, member_done: Callable[[], None]) -> Scan:
    """Go through the shard once, for its recordings and their transcripts."""
    members: dict[str, Member] = {}
    by_name: dict[str, Member] = {}
    texts: dict[str, bytes] = {}
    left_out: list[str] = []
    lost_texts = []
    uses = Counter[str]()
    with open(path, "rb") as file:
        archive = _Archive(path, file)
        for name, header in archive.headers(left_out.append):
            # A name that comes again lies in a folder of its own, so that its second use takes the second text.
            uses[name] += 1
            key = name.lstrip("/") if uses[name] == 1 else f"~{uses[name]}/{name.lstrip('/')}"
            if is_audio_name(name):
                if isinstance(member := _recording(archive, header, name, by_name), str):
                    left_out.append(member)
                else:
                    members[key] = by_name[name] = member
            elif name.lower().endswith(pairing.SUFFIXES) and not name.lower().endswith(".gz"):
                if not header.isreg() or not 0 <= header.size <= pairing.MAX_TEXT_BYTES:
                    lost_texts.append(f"{name} is a link, or is over {pairing.MAX_TEXT_BYTES:,} bytes.")
                elif len(content := archive.content(header.size)) == header.size:
                    archive.allowance.spend(entries=content.count(b"\n") + content.count(b"\r"))
                    texts[key] = content
            member_done()
    if not members and not left_out:
        return Scan(no_audio=f"{path} holds no audio files.")
    paired = _paired(members, texts)
    for key, member in members.items():
        text, columns = paired.described(key)
        members[key] = member._replace(text=text, columns_json=columns)
    return Scan([*members.values(), *left_out], lost_texts=lost_texts + paired.faults(), doubts=paired.doubts)


def unpack(path: str, stream: str) -> Contents:
    """The audio files in a compressed tar, which is a single stream."""
    with open(path, "rb") as file:
        archive = _Archive(path, file)
        for name, header in archive.headers(lambda loss: None):
            if is_audio_name(name) and header.isreg() and 0 < header.size <= MAX_PACKED_BYTES:
                yield header.offset_data, archive.content(header.size)


class _Archive:
    """The unpacked bytes of a tar, as a file for tarfile to read. A stream that is cut short simply ends."""

    def __init__(self, path: str, file: BinaryIO) -> None:
        start = file.read(tarfile.BLOCKSIZE)
        file.seek(0)
        if start.startswith(b"\x28\xb5\x2f\xfd"):
            raise CodecError(f"{path} is compressed with Zstandard. Unpack it first, with `zstd -d`.")
        openers = [opener for magic, opener in _OPENERS.items() if start.startswith(magic)]
        self.is_compressed = bool(openers) and start[257:262] != b"ustar"
        self.path, self.file = path, openers[0](file) if self.is_compressed else file
        self.size = os.path.getsize(path)
        self.allowance = Allowance(path, self.size)
        self._position = self._furthest = self._blank_bytes = 0

    def headers(self, on_loss: Callable[[str], None]) -> Iterator[tuple[str, tarfile.TarInfo]]:
        """Each file's name and header. `on_loss` is told of each gap, which tarfile would pass over in silence."""
        end, loss = 0, "{} is cut short or damaged near byte {:,}, and a part of it is lost."
        try:
            # Without `ignore_zeros`, reading would stop at a damaged header, and after the first of two joined tars.
            tar = tarfile.TarFile(self.path, fileobj=self, ignore_zeros=True, encoding="utf-8")  # type: ignore[arg-type]
            for header in iter(tar.next, None):
                if header.offset != end and not self._is_padding(header.offset - end) and not tar.pax_headers:
                    on_loss(loss.format(self.path, end))
                tar.pax_headers = {}  # tarfile would copy those that are global for every member.
                name = posixpath.normpath(header.name)
                # macOS adds a "._" member of metadata beside each real one.
                if not header.isdir() and not posixpath.basename(name).startswith("._"):
                    yield name, header
                end, self._blank_bytes = tar.offset, 0
            if self._is_padding(self._position - end):
                return
        except CodecError:
            raise
        except (tarfile.TarError, ValueError, OverflowError, RecursionError, IndexError):
            pass
        if end == 0:
            raise CodecError(f"{self.path} is not a tar, or is cut short or damaged. Fetch it again.")
        on_loss(loss.format(self.path, end))

    def _is_padding(self, gap: int) -> bool:
        """Whether the bytes since the last member are the zeros that end a tar."""
        return gap == self._blank_bytes and gap in _PADDING

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int) -> None:
        self._position = offset

    def read(self, size: int) -> bytes:
        """A header, or its long name or attributes. tarfile asks for as many bytes as the header claims."""
        if not 0 <= size <= _MAX_HEADER_BYTES:
            raise CodecError(
                f"{self.path} is damaged: a header has {size:,} bytes; the limit is {_MAX_HEADER_BYTES:,}."
            )
        self.allowance.spend(entries=1 + size // 1024)
        return self.content(size)

    def content(self, size: int) -> bytes:
        if self.is_compressed and self._position + size > self._furthest:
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
            # The compression's checksum comes at its end, so nothing before can be trusted either.
            raise CodecError(f"{self.path} is damaged ({error}). Fetch it again.") from None
        self._position += len(data)
        self._blank_bytes += len(data) if data == _BLANK else 0
        return data


def _recording(archive: _Archive, header: tarfile.TarInfo, name: str, earlier: dict[str, Member]) -> Member | str:
    """The audio file whose header has just been read, or the reason why it cannot be used."""
    described, place, size = f"{name} in {archive.path}", header.offset_data, header.size
    if header.islnk() and (target := earlier.get(posixpath.normpath(header.linkname))):
        return target._replace(name=name)
    if not header.isreg() or header.issparse() or size < 0:
        return f"{described} is a link or a sparse file. Pack it with --dereference and without --sparse."
    if archive.is_compressed and size > MAX_PACKED_BYTES:
        return f"{described} is over {MAX_PACKED_BYTES:,} bytes, the limit in a compressed tar. Decompress the tar."
    content = io.BytesIO(archive.content(size)) if archive.is_compressed else window(archive.file, place, size)
    if place + size > (archive.tell() if archive.is_compressed else archive.size):
        return f"{described} is cut short."
    facts = probe(content, described)
    return (
        facts if isinstance(facts, str) else Member(name, "tar" if archive.is_compressed else "", place, size, *facts)
    )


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
