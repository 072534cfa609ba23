"""Audio files in each common format, made from a signal in which no part resembles another."""

import io
import warnings

import av
import numpy as np
import soundfile

from codec.audio.decoders import open_decoder
from codec.errors import CodecWarning

RATE = 48000
BY_LIBSNDFILE = {
    "wav": {"format": "WAV"},
    "aiff": {"format": "AIFF"},
    "flac": {"format": "FLAC"},
    "mp3": {"format": "MP3"},
    "ogg": {"format": "OGG"},
    "opus": {"format": "OGG", "subtype": "OPUS"},
}
BY_FFMPEG = {"webm": ("webm", "libopus"), "m4a": ("ipod", "aac"), "aac": ("adts", "aac")}
FORMATS = [*BY_LIBSNDFILE, *BY_FFMPEG]


def sweep(seconds, rate=RATE):
    return (0.5 * np.sin(2 * np.pi * np.cumsum(np.linspace(200, 2500, round(seconds * rate))) / rate)).astype("f4")


def encoded(suffix, audio, rate=RATE):
    """The bytes of a file of mono `audio`."""
    if suffix in BY_FFMPEG:
        return by_ffmpeg(*BY_FFMPEG[suffix], audio, rate)
    soundfile.write(file := io.BytesIO(), audio, rate, **BY_LIBSNDFILE[suffix])
    return file.getvalue()


def by_ffmpeg(container_format, encoder, audio, rate=RATE, layout="mono", **options):
    with av.open(file := io.BytesIO(), "w", container_format, options={"fflags": "bitexact", **options}) as container:
        settings = {"aac": {"aac_coder": "fast"}, "vorbis": {"strict": "experimental"}}.get(encoder, {})
        stream = container.add_stream(encoder, rate, layout=layout, options=settings)
        planes = np.tile(audio, (len(av.AudioLayout(layout).channels), 1))
        frame = av.AudioFrame.from_ndarray(planes, "fltp", layout)
        frame.sample_rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode()])
    return file.getvalue()


def decoded(path, start=0):
    """The first channel of a file from `start` on, and the warnings that reading it gave."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", CodecWarning)
        with open_decoder(path) as decoder:
            audio = np.concatenate([np.zeros(0, "f4"), *(block[:, 0] for block in decoder.blocks(start))])
    return audio, [str(warning.message) for warning in caught]


def damaged(data, kind, random):
    """`data` with one fault. A third of them fall in the first 600 bytes, where the headers are."""
    place = int(random.integers(1, 600 if random.random() < 1 / 3 else len(data)))
    size = int(random.integers(1, 3000))
    before, after = data[:place], data[place:]
    return {
        "flip": before + bytes([after[0] ^ 1 << int(random.integers(8))]) + after[1:],
        "cut": before,
        "hole": before + after[size:],
        "zeros": before + bytes(len(after[:size])) + after[size:],
        "junk": before + random.bytes(size) + after,
    }[kind]
