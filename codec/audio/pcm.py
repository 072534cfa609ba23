"""16-bit PCM as it comes down a pipe, bare or as any number of WAV files in a row."""

import math
import re
import struct
import warnings
from typing import Any

import numpy as np

from codec.audio.decoders.content import tag_size
from codec.errors import CodecError, CodecWarning

_FULL_SCALE = 32768
_PCM, _FLOAT, _EXTENSIBLE = 1, 3, 0xFFFE
_MAX_HEADER_BYTES = 1 << 24
_OPENING_BYTES = 16
"""Enough to tell a header, a tag and samples apart."""
_MPEG_BYTES = 1 << 13
"""Enough for three frames of MP3 or AAC."""
_UNKNOWN_SIZE = 0x7F00_0000
"""A program that writes to a pipe gives a size of at least this, or of zero."""
_WAV_START = re.compile(b"(RIFF|RF64)....WAVE", re.DOTALL)
_WAV_START_CUT_SHORT = re.compile(rb"(RIF?|RF6?|(RIFF|RF64)(.{0,4}|....(W|WA|WAV)))\Z", re.DOTALL)
_CHUNK_NAME = re.compile(rb"\w{3}[\w ]")
_OTHER_FORMATS = {
    b"fLaC": "FLAC", b"OggS": "Ogg", b"ID3\2": "MP3", b"ID3\3": "MP3", b"ID3\4": "MP3", b"FORM": "AIFF", b".snd": "AU",
    b"RIFX": "big-endian WAV", b"caff": "CAF", b"\x1aE\xdf\xa3": "Matroska", b"ECDC": ".ecdc",
}  # fmt: skip
_MPEG_HEADER = re.compile(rb"\xff[\xe2\xe3\xf0-\xf5\xf9-\xfd]")


def describe(sample_rate: int, channels: int) -> str:
    layout = "mono" if channels == 1 else "stereo"
    return f"16-bit little-endian PCM at {sample_rate} Hz, {layout}"


def alsa_flags(sample_rate: int, channels: int) -> str:
    return f"-f S16_LE -r {sample_rate} -c {channels}"


def to_integers(audio: np.ndarray) -> np.ndarray:
    """The nearest 16-bit values, clipped at full scale."""
    return np.clip(np.rint(audio * _FULL_SCALE), -_FULL_SCALE, _FULL_SCALE - 1).astype("<i2")


def to_bytes(audio: np.ndarray) -> bytes:
    """Interleaved samples from [channels, samples]."""
    return to_integers(audio.T).tobytes()


def wav_header(sample_rate: int, channels: int) -> bytes:
    """For audio of unknown length, with the sizes that arecord gives it."""
    size, sample_bytes = 1 << 31, 2 * channels
    layout = struct.pack("<IHHIIHH", 16, _PCM, channels, sample_rate, sample_rate * sample_bytes, sample_bytes, 16)
    return b"RIFF" + struct.pack("<I", size + 36) + b"WAVEfmt " + layout + b"data" + struct.pack("<I", size)


class Parser:
    """Takes bytes that are cut anywhere.

    A header's size says only where to expect tags. Programs that write to a pipe cannot know it, so samples may go on
    after it, and the next header may come before it.
    """

    def __init__(self, sample_rate: int, channels: int) -> None:
        self._sample_rate, self._channels = sample_rate, channels
        self._bytes = b""
        self._samples_left: float = 0
        """The bytes of samples until the next header or tag is expected."""
        self._skipping = 0
        """The bytes that are left of a tag."""
        self._after_samples: int | None = None
        """The bytes that the latest WAV file says it has after its samples. None before the first header."""

    def push(self, data: bytes) -> np.ndarray:
        """The [channels, samples] that these bytes complete."""
        self._bytes += data
        return self._read(ended=False)

    def flush(self) -> np.ndarray:
        """The rest, at the end of the input."""
        audio = self._read(ended=True)
        if self._bytes:
            _warn(f"the input ends inside a sample, so its last {len(self._bytes)} byte(s) were left out.")
        return audio

    def _read(self, ended: bool) -> np.ndarray:
        pieces = [b""]
        while True:
            self._bytes, self._skipping = self._bytes[self._skipping :], max(0, self._skipping - len(self._bytes))
            if self._samples_left:
                pieces.append(self._take_samples(ended))
                if self._samples_left:
                    break
            elif not self._bytes or not self._open(ended):
                break
        return np.frombuffer(b"".join(pieces), "<i2").reshape(-1, self._channels).T / np.float32(_FULL_SCALE)

    def _take_samples(self, ended: bool) -> bytes:
        """Those up to the next header, or to bytes that may turn out to begin one."""
        given = self._bytes
        header = _WAV_START.search(given)
        doubtful = None if ended else _WAV_START_CUT_SHORT.search(given, max(0, len(given) - _OPENING_BYTES))
        end = int(min(self._samples_left, found.start() if (found := header or doubtful) else len(given)))
        size = end - end % (2 * self._channels)
        self._samples_left -= size
        if self._samples_left < 2 * self._channels:
            self._samples_left = 0
        elif header:
            self._samples_left, self._skipping = 0, end - size
            if self._skipping:
                _warn(f"a WAV file in the input ends inside a sample, so its last {end - size} byte(s) were left out.")
        self._bytes = given[size:]
        return given[:size]

    def _open(self, ended: bool) -> bool:
        """Find out what starts here: a WAV file, a tag or samples. Returns whether enough has arrived for that."""
        given = self._bytes
        if len(given) < _OPENING_BYTES and not ended:
            return False
        if _WAV_START.match(given) or (ended and given.startswith((b"RIFF", b"RF64")) and len(given) < 12):
            is_whole = self._skip_header()
            if ended and not is_whole:
                raise CodecError("The input ends inside its WAV header.")
            return is_whole
        if self._after_samples is not None and (size := _tag_size(given, self._after_samples)):
            self._skipping, self._after_samples = size, max(0, self._after_samples - size)
            return True
        if kind := "MP4" if given[4:8] == b"ftyp" else _OTHER_FORMATS.get(given[:4]):
            raise self._refusal(f"The input is in the {kind} format")
        # An MP3 need not have a tag. Raw samples seldom look like a frame, and then wait only for the next ones.
        if is_mpeg := _is_mpeg(given):
            raise self._refusal("The input is in the MP3 or AAC format")
        if is_mpeg is None and not ended:
            return False
        self._samples_left = math.inf
        return True

    def _skip_header(self) -> bool:
        """Whether enough has arrived to know where the samples start."""
        given, start = self._bytes, 12
        while len(given) >= start + 8:
            name, size = struct.unpack_from("<4sI", given, start)
            start += 8
            if name == b"data":
                file_size = 8 + int.from_bytes(given[4:8], "little")
                self._skipping, self._samples_left = start, size if 0 < size < _UNKNOWN_SIZE else math.inf
                self._after_samples = max(0, file_size - start - size) if file_size < _UNKNOWN_SIZE else 0
                return True
            if start + size > _MAX_HEADER_BYTES:
                raise CodecError("The input's WAV header is damaged: it has no audio in its first 16 MiB.")
            if name == b"fmt " and len(given) >= start + size:
                self._check_format(given[start : start + size].ljust(26, b"\0"))
            start += size + size % 2
        return False

    def _check_format(self, chunk: bytes) -> None:
        encoding, channels, rate, _, _, bits = struct.unpack_from("<HHIIHH", chunk)
        if encoding == _EXTENSIBLE:
            (encoding,) = struct.unpack_from("<H", chunk, 24)
        if (encoding, bits, rate, channels) != (_PCM, 16, self._sample_rate, self._channels):
            kind = {_PCM: "PCM", _FLOAT: "floating point"}.get(encoding, "compressed audio")
            raise self._refusal(f"The input is a WAV of {bits}-bit {kind} at {rate} Hz with {channels} channel(s)")

    def _refusal(self, found: str) -> CodecError:
        rate, channels = self._sample_rate, self._channels
        return CodecError(
            f"{found}, and the model needs {describe(rate, channels)}. "
            f"Record with `arecord {alsa_flags(rate, channels)}`, "
            f"or convert with `ffmpeg -i FILE -f s16le -ar {rate} -ac {channels} -`."
        )


def _tag_size(given: bytes, left_of_file: int) -> int:
    """The bytes of the tag or chunk that starts here, after a WAV file's samples. Zero if these are more samples."""
    size = 8 + int.from_bytes(given[4:8], "little")
    # Two loud samples can look like a chunk's name, so the file's size must confirm any but the usual ones.
    if given[:4] in (b"LIST", b"id3 ", b"ID3 ") or (_CHUNK_NAME.match(given) and size <= left_of_file):
        return size + size % 2
    return tag_size(given)


def _is_mpeg(given: bytes) -> bool | None:
    """Whether the bytes start with three frames of MP3 or AAC, or None if it takes more of them to tell."""
    if not _MPEG_HEADER.match(given):
        return False
    import av

    parser: Any = av.CodecContext.create("mp3" if given[1] & 6 else "aac", "r")
    starts = [bytes(packet)[:2] for packet in parser.parse(given[:_MPEG_BYTES])]
    return starts[:3] == 3 * [given[:2]] or (None if len(given) < _MPEG_BYTES else False)


def _warn(message: str) -> None:
    warnings.warn(message, CodecWarning, stacklevel=3)
