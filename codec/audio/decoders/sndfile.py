"""Reading a file through libsndfile, which seeks exactly and quickly."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
import soundfile

from codec.audio.decoders import flac
from codec.audio.decoders.channels import masked_stereo_mix
from codec.audio.decoders.chunks import Samples
from codec.audio.decoders.content import Content, Reader
from codec.audio.decoders.ffmpeg import BAD_PACKETS, open_ffmpeg, silence
from codec.audio.decoders.interface import BLOCK, check_level, check_rate
from codec.audio.decoders.joined import between
from codec.errors import CodecError

_HEADERLESS = ("PCM_S8", "PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE", "ULAW", "ALAW")
_UNKNOWN_LENGTH = 1 << 60
_VORBIS_BLOCK = 8192
_SIZE_COMPLAINT = re.compile(r"^ *(?:data|Data Size|riff) *: (\d+) \(should be (\d+)\)", re.MULTILINE)


def open_file(content: Content, samples: Samples | None) -> soundfile.SoundFile | None:
    """The file as libsndfile opens it, if it does. `samples` says where the audio of a WAV or AIFF file really is."""
    try:
        # By descriptor, libsndfile goes by the content alone. By name, it takes any ".au" file for audio.
        source: Any = os.open(content.path, os.O_RDONLY) if content.path else Reader(content)
        file = soundfile.SoundFile(source)
    except soundfile.LibsndfileError:
        return None
    if samples and samples.size_is_wrong and file.subtype in _HEADERLESS:
        with file:
            endian = file.endian if file.endian != "FILE" else "BIG" if samples.big_endian else "LITTLE"
            source = Reader(content.part(samples.begin, samples.end))
            return soundfile.SoundFile(source, "r", file.samplerate, file.channels, file.subtype, endian, "RAW")
    if file.format in ("AU", "CAF", "W64"):
        for declared, present in _SIZE_COMPLAINT.findall(file.extra_info):
            if int(present) < int(declared) < 0xFFFF_FFFF:
                content.problems.append(f"is cut short: it holds {int(present):,} of {int(declared):,} bytes")
    return file


def reads_correctly(file: soundfile.SoundFile) -> bool:
    """Whether libsndfile can be left to decode a file that it has opened."""
    # FFmpeg knows the speakers of the other formats.
    knows_speakers = file.channels <= 2 or file.format in ("WAV", "WAVEX", "RF64", "RAW")
    # In a Vorbis stream that was cut from a longer one, and starts before time zero, every seek goes wrong.
    starts_early = file.subtype == "VORBIS" and "nonsensical" in file.extra_info
    return 0 < file.frames < _UNKNOWN_LENGTH and "MPEG" not in file.subtype and knows_speakers and not starts_early


class SoundFileDecoder:
    def __init__(self, content: Content, file: soundfile.SoundFile, samples: Samples | None, last_page: int) -> None:
        """`last_page` is the number of samples in the last page of an Ogg file."""
        check_rate(file.samplerate, content.name)
        self._content, self._file = content, file
        mask = samples.channel_mask if samples else 0
        self._mix = masked_stereo_mix(file.channels, mask) if file.channels > 2 else None
        # A seek into the last page of a Vorbis stream lands late, by the padding that is cut from its end.
        self._last_seek = max(0, file.frames - last_page - _VORBIS_BLOCK) if file.subtype == "VORBIS" else file.frames
        self.sample_rate, self.channels, self.declared_frames = file.samplerate, file.channels, file.frames

    @property
    def frames(self) -> int:
        """Indexing asks for this. A file at another scale is refused then, or its quiet parts would be trained on."""
        if self._file.subtype in ("FLOAT", "DOUBLE"):
            for middle in islice(self.blocks(max(0, self._file.frames - BLOCK) // 2), 1):
                check_level(middle, self._content.name, rest=self.blocks())
        return self._file.frames

    def blocks(self, start: int = 0, size: int = BLOCK) -> Iterator[np.ndarray]:
        if start >= self._file.frames:
            return
        from_the_beginning = start == 0
        with suppress(soundfile.LibsndfileError):
            self._seek(start)
            while len(block := self._file.read(min(size, self._file.frames - start), "float32", always_2d=True)):
                start += len(block)
                yield block if self._mix is None else block @ self._mix
        if start < self._file.frames:
            yield from self._rest(start)
        # Files of one length that were joined end as the first declares, and only a search of all bytes finds them.
        if from_the_beginning and self._file.format == "FLAC" and self._content.surveyed(flac.later_streams):
            self._content.problems.append("is several FLAC files that were joined, and only the first was read")

    def _seek(self, start: int) -> None:
        # Even zero is sought: until then libsndfile misplaces an Opus stream that starts after time zero.
        reached = self._file.seek(min(start, self._last_seek)) if self._file.seekable() else 0
        for skipped in range(reached, start, BLOCK):
            self._file.read(min(BLOCK, start - skipped), "float32")

    def _rest(self, start: int) -> Iterator[np.ndarray]:
        """libsndfile gives up at the first damaged frame of a FLAC file, whereas FFmpeg goes on after it."""
        if self._file.format != "FLAC":
            raise CodecError(f"{self._content.name} is damaged after {start / self.sample_rate:.2f} s.")
        self._content.problems.append(BAD_PACKETS)
        with open_ffmpeg(self._content) as decoder:
            for block in between(decoder.blocks(start), 0, self._file.frames - start):
                start += len(block)
                yield block
        if start == 0:
            raise CodecError(f"{self._content.name} is damaged: none of its frames can be decoded.")
        # The header of the last frame has confirmed the length, so frames that are lost at the end are a gap too.
        yield from silence(self._file.frames - start, min(2, self._file.channels), self.sample_rate)
