"""Ordinary audio files read at their right length and level."""

import csv
import os
from pathlib import Path

import av
import numpy as np
import pytest
import soundfile

from codec import read_audio
from codec.data import sources
from codec.data.clips import read_clip
from tests.support.cases import relative_error

RATE = 48000
TONE = (0.5 * np.sin(2 * np.pi * np.cumsum(np.linspace(200, 900, 3 * RATE)) / RATE)).astype(np.float32)
COLLECTION = Path(os.environ.get("CODEC_AUDIO_FORMATS", "unset")) / "expected.tsv"


def with_ffmpeg(path, encoder, planes, layout, video=False):
    with av.open(str(path), "w") as container:
        picture = container.add_stream("mpeg4", 5, width=16, height=16) if video else None
        stream = container.add_stream(encoder, RATE, layout=layout)
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(planes), "fltp", layout)
        frame.sample_rate, frame.pts = RATE, 0
        container.mux([*stream.encode(frame), *stream.encode()])
        if picture:
            container.mux([*picture.encode(av.VideoFrame(16, 16, "yuv420p")), *picture.encode()])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.wav", {"subtype": "PCM_U8"}),
        ("A.WAV", {"subtype": "PCM_24", "format": "WAVEX"}),
        ("big endian.wav", {"endian": "BIG"}),
        ("音.wav", {"subtype": "DOUBLE", "format": "RF64"}),
        ("really-flac.mp3", {"format": "FLAC"}),
        ("really-wav.raw", {"format": "WAV"}),
        ("a.mp3", {}),
        ("a.ogg", {}),
        ("a.opus", {"format": "OGG", "subtype": "OPUS"}),
        ("a.aiff", {}),
    ],
)
def test_files_from_libsndfile(tmp_path, name, options):
    soundfile.write(tmp_path / name, TONE, RATE, **options)
    assert relative_error(read_audio(tmp_path / name, RATE, 2), np.stack([TONE, TONE])) < 0.06


@pytest.mark.parametrize(
    ("name", "encoder", "video"),
    [("a.m4a", "aac", False), ("http:film.mp4", "aac", True), ("a.webm", "libopus", False)],
)
def test_files_from_ffmpeg_whole_and_in_part(tmp_path, name, encoder, video):
    with_ffmpeg(tmp_path / name, encoder, TONE[None], "mono", video)
    audio = read_audio(tmp_path / name, RATE, 1)[0]
    assert len(TONE) <= len(audio) <= len(TONE) + 1024 and relative_error(audio[: len(TONE)], TONE) < 0.1
    (recording,) = sources.index(str(tmp_path)).recordings
    clip = read_clip(recording, 2 * RATE, 4000, RATE, 1)[:, 0]
    assert relative_error(clip, audio[2 * RATE :][:4000]) < 0.01


def test_a_streamed_wav_whose_header_says_it_is_empty(tmp_path):
    soundfile.write(path := tmp_path / "a.wav", TONE, RATE)
    data = path.read_bytes()
    path.write_bytes(data[:4] + bytes(4) + data[8:40] + bytes(4) + data[44:])
    assert relative_error(read_audio(path, RATE, 1)[0], TONE) < 1e-3


def test_stereo_mixes_to_mono_and_lengths_round_up(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.tile([0.5, -0.25], (1001, 1)), 44100)
    audio = read_audio(tmp_path / "a.wav", 24000, 1)
    assert audio.shape == (1, 545) and audio[0, 270] == pytest.approx(0.125, abs=1e-3)


@pytest.mark.parametrize(("suffix", "kind"), [("wav", "WAVEX"), ("flac", "FLAC")])
def test_surround_mixes_to_stereo(tmp_path, suffix, kind):
    soundfile.write(tmp_path / f"a.{suffix}", np.repeat(0.5 * np.eye(6), 10, axis=0), RATE, format=kind)
    gains = read_audio(tmp_path / f"a.{suffix}", RATE, 2)[:, ::10] * 2 * (1 + 2**0.5)
    half = 0.5**0.5  # Left, right, centre, LFE, left surround, right surround:
    np.testing.assert_allclose(gains, [[1, 0, half, 0, half, 0], [0, 1, half, 0, 0, half]], atol=1e-3)


@pytest.mark.parametrize("channels", [3, 9, 16])
def test_other_channel_counts_reach_both_sides(tmp_path, channels):
    soundfile.write(tmp_path / "a.wav", np.full((100, channels), 0.5), RATE)
    np.testing.assert_allclose(read_audio(tmp_path / "a.wav", RATE, 2), 0.5, atol=0.1)


@pytest.mark.skipif(not COLLECTION.exists(), reason="CODEC_AUDIO_FORMATS names no folder with an expected.tsv")
def test_a_collection_of_real_files():
    for row in csv.DictReader(COLLECTION.read_text().splitlines(), delimiter="\t"):
        assert read_audio(COLLECTION.parent / row["file"], int(row["rate"]), 2).shape == (2, int(row["frames"])), row[
            "file"
        ]
