"""Reading a file through libsndfile, which seeks exactly and quickly. Its log tells what it found wrong."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
import soundfile

from codec.audio.decoders.blocks import between
from codec.audio.decoders.channels import speakers_of, stereo_mix, usual_stereo_mix
from codec.audio.decoders.content import Content, Reader
from codec.audio.decoders.ffmpeg import BAD_PACKETS, open_ffmpeg
from codec.audio.decoders.interface import BLOCK, check_level

_HEADERLESS = ("PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE", "ULAW", "ALAW")
_WRAP = 1 << 32
_UNKNOWN_LENGTH = 1 << 60
_VORBIS_BLOCK = 8192
_MP3_IN_WAV = re.compile(rb"RIFF.*?fmt .\0\0\0\x55\0", re.DOTALL)
_WRONG_SIZE = re.compile(r"^ *(?:data|SSND|Data Size|riff|Riff size) *: (\d+) \(should be (\d+)\)", re.MULTILINE)
_CONTRADICTION = re.compile(r"(Bytes/sec|Block Align).*should be|'COMM' chunk \([1-9]")


def open_file(content: Content) -> "SoundFileDecoder | None":
    """A decoder to be closed, or None if libsndfile cannot open the file or would read it wrongly."""
    head = content.read(0, 1024)
    if head.startswith(b"\xff") or _MP3_IN_WAV.match(head):  # libsndfile's MP3 decoder prints its complaints.
        return None
    # By descriptor, libsndfile goes by the content alone. By name, it takes any ".au" file for audio.
    source: Any = os.open(content.path, os.O_RDONLY) if content.path else Reader(content)
    try:
        file = soundfile.SoundFile(source)
    except soundfile.LibsndfileError:
        return None

    def position() -> int:
        return os.lseek(source, 0, os.SEEK_CUR) if content.path else source.tell()

    log = file.extra_info
    for declared, present in _WRONG_SIZE.findall(log):
        if int(present) < int(declared) and not _is_placeholder(int(declared)):
            content.problems.append(f"is cut short: it holds {int(present):,} of {int(declared):,} bytes")
    if _CONTRADICTION.search(log):
        content.problems.append("has a header that contradicts itself, so it may be read wrongly")
    with suppress(soundfile.LibsndfileError):
        if file.subtype in _HEADERLESS and file.format in ("WAV", "WAVEX", "RF64", "AIFF"):
            begin = position()
            file.seek(file.frames)
            file = _with_all_samples(content, file, begin, position())
        # FFmpeg knows the speakers of the other formats.
        knows_speakers = file.channels <= 2 or file.format in ("WAV", "WAVEX", "RF64", "RAW")
        # In a Vorbis stream that was cut from a longer one, and starts before time zero, every seek goes wrong.
        is_misread = "MPEG" in file.subtype or (file.subtype == "VORBIS" and "nonsensical" in log)
        # A FLAC file's length can be trusted if its last sample is there, and at most a tag follows it.
        has_length = 0 < file.frames < _UNKNOWN_LENGTH and (
            file.format != "FLAC" or (file.seek(file.frames - 1) and content.size - position() < 512)
        )
        if has_length and knows_speakers and not is_misread:
            return SoundFileDecoder(content, file)
    file.close()
    return None


def _is_placeholder(size: int) -> bool:
    """A program that writes to a pipe cannot go back to fill a size in, and leaves zero or a number near a limit."""
    return size == 0 or any(0 <= limit - size <= 1 << 16 for limit in (0x7F00_0008, 1 << 31, _WRAP))


def _with_all_samples(content: Content, file: soundfile.SoundFile, begin: int, stated_end: int) -> soundfile.SoundFile:
    """The samples of a WAV that was streamed, or is over 4 GiB, go on past the end that its header states."""
    end = stated_end + max(0, content.size - stated_end) // _WRAP * _WRAP
    is_wav, is_big_endian = file.format != "AIFF", file.format == "AIFF" or file.endian == "BIG"
    if _samples_follow(content, end, is_big_endian):
        if is_wav and (_is_placeholder(end - begin) or content.size > _WRAP):
            end = content.size
        else:
            left = content.size - end
            content.problems.append(f"has {left:,} bytes after the end that its header gives, which were not read")
    if end <= stated_end or not is_wav:
        return file
    with file:
        samples, endian = Reader(content.part(begin, end)), "BIG" if is_big_endian else "LITTLE"
        return soundfile.SoundFile(samples, "r", file.samplerate, file.channels, file.subtype, endian, "RAW")


def _samples_follow(content: Content, end: int, is_big_endian: bool) -> bool:
    """Whether the file goes on after `end` with anything but a chunk, a tag or a few zeros."""
    left = content.size - end
    for header in (content.read(end, 8), content.read(end + 1, 8)):  # A chunk of odd size may be padded.
        fits = int.from_bytes(header[4:], "big" if is_big_endian else "little") <= left
        if len(header) < 8 or header.startswith(b"LIST") or (fits and re.match(rb"(?!RIFF|RF64|FORM)[ -~]{4}", header)):
            return False
    return content.read(end, 4097) == bytes(4097) or content.after_tags(end) < content.size


class SoundFileDecoder:
    def __init__(self, content: Content, file: soundfile.SoundFile) -> None:
        self._content, self._file, self._mix = content, file, None
        self.sample_rate, self.channels, self.declared_frames = file.samplerate, file.channels, file.frames
        if self.channels > 2:
            mask = int(found[1], 16) if (found := re.search(r"Channel Mask *: (0x\w+)", file.extra_info)) else 0
            self._mix = stereo_mix(speakers_of(self.channels, mask)) if mask else usual_stereo_mix(self.channels)

    def close(self) -> None:
        self._file.close()

    @property
    def frames(self) -> int:
        """Indexing asks for this. A file at another scale is refused then, or its quiet parts would be trained on."""
        if self._file.subtype in ("FLOAT", "DOUBLE"):
            for middle in islice(self.blocks(max(0, self._file.frames - BLOCK) // 2), 1):
                check_level(middle, self._content.name, rest=self.blocks())
        return self._file.frames

    def blocks(self, start: int = 0, size: int = BLOCK) -> Iterator[np.ndarray]:
        position, end = start, self._file.frames
        if start >= end:
            return
        try:
            self._seek(start)
            while len(block := self._file.read(min(size, end - position), "float32", always_2d=True)):
                position += len(block)
                yield block if self._mix is None else block @ self._mix
        except soundfile.LibsndfileError:
            # libsndfile gives up at the first damaged frame, whereas FFmpeg goes on after it.
            self._content.problems.append(BAD_PACKETS)
            with open_ffmpeg(self._content) as decoder:
                yield from between(decoder.blocks(position, size), 0, end - position)
            return
        if position < end:
            self._content.note_shortfall(position, end, self.sample_rate)
        if not start and self._file.format in ("FLAC", "AU", "CAF"):  # The others were checked when they were opened.
            self._content.note_later_files()

    def _seek(self, start: int) -> None:
        latest = start
        if self._file.subtype == "VORBIS":
            # A seek into the last page lands late, by the padding that is cut from its end. Pages give their ends.
            tail = self._content.read(max(0, self._content.size - (1 << 17)), 1 << 17)
            ends = [int.from_bytes(end, "little") for end in re.findall(rb"(?s)OggS\0[\0-\x05](.{7})\0", tail)]
            latest = max(0, self._file.frames - (ends[-1] - ends[-2] if len(ends) > 1 else 0) - _VORBIS_BLOCK)
        # Even zero is sought: until then libsndfile misplaces an Opus stream that starts after time zero.
        reached = self._file.seek(min(start, latest)) if self._file.seekable() else 0
        for skipped in range(reached, start, BLOCK):
            self._file.read(min(BLOCK, start - skipped), "float32")
