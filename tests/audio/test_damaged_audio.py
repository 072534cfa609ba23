"""A damaged audio file gives all of its audio, a warning or one error, and a corpus gives few warnings."""

import gc
import warnings
import weakref

import numpy as np
import pytest
import soxr

from codec import CodecError
from codec.audio import damage
from codec.audio.decoders import open_decoder
from codec.config import resolve
from codec.data import sources
from codec.data.clips import ClipSampler
from codec.errors import CodecWarning
from tests.support.audio_files import FORMATS, RATE, by_ffmpeg, damaged, decoded, encoded, sweep
from tests.support.cases import relative_error

KINDS = ["flip", "cut", "hole", "zeros", "junk"]


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize(
    "seeds", [range(10), pytest.param(range(10, 160), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_damage_never_gives_shorter_audio_in_silence(tmp_path, capfd, suffix, seeds):
    data = encoded(suffix, sweep(1.5))
    (path := tmp_path / f"a.{suffix}").write_bytes(data)
    length, noticed = len(decoded(path)[0]), 0
    for seed in seeds:
        path = tmp_path / f"{seed}.{suffix}"
        path.write_bytes(damaged(data, KINDS[seed % len(KINDS)], np.random.default_rng(seed)))
        try:
            audio, complaints = decoded(path)
        except CodecError as error:
            audio, complaints = [], [str(error)]
        assert len(complaints) <= 1 and all(str(path) in complaint for complaint in complaints)
        # A file without any samples is refused by whatever reads it.
        assert complaints or len(audio) >= length or len(audio) == 0, seed
        noticed += len(complaints)
        path.unlink()
    assert noticed >= len(seeds) // 2 and capfd.readouterr().err == ""


@pytest.mark.parametrize("suffix", [suffix for suffix in FORMATS if suffix != "m4a"])
def test_a_file_that_is_cut_short_gives_what_is_left_and_is_indexed_at_that_length(tmp_path, suffix):
    data = encoded(suffix, sweep(4))
    (path := tmp_path / f"a.{suffix}").write_bytes(data)
    whole = decoded(path)[0]
    path.write_bytes(data[: len(data) * 3 // 4])
    audio, (complaint,) = decoded(path)
    assert "cut short" in complaint and RATE / 2 < len(audio) < len(whole)
    assert relative_error(audio[: RATE // 2], whole[: RATE // 2]) < 0.01
    with pytest.warns(CodecWarning, match="cut short"):
        assert [recording.frames for recording in sources.index(str(path)).recordings] == [len(audio)]


@pytest.mark.parametrize("suffix", ["ogg", "opus", "webm", "flac", "mp3"])
def test_the_audio_after_a_damaged_middle_is_read(tmp_path, suffix):
    audio = sweep(11)
    data = encoded(suffix, audio)
    middle = len(data) * 3 // 5
    (path := tmp_path / f"a.{suffix}").write_bytes(data[:middle] + bytes(1000) + data[middle + 1000 :])
    found, complaints = decoded(path)
    assert len(complaints) == 1 and len(found) > len(audio) / 2
    last_pitch = np.abs(np.fft.rfft(found[-RATE // 10 :])).argmax() * 10
    assert last_pitch == pytest.approx(2490, abs=20)


@pytest.mark.parametrize(
    ("container", "encoder", "faults"),
    [
        ("avi", "mp2", "cut hole zeros"),
        ("asf", "mp2", "cut hole zeros joined"),
        ("caf", "pcm_s16be", "cut hole joined"),
        ("ac3", "ac3", "hole"),
        ("mpegts", "mp2", "hole"),
        ("ipod", "aac", "joined"),
        ("aiff", "pcm_s16be", "joined"),
        ("au", "pcm_s16be", "joined"),
    ],
)
def test_rarer_containers_warn_of_lost_audio_and_only_then(tmp_path, container, encoder, faults):
    data = by_ffmpeg(container, encoder, sweep(2))
    half = len(data) // 2
    forms = {
        "whole": data,
        "cut": data[: half + 101],
        "hole": data[:half] + data[half + half // 2 :],
        "zeros": data[:half] + bytes(len(data) - half),
        "joined": data + data,
    }
    for fault in ["whole", *faults.split()]:
        (tmp_path / fault).write_bytes(forms[fault])
        assert len(decoded(tmp_path / fault)[1]) == (fault != "whole"), fault


def test_an_mp3_whose_last_frame_became_zeros_is_not_taken_for_a_padded_one(tmp_path):
    data = encoded("mp3", sweep(1))
    last = data.rindex(data[:2])
    (path := tmp_path / "a.mp3").write_bytes(data[:last].ljust(len(data), b"\0"))
    assert "is cut short or damaged" in decoded(path)[1][0]


def test_a_changed_bit_in_the_last_frame_of_a_flac_is_noticed(tmp_path):
    data = bytearray(encoded("flac", np.random.default_rng(0).uniform(-0.9, 0.9, 6000)))
    data[-100] ^= 1
    (path := tmp_path / "a.flac").write_bytes(data)
    assert "some of its frames cannot be decoded" in decoded(path)[1][0]


def cut_short_corpus(folder, count, suffix="wav", rate=8000):
    data = encoded(suffix, sweep(2, rate), rate)
    for number in range(count):
        (folder / f"{number:02}.{suffix}").write_bytes(data[: len(data) // 2 + 2 * number])


def test_an_index_names_a_few_damaged_files_and_counts_all_also_from_its_cache(tmp_path, monkeypatch):
    cut_short_corpus(tmp_path, 30)
    said = []
    for _ in range(2):
        with pytest.warns(CodecWarning) as caught:
            assert len(sources.index(str(tmp_path)).recordings) == 30
        said.append([str(warning.message) for warning in caught])
        monkeypatch.setattr("codec.audio.decoders._open", None)
    assert said[0] == said[1] and len(said[0]) == damage.FILES_NAMED + 2
    assert "00.wav is cut short" in said[0][0] and said[0][-1] == "30 audio files had problems in all."


@pytest.mark.parametrize("readers", ["data.threads=3", "data.workers=2"])
def test_a_file_is_reported_once_however_many_clips_are_drawn(tmp_path, readers):
    cut_short_corpus(tmp_path, 3)
    with damage.collected():
        sampler = ClipSampler(sources.index(str(tmp_path)).recordings, resolve("tiny", [readers]))
    with pytest.warns(CodecWarning) as caught, damage.limited(), sampler.batches(range(5), range(8)) as batches:
        assert len(list(batches)) == 5
    assert len(caught) == 3


def test_a_command_warns_once_of_each_file(tmp_path, ok):
    (tmp_path / "in").mkdir()
    cut_short_corpus(tmp_path / "in", 2)
    output = ok("prepare", tmp_path / "in", tmp_path / "out")
    assert output.count("Warning: ") == output.count(".wav is cut short") == 2


def test_a_clip_that_fails_leaves_no_resampler_behind(tmp_path, monkeypatch):
    """One that is still alive at the program's exit makes soxr print a page about leaks."""
    made = []

    class Watched(soxr.ResampleStream):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            made.append(weakref.ref(self))

    (path := tmp_path / "a.mp3").write_bytes(data := encoded("mp3", sweep(4)))
    sampler = ClipSampler(sources.index(str(path)).recordings, resolve("tiny"))
    path.write_bytes(data[: len(data) // 2])
    monkeypatch.setattr(soxr, "ResampleStream", Watched)
    gc.disable()
    try:
        with warnings.catch_warnings(action="ignore"):
            sampler.batch(0, range(12))
        assert len(sampler.unreadable) == 1 and len(made) > 12 and not any(reference() for reference in made)
    finally:
        gc.enable()


def test_an_error_is_not_joined_by_a_warning(tmp_path):
    cut_short_corpus(tmp_path, 1)
    with warnings.catch_warnings(action="error"), pytest.raises(KeyError), open_decoder(tmp_path / "00.wav"):
        raise KeyError
