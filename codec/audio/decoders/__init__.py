"""Opening an audio file with the decoder that reads it correctly, and warning of what is wrong with it.

libsndfile seeks exactly and quickly, so it gets every file that it reads correctly, and FFmpeg gets the rest. Neither
says when audio is missing, so the structure of the common formats is checked here first.
"""

import os
import tarfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import BinaryIO

from codec.audio import damage
from codec.audio.decoders import chunks, extent, flac, mpeg_frames, ogg, sndfile
from codec.audio.decoders.channels import usual_stereo_mix
from codec.audio.decoders.content import Content
from codec.audio.decoders.ffmpeg import open_ffmpeg
from codec.audio.decoders.interface import (
    AUDIO_SUFFIXES,
    BLOCK,
    SAMPLE_RATES,
    Decoder,
    check_level,
    check_rate,
    finite_peak,
    is_audio_name,
)
from codec.audio.decoders.joined import Chain, Part
from codec.audio.decoders.mpeg import MpegDecoder
from codec.errors import CodecError

__all__ = [
    "AUDIO_SUFFIXES",
    "BLOCK",
    "SAMPLE_RATES",
    "Decoder",
    "check_level",
    "check_rate",
    "finite_peak",
    "is_audio_name",
    "open_content",
    "open_decoder",
    "usual_stereo_mix",
]

_Opening = AbstractContextManager[Decoder]
_ARCHIVES = (b"PK\x03\x04", b"7z\xbc\xaf", b"Rar!", b"\x1f\x8b\x08", b"!<arch>", b"07070", b"PAR1", b"\x28\xb5\x2f\xfd")
"""How zip, 7z, RAR, gzip, ar, cpio, Parquet and Zstandard files start. FFmpeg would play the MP3s in them as one."""


@contextmanager
def open_decoder(path: Path, name: str | None = None) -> Iterator[Decoder]:
    """`name` is what messages call the file. Any damage that was met gives one warning, when the file is closed."""
    name = name or str(path)
    if not path.is_file():
        raise CodecError(f"{name} is a folder, not an audio file." if path.is_dir() else f"{name} does not exist.")
    with path.open("rb") as file:
        content = Content(file, name, os.fstat(file.fileno()).st_size, os.path.abspath(path))
        with _reporting(content), _open(content) as decoder:
            yield decoder


@contextmanager
def open_content(content: BinaryIO, name: str) -> Iterator[Decoder]:
    """Decode a seekable binary file that is open already, such as a member of an archive."""
    whole = Content(content, name, content.seek(0, os.SEEK_END))
    with _reporting(whole), _open(whole) as decoder:
        yield decoder


@contextmanager
def _reporting(content: Content) -> Iterator[None]:
    """Warn of the content's problems at the end, unless an error says more."""
    failed = False
    try:
        yield
    except Exception:
        failed = True
        raise
    finally:
        if content.problems and not failed:
            damage.report(content.name, f"{content.name} {'; it '.join(dict.fromkeys(content.problems))}.")


def _open(content: Content) -> _Opening:
    head = content.read(0, tarfile.BLOCKSIZE)
    if not head:
        raise CodecError(f"{content.name} is empty.")
    if head.startswith(_ARCHIVES) or _is_tar(head):
        raise CodecError(f"{content.name} is an archive, not an audio file. Unpack it first.")
    if head.startswith(b"OggS"):
        return _open_ogg(content)
    if content.read(content.after_id3(), 4) == b"fLaC":
        return _open_flac(content)
    if head.startswith((b"ID3", b"\xff")) and mpeg_frames.first_frame(content):
        return nullcontext(MpegDecoder(content))
    if chunks.may_be_joined(content) and (starts := content.surveyed(chunks.later_files)):
        return _split_at(content, starts, _open_with_a_library)
    return _open_with_a_library(content)


def _is_tar(head: bytes) -> bool:
    try:
        tarfile.TarInfo.frombuf(head, "utf-8", "replace")
    except tarfile.HeaderError:
        return False
    return True


@contextmanager
def _open_with_a_library(content: Content, last_page: int = 0) -> Iterator[Decoder]:
    samples = chunks.find_samples(content)
    if not content.problems and (problem := extent.problem(content)):
        content.problems.append(problem)
    # libsndfile's MP3 decoder prints its complaints, so it is kept from anything that may be an MP3.
    may_be_mp3 = samples.is_mp3 if samples else content.read(content.after_id3(), 1) in (b"\xff", b"")
    if not may_be_mp3 and (file := sndfile.open_file(content, samples)) is not None:
        with file:
            if sndfile.reads_correctly(file):
                yield sndfile.SoundFileDecoder(content, file, samples, last_page)
                return
    with open_ffmpeg(content) as decoder:
        is_bare_mpeg = decoder.format in ("mp3", "aac") and content.surveyed(mpeg_frames.survey).runs
        yield MpegDecoder(content) if is_bare_mpeg else decoder


def _open_flac(content: Content) -> _Opening:
    if flac.ends_as_declared(content):
        return _open_with_a_library(content)
    if starts := content.surveyed(flac.later_streams):
        return _split_at(content, starts, _open_flac)
    return open_ffmpeg(content)


def _open_ogg(content: Content) -> _Opening:
    links = content.surveyed(ogg.links)
    content.problems.extend([link.problem for link in links if link.problem][:1])
    openers = [partial(_open_link, content, link) for link in links]
    return openers[0]() if len(openers) == 1 else _joined(content, openers)


def _open_link(content: Content, link: ogg.Link) -> _Opening:
    part = content.part(link.begin, link.end)
    # The length in a damaged stream's last page, which libsndfile goes by, is not that of the audio which is left.
    return open_ffmpeg(part) if link.problem else _open_with_a_library(part, link.last_page_ticks)


def _split_at(content: Content, starts: list[int], open_part: Callable[[Content], _Opening]) -> _Opening:
    parts = [content.part(begin, end) for begin, end in pairwise([0, *starts, content.size])]
    return _joined(content, [partial(open_part, part) for part in parts])


def _joined(content: Content, openers: Sequence[Callable[[], _Opening]]) -> _Opening:
    """The streams that follow each other in a file, as one recording."""
    parts = []
    for opener in openers:
        try:
            with opener() as decoder:
                parts.append(Part(decoder.sample_rate, decoder.channels, decoder.frames, opener))
        except CodecError:
            content.problems.append("holds a stream that cannot be decoded")
    if not parts:
        raise CodecError(f"{content.name} is damaged: no part of it can be decoded.")
    return nullcontext(Chain(parts))
