"""A clip of an MP3 is found quickly, and holds what a read from the beginning gives."""

import io

import numpy as np
import pytest
import soundfile

from codec.audio import damage
from codec.audio.decoders import mp3, open_content, open_decoder
from tests.support.audio_files import by_ffmpeg, sweep

SECONDS, CLIP = 12, 3000


def lame(rate, channels, mode, compression=0.5):
    audio = np.tile(sweep(SECONDS, rate)[:, None], channels)
    audio[rate : 3 * rate] = np.random.default_rng(0).uniform(-0.5, 0.5, (2 * rate, channels))
    soundfile.write(file := io.BytesIO(), audio, rate, format="MP3", bitrate_mode=mode, compression_level=compression)
    return file.getvalue()


def without_summary(rate):
    return by_ffmpeg("mp3", "libmp3lame", sweep(SECONDS, rate), rate, write_xing="0")


def whole(data):
    with open_content(io.BytesIO(data), "a.mp3") as decoder:
        return np.concatenate(list(decoder.blocks()))


def assert_clips_are_those_of(expected, data):
    for start in np.linspace(1, len(expected) - CLIP - 1, 23).astype(int).tolist():
        with open_content(io.BytesIO(data), "a.mp3") as decoder:
            blocks, clip = decoder.blocks(start, CLIP), expected[:0]
            while len(clip) < CLIP:
                clip = np.concatenate([clip, next(blocks)])
        np.testing.assert_allclose(clip[:CLIP], expected[start:][:CLIP], atol=1e-6)


@pytest.mark.parametrize(
    "make",
    [
        lambda: lame(32000, 2, "VARIABLE"),
        lambda: lame(16000, 1, "VARIABLE"),
        lambda: without_summary(22050),
        lambda: lame(24000, 2, "CONSTANT", compression=0.99),
    ],
    ids=["stereo", "mono", "no summary", "lowest bitrate"],
)
def test_a_clip_is_that_part_of_the_whole(make):
    assert_clips_are_those_of(whole(data := make()), data)


@pytest.mark.parametrize(
    "make",
    [lambda: lame(44100, 1, "CONSTANT"), lambda: by_ffmpeg("mp3", "libmp3lame", sweep(SECONDS, 22050), 22050)],
    ids=["lame", "ffmpeg"],
)
def test_at_a_constant_bitrate_the_frames_before_a_clip_are_not_counted(monkeypatch, make):
    expected = whole(data := make())
    monkeypatch.delattr(mp3, "_stride_offsets")
    assert_clips_are_those_of(expected, data)


def test_a_large_file_is_walked_once_for_all_its_clips(tmp_path, monkeypatch):
    expected, walks, walk = whole(data := lame(16000, 1, "VARIABLE")), [], mp3._stride_offsets
    (path := tmp_path / "a.mp3").write_bytes(data)
    monkeypatch.setattr(mp3, "_LARGE_BYTES", 1000)
    monkeypatch.setattr(mp3, "_stride_offsets", lambda *arguments: walks.append(1) or walk(*arguments))
    for start in (150_000, 5, 90_000):
        with open_decoder(path) as decoder:
            np.testing.assert_allclose(np.concatenate(list(decoder.blocks(start))), expected[start:], atol=1e-6)
    assert len(walks) == 1


@pytest.mark.parametrize("fault", ["joined", "stray bytes", "zeros", "cut"])
def test_clips_on_both_sides_of_something_irregular_keep_their_places(fault):
    data = lame(16000, 1, "VARIABLE")
    half = len(data) // 2
    data = {
        "joined": without_summary(16000) + data,
        "stray bytes": data[:half] + b"-" * 77 + data[half:],
        "zeros": data[:half] + bytes(2000) + data[half + 2000 :],
        "cut": data[:half],
    }[fault]
    with damage.collected():
        expected = whole(data)
    with damage.collected() as reports:
        assert_clips_are_those_of(expected, data)
    assert fault == "cut" or bool(reports) == (fault != "joined")
