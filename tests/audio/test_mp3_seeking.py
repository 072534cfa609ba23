"""A clip of an MP3 is found without a survey of the file, and holds what a read from the beginning gives."""

import io

import numpy as np
import pytest
import soundfile

from codec.audio import damage
from codec.audio.decoders import mpeg_frames, mpeg_seeking, open_content
from codec.audio.decoders.content import Content
from tests.support.audio_files import by_ffmpeg, sweep

SECONDS, CLIP = 12, 3000


def lame(rate, channels, mode):
    audio = np.tile(sweep(SECONDS, rate)[:, None], channels)
    audio[rate : 3 * rate] = np.random.default_rng(0).uniform(-0.5, 0.5, (2 * rate, channels))
    soundfile.write(file := io.BytesIO(), audio, rate, format="MP3", bitrate_mode=mode, compression_level=0.5)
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
        lambda: by_ffmpeg("mp2", "mp2", sweep(SECONDS, 44100), 44100),
    ],
    ids=["stereo", "mono", "no summary", "mp2"],
)
def test_a_clip_needs_no_survey(monkeypatch, make):
    expected = whole(data := make())
    monkeypatch.delattr(mpeg_frames, "survey")
    assert_clips_are_those_of(expected, data)


@pytest.mark.parametrize(
    "make",
    [lambda: lame(44100, 1, "CONSTANT"), lambda: by_ffmpeg("mp3", "libmp3lame", sweep(SECONDS, 22050), 22050)],
    ids=["lame", "ffmpeg"],
)
def test_at_a_constant_bitrate_the_frames_before_a_clip_are_not_counted(monkeypatch, make):
    expected = whole(data := make())
    monkeypatch.delattr(mpeg_frames, "survey")
    monkeypatch.delattr(mpeg_seeking, "later_marks")
    assert_clips_are_those_of(expected, data)


def test_a_file_that_is_too_large_to_walk_for_each_clip_gives_the_same_clips(monkeypatch):
    monkeypatch.setattr(mpeg_seeking, "_MAX_WALKED_BYTES", 1000)
    assert_clips_are_those_of(whole(data := lame(16000, 1, "VARIABLE")), data)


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


@pytest.mark.parametrize("joined", [False, True])
def test_a_survey_that_jumps_over_frames_finds_what_a_look_at_each_does(monkeypatch, joined):
    data = (without_summary(16000) if joined else b"") + lame(16000, 1, "VARIABLE")
    content = Content(io.BytesIO(data), "a.mp3", len(data))
    quick = mpeg_frames.survey(content)
    monkeypatch.setattr(mpeg_frames, "later_marks", lambda *_: iter(()))
    assert quick == mpeg_frames.survey(content) and len(quick.runs) == 1 + joined
