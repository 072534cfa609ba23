"""The two libraries that decode audio files, behind one interface.

libsndfile seeks exactly and quickly, so it gets every file that it reads correctly. FFmpeg gets the rest:
AAC and video, FLAC of 12 bits or unknown length, streamed WAV, surround sound, whose layout it knows, and MP3, which
libsndfile garbles at the start of each block that is read.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, Protocol

import numpy as np
import soundfile

from codec.errors import CodecError

BLOCK = 1 << 16
SAMPLE_RATES = range(100, 6_144_001)
_UNKNOWN_LENGTH = 1 << 60
AUDIO_SUFFIXES = frozenset({
    ".3gp", ".aac", ".ac3", ".aif", ".aifc", ".aiff", ".amr", ".ape", ".au", ".avi", ".caf", ".flac", ".m4a", ".m4b",
    ".mka", ".mkv", ".mov", ".mp2", ".mp3", ".mp4", ".oga", ".ogg", ".opus", ".sph", ".w64", ".wav", ".wave", ".webm",
    ".wma", ".wv",
})  # fmt: skip


def is_audio_name(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in AUDIO_SUFFIXES


def check_rate(sample_rate: int, name: str) -> None:
    """A few kilobytes that claim 1 Hz would be resampled to gigabytes."""
    if sample_rate not in SAMPLE_RATES:
        raise CodecError(
            f"{name} claims a sample rate of {sample_rate:,} Hz. The limits are {SAMPLE_RATES[0]} and "
            f"{SAMPLE_RATES[-1]:,} Hz."
        )


class Decoder(Protocol):
    sample_rate: int
    declared_frames: int
    """Zero if the file does not say."""

    @property
    def frames(self) -> int:
        """The declared length, or else a count, which uses the decoder up. Lossy formats may end a little earlier."""

    def blocks(self, start: int = 0, size: int = BLOCK) -> Iterator[np.ndarray]:
        """Float32 [samples, 1 or 2 channels], from `start` to the end."""


class _SoundFile:
    def __init__(self, file: soundfile.SoundFile) -> None:
        self._file, self.sample_rate, self.frames = file, file.samplerate, file.frames
        self.declared_frames = self.frames

    def blocks(self, start: int = 0, size: int = BLOCK) -> Iterator[np.ndarray]:
        if self._file.seekable():
            self._file.seek(start)
        else:
            for skipped in range(0, start, BLOCK):
                self._file.read(min(BLOCK, start - skipped))
        while len(block := self._file.read(size, "float32", always_2d=True)):
            yield block


class _FFmpeg:
    def __init__(self, container: Any) -> None:
        self._container, self._stream = container, container.streams.best("audio")
        self.sample_rate = self._stream.codec_context.sample_rate
        seconds = (self._stream.duration or 0) * self._stream.time_base or (container.duration or 0) / 1e6
        self.declared_frames = round(seconds * self.sample_rate)

    @property
    def frames(self) -> int:
        # For a file without samples, FFmpeg guesses a few milliseconds from the size of its headers.
        return self.declared_frames if self.declared_frames > self.sample_rate else sum(map(len, self.blocks()))

    def blocks(self, start: int = 0, size: int = BLOCK) -> Iterator[np.ndarray]:
        stream, origin = self._stream, self._stream.start_time or 0
        # A lossy decoder needs a run-up after a seek.
        seek = start > self.sample_rate
        if seek:
            self._container.seek(origin + int((start / self.sample_rate - 0.25) / stream.time_base), stream=stream)
        position = 0
        for frame in self._float_frames():
            if seek and frame.pts is not None:
                position, seek = (
                    round((frame.pts * frame.time_base - origin * stream.time_base) * self.sample_rate),
                    False,
                )
            block = frame.to_ndarray().reshape(frame.samples, -1)[max(0, start - position) :]
            position += frame.samples
            if len(block):
                yield block if block.shape[1] <= 2 else block @ _stereo_mix(frame.layout)

    def _float_frames(self) -> Iterator[Any]:
        import av

        resampler, form = None, None
        for frame in self._container.decode(self._stream):
            # Joined recordings can change their rate or layout on the way.
            if resampler is None or form != (frame.format.name, frame.layout.name, frame.rate):
                yield from resampler.resample(None) if resampler else ()
                resampler = av.AudioResampler("flt", rate=self.sample_rate)
                form = frame.format.name, frame.layout.name, frame.rate
            yield from resampler.resample(frame)
        yield from resampler.resample(None) if resampler else ()


def usual_stereo_mix(channels: int) -> np.ndarray:
    """The [channels, 2] downmix of a file that has this many channels and does not name its speakers."""
    import av

    return _stereo_mix(av.AudioLayout(f"{channels} channels"))


def _stereo_mix(layout: Any) -> np.ndarray:
    """ITU-R BS.775's downmix, scaled so that it cannot clip: centre and surrounds at -3 dB, and no LFE."""
    import av

    if all(channel.name == "NONE" for channel in layout.channels):
        # The file does not name its speakers: assume the usual ones for their number, if there are any.
        with suppress(ValueError):
            layout = av.AudioLayout(f"{len(layout.channels)}c")

    def gains(name: str) -> tuple[float, float]:
        if name.startswith("LFE"):
            return 0, 0
        gain = 1 if name in ("FL", "FR") else 0.5**0.5
        side = name.removesuffix("C")[-1:]
        return gain * (side != "R"), gain * (side != "L")

    mix = np.array([gains(channel.name) for channel in layout.channels], np.float32)
    return mix / mix.sum(0).max()


@contextmanager
def open_decoder(path: Path, name: str | None = None) -> Iterator[Decoder]:
    """`name` is what messages call the file."""
    name = name or str(path)
    if not path.is_file():
        raise CodecError(f"{name} is a folder, not an audio file." if path.is_dir() else f"{name} does not exist.")
    with path.open("rb") as content, open_content(content, name) as decoder:
        yield decoder


@contextmanager
def open_content(content: BinaryIO, name: str) -> Iterator[Decoder]:
    """Decode a seekable binary file that is open already, such as a member of an archive."""
    try:
        file = soundfile.SoundFile(content)
    except (soundfile.LibsndfileError, TypeError):  # TypeError: the name ends in .raw
        file = None
    if file is not None:
        with file:
            if 0 < file.frames < _UNKNOWN_LENGTH and file.channels <= 2 and "MPEG" not in file.subtype:
                check_rate(file.samplerate, name)
                try:
                    yield _SoundFile(file)
                except soundfile.LibsndfileError as error:
                    raise CodecError(f"{name} is damaged: {error.error_string}") from None
                return
    with _open_ffmpeg(content, name) as decoder:
        yield decoder


@contextmanager
def _open_ffmpeg(content: BinaryIO, name: str) -> Iterator[Decoder]:
    import av

    if content.seek(0, os.SEEK_END) == 0:
        raise CodecError(f"{name} is empty.")
    content.seek(0)
    try:
        # A playlist must not make FFmpeg open an address.
        with av.open(content, "r", options={"protocol_whitelist": "file"}) as container:
            stream: Any = container.streams.best("audio")
            if stream is None or stream.codec_context is None or not stream.codec_context.sample_rate:
                raise CodecError(f"{name} holds no sound.")
            check_rate(stream.codec_context.sample_rate, name)
            yield _FFmpeg(container)
    except av.FFmpegError as error:
        raise CodecError(f"{name} is not audio, or is damaged: {error.strerror}.") from None
