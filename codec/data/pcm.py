"""16-bit PCM as it comes down a pipe, with a WAV header or without."""

import re
import struct
import warnings

import numpy as np

from codec.data.decoders import mpeg_frames
from codec.errors import CodecError, CodecWarning

_FULL_SCALE = 32768
_PCM, _FLOAT, _EXTENSIBLE = 1, 3, 0xFFFE
_MAX_HEADER_BYTES = 1 << 24
_MAX_TAG_BYTES = 1 << 16
_UNKNOWN_SIZE = 0x7F00_0000
"""A program that writes to a pipe gives a size of at least this, or of zero."""
_WAV_START = re.compile(b"(RIFF|RF64)....WAVE", re.DOTALL)
_OTHER_FORMATS = {
    b"fLaC": "FLAC",
    b"OggS": "Ogg",
    b"ID3\2": "MP3",
    b"ID3\3": "MP3",
    b"ID3\4": "MP3",
    b"FORM": "AIFF",
    b"RIFX": "big-endian WAV",
    b".snd": "AU",
    b"caff": "CAF",
    b"\x1aE\xdf\xa3": "Matroska",
    b"ECDC": ".ecdc",
}


def describe(sample_rate: int, channels: int) -> str:
    layout = "mono" if channels == 1 else "stereo"
    return f"16-bit little-endian PCM at {sample_rate} Hz, {layout}"


def alsa_flags(sample_rate: int, channels: int) -> str:
    return f"-f S16_LE -r {sample_rate} -c {channels}"


def to_bytes(audio: np.ndarray) -> bytes:
    """Interleaved samples from [channels, samples], clipped at full scale."""
    return np.clip(np.rint(audio.T * _FULL_SCALE), -_FULL_SCALE, _FULL_SCALE - 1).astype("<i2").tobytes()


def wav_header(sample_rate: int, channels: int) -> bytes:
    """For audio of unknown length, with the sizes that arecord gives it."""
    size, sample_bytes = 1 << 31, 2 * channels
    layout = struct.pack("<IHHIIHH", 16, _PCM, channels, sample_rate, sample_rate * sample_bytes, sample_bytes, 16)
    return b"RIFF" + struct.pack("<I", size + 36) + b"WAVEfmt " + layout + b"data" + struct.pack("<I", size)


class Parser:
    """Takes bytes that are cut anywhere."""

    def __init__(self, sample_rate: int, channels: int) -> None:
        self._sample_rate, self._channels = sample_rate, channels
        self._bytes = b""
        self._past_header = False
        self._declared: int | None = None
        """The bytes of audio that a WAV header still promises."""
        self._tag_bytes = 0
        self._tags = b""
        """The first of the bytes after that audio."""

    def push(self, data: bytes) -> np.ndarray:
        """The [channels, samples] that these bytes complete."""
        self._bytes += data
        if not (self._past_header or self._skip_header()):
            return self._take(0)
        if self._declared is None:
            return self._take(len(self._bytes))
        audio = self._take(min(len(self._bytes), self._declared))
        self._declared -= 2 * audio.size
        if self._declared < 2 * self._channels and len(self._bytes) >= 4:
            if not self._tag_bytes and not _is_tag(self._bytes):
                self._declared = None  # The header's size was wrong.
                return np.concatenate([audio, self._take(len(self._bytes))], axis=-1)
            self._tags += self._bytes[: _MAX_TAG_BYTES - len(self._tags)]
            self._tag_bytes, self._bytes = self._tag_bytes + len(self._bytes), b""
        return audio

    def flush(self) -> np.ndarray:
        """The rest, at the end of the input."""
        if not self._past_header and self._bytes.startswith((b"RIFF", b"RF64")):
            raise CodecError("The input ends inside its WAV header.")
        if _WAV_START.search(self._tags):
            _warn("the input holds several WAV files, and only the first was read. Give raw PCM to join recordings.")
        elif self._tag_bytes > _MAX_TAG_BYTES:
            _warn(f"{self._tag_bytes:,} bytes after the end that the WAV header gives were not read as audio.")
        if self._tag_bytes:
            self._bytes = b""
        audio = self._take(len(self._bytes))
        if self._bytes:
            _warn(f"the input ends inside a sample, so its last {len(self._bytes)} byte(s) were left out.")
        return audio

    def _take(self, size: int) -> np.ndarray:
        size -= size % (2 * self._channels)
        taken, self._bytes = self._bytes[:size], self._bytes[size:]
        return np.frombuffer(taken, "<i2").reshape(-1, self._channels).T / np.float32(_FULL_SCALE)

    def _skip_header(self) -> bool:
        """Whether enough has arrived to know where the samples start."""
        given = self._bytes
        if len(given) < 12:
            return False
        if kind := "MP4" if given[4:8] == b"ftyp" else _OTHER_FORMATS.get(given[:4]):
            raise self._refusal(f"The input is in the {kind} format")
        if given[:4] not in (b"RIFF", b"RF64") or given[8:12] != b"WAVE":
            # An MP3 need not have a tag. Raw samples seldom look like a frame, and then wait only for the next one.
            if is_mpeg := mpeg_frames.opens_stream(given):
                raise self._refusal("The input is in the MP3 or AAC format")
            self._past_header = is_mpeg is not None
            return self._past_header
        start = 12
        while len(given) >= start + 8:
            name, size = struct.unpack_from("<4sI", given, start)
            start += 8
            if name == b"data":
                self._bytes, self._past_header = given[start:], True
                self._declared = size if 0 < size < _UNKNOWN_SIZE else None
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


def _is_tag(following: bytes) -> bool:
    return following.startswith((b"ID3", b"TAG")) or all(32 <= byte < 127 for byte in following[:4])


def _warn(message: str) -> None:
    warnings.warn(message, CodecWarning, stacklevel=3)
