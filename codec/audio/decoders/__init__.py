"""Opening an audio file with the decoder that reads it correctly, and warning of what is wrong with it.

libsndfile seeks exactly and quickly, so it gets every file that it reads correctly. FFmpeg gets the rest.
"""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from pathlib import Path
from typing import BinaryIO

from codec.audio import damage
from codec.audio.decoders import mp3, ogg, sndfile
from codec.audio.decoders.channels import usual_stereo_mix
from codec.audio.decoders.content import Content
from codec.audio.decoders.ffmpeg import open_ffmpeg
from codec.audio.decoders.interface import (
    AUDIO_SUFFIXES,
    BLOCK,
    Decoder,
    audio_stem,
    check_level,
    check_rate,
    is_audio_name,
)
from codec.audio.decoders.joined import JoinedDecoder
from codec.errors import CodecError

__all__ = [
    "AUDIO_SUFFIXES", "BLOCK", "Decoder", "audio_stem", "check_level", "check_rate", "is_audio_name", "open_content",
    "open_decoder", "usual_stereo_mix",
]  # fmt: skip

_ARCHIVES = (b"PK\x03\x04", b"7z\xbc\xaf", b"Rar!", b"\x1f\x8b\x08", b"!<arch>", b"07070", b"PAR1", b"\x28\xb5\x2f\xfd")
"""How zip, 7z, RAR, gzip, ar, cpio, Parquet and Zstandard files start. FFmpeg would play the MP3s in them as one."""
_MAX_WAV_SEARCH = 1 << 30


def open_content(file: BinaryIO, name: str) -> AbstractContextManager[Decoder]:
    """Decode a seekable binary file that is open already, such as a member of an archive."""
    return _open(Content(file, name, file.seek(0, os.SEEK_END)))


@contextmanager
def open_decoder(path: Path, name: str | None = None) -> Iterator[Decoder]:
    """`name` is what messages call the file. Any damage that was met gives one warning, when the file is closed."""
    name = name or str(path)
    if not path.is_file():
        raise CodecError(f"{name} is a folder, not an audio file." if path.is_dir() else f"{name} does not exist.")
    with path.open("rb") as file:
        status, place = os.fstat(file.fileno()), os.path.abspath(path)
        version = place, status.st_ino, status.st_mtime_ns, status.st_ctime_ns
        with _open(Content(file, name, status.st_size, place, version=version)) as decoder:
            yield decoder


@contextmanager
def _open(content: Content) -> Iterator[Decoder]:
    head = content.read(0, 512)
    if not head:
        raise CodecError(f"{content.name} is empty.")
    if head.startswith(_ARCHIVES) or head[257:262] == b"ustar":
        raise CodecError(f"{content.name} is an archive, not an audio file. Unpack it first.")
    try:
        with _choose(content) as decoder:
            check_rate(decoder.sample_rate, content.name)
            yield decoder
    except Exception:
        content.problems.clear()  # The error says more.
        raise
    finally:  # A reader that stops early, as for a clip, leaves by GeneratorExit.
        if content.problems:
            damage.report(content.name, f"{content.name} {content.problems[0]}.")


def _choose(content: Content) -> AbstractContextManager[Decoder]:
    """Where a header does not account for all of the bytes, they are searched for files that were joined to it."""
    if content.read(0, 3) == b"ID3":
        content = content.part(min(content.after_tags(0), content.size), content.size)
    head = content.read(0, 8)
    if head.startswith(b"OggS"):
        pages = content.remembered(ogg.check)
        if pages.later_starts:
            return nullcontext(JoinedDecoder(content, pages.later_starts, _choose))
        if not pages.are_intact:
            content.problems.append("is cut short or damaged: some of its pages are missing")
            return open_ffmpeg(content)  # libsndfile would go by the length in the last page.
    if mp3.is_mp3(content):
        decoder = mp3.Mp3Decoder(content)
        return nullcontext(decoder) if decoder.is_whole else _joined(content) or nullcontext(decoder)
    has_another_size = head.startswith(b"RIFF") and 8 + int.from_bytes(head[4:], "little") != content.size
    if has_another_size and content.size <= _MAX_WAV_SEARCH and (joined := _joined(content)):
        return joined
    if file := sndfile.open_file(content):
        return closing(file)
    return (head.startswith(b"fLaC") and _joined(content)) or open_ffmpeg(content)


def _joined(content: Content) -> AbstractContextManager[Decoder] | None:
    starts = content.remembered(Content.later_starts)
    return nullcontext(JoinedDecoder(content, starts, _choose)) if starts else None
