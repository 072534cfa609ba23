"""From a folder to clips."""

import numpy as np
import pytest
import soundfile

from codec import CodecError, read_audio
from codec.config import resolve
from codec.data import SAMPLE, corpus, sources, split
from codec.data.clips import ClipSampler, read_clip, spread
from tests.support.cases import MUSIC, relative_error


def constant(path, level, seconds, rate=8000):
    soundfile.write(path, np.full(round(seconds * rate), level), rate, "FLOAT")


def sampler(folder, *overrides):
    return ClipSampler(sources.index(str(folder)).recordings, resolve("tiny", overrides))


def test_a_clip_depends_only_on_seed_step_and_example():
    whole = sampler(SAMPLE).batch(7, range(8))
    with sampler(SAMPLE, "data.threads=3", "train.batch_size=16").batches(range(6, 9), [5, 6]) as batches:
        np.testing.assert_array_equal(list(batches)[1], whole[5:7])
    assert not np.array_equal(sampler(SAMPLE, "train.seed=1").batch(7, range(8)), whole)
    assert len({clip.tobytes() for clip in whole}) == 8


def test_a_resampled_clip_is_that_part_of_the_resampled_file():
    (recording,) = sources.index(str(MUSIC)).recordings
    clip = read_clip(recording, 44100, 4000, 16000, 1)
    assert relative_error(clip[:, 0], read_audio(MUSIC, 16000, 1)[0, 16000:20000]) < 1e-3


def test_clips_follow_duration_and_short_files_are_padded(tmp_path):
    constant(tmp_path / "long.wav", 0.5, 0.45)
    constant(tmp_path / "short.WAV", 0.25, 0.05)
    clips = sampler(tmp_path).batch(1, range(400))[..., 0]
    short = clips[clips[:, 0] == 0.25]
    assert 20 < len(short) < 60
    assert (short[:, :400] == 0.25).all() and not short[:, 400:].any()


def test_gain_stays_in_range_and_never_clips(tmp_path):
    constant(tmp_path / "a.wav", 0.8, 1)
    levels = sampler(tmp_path, "data.gain_db=[-6,6]").batch(1, range(100))[:, 0, 0]
    assert 0.4 < levels.min() < 0.45 and levels.max() == pytest.approx(1)


def test_speed_moves_the_pitch_within_its_range_and_fills_the_clip(tmp_path):
    soundfile.write(tmp_path / "tone.wav", 0.5 * np.sin(np.arange(16000) * 2 * np.pi * 1000 / 8000), 8000)
    clips = sampler(tmp_path, "data.speed=[0.5,1.5]", "data.clip_seconds=0.5").batch(1, range(60))[..., 0]
    hertz = 2 * np.abs(np.fft.rfft(clips)).argmax(-1)
    assert 498 <= hertz.min() < 560 and 1400 < hertz.max() <= 1502
    assert np.abs(clips[:, -20:]).max(-1).min() > 0.4
    with pytest.raises(CodecError, match=r"speed=\[1.2, 0.8\] must be \[lowest, highest\]"):
        sampler(tmp_path, "data.speed=[1.2,0.8]")


def test_half_of_the_clips_have_their_sign_flipped(tmp_path):
    constant(tmp_path / "a.wav", 0.5, 1)
    levels = sampler(tmp_path, "data.flip_sign=true").batch(1, range(100))[:, 0, 0]
    assert set(levels) == {-0.5, 0.5} and 35 < (levels < 0).sum() < 65


def test_bad_files_are_left_out_or_drawn_again(tmp_path):
    for name in "abc":
        constant(tmp_path / f"{name}.wav", 0.5, 1)
    constant(tmp_path / "nan.wav", np.nan, 1)
    (tmp_path / "empty.wav").touch()
    (tmp_path / "text.flac").write_text("not audio")
    (tmp_path / "notes.txt").write_text("not looked at")
    assert len(sources.index(str(tmp_path)).left_out) == 3
    indexed = sampler(tmp_path)
    constant(tmp_path / "b.wav", np.nan, 1)
    assert (indexed.batch(1, range(30)) == 0.5).all()


def test_a_mostly_unreadable_or_empty_folder_is_an_error(tmp_path):
    with pytest.raises(CodecError, match="holds no audio files"):
        sources.index(str(tmp_path))
    (tmp_path / "empty.wav").touch()
    with pytest.raises(CodecError, match=r"1 of the 1 files .* cannot be read"):
        sources.index(str(tmp_path))


def test_the_split_is_by_file_and_holds_as_the_corpus_grows():
    recordings = [corpus.Recording("1.wav", "", 8000, 8000, identity=str(number)) for number in range(2000)]
    held = split.held_out(recordings, 0.05)
    assert 70 < sum(held) < 130 and split.held_out(recordings[:1000], 0.05) == held[:1000]
    assert sorted(split.held_out(recordings[:2], 0.001)) == [False, True]
    assert split.held_out(recordings[:1], 0.5) == [False]


def test_fixed_clips_cover_all_files_or_spread_over_them(tmp_path):
    for number in range(5):
        constant(tmp_path / f"{number}.wav", number / 8, 2)
    recordings = sources.index(str(tmp_path)).recordings
    assert [8 * clip.read(8000, 1)[0, 0] for clip in spread(recordings, 1, 64)] == [0, 0, 1, 1, 2, 2, 3, 3, 4, 4]
    assert [8 * clip.read(8000, 1)[0, 0] for clip in spread(recordings, 1, 3)] == [0, 2, 4]


def test_clips_are_drawn_at_the_rate_of_the_decoder(tmp_path):
    soundfile.write(tmp_path / "high.wav", 0.5 * np.sin(np.arange(16000) * 2 * np.pi * 6000 / 16000), 16000)
    *strides, last = resolve("tiny").model.strides
    decoder = ["model.decoder.sample_rate=16000", f"model.decoder.strides={[*strides, 2 * last]}"]
    (clip,) = sampler(tmp_path, "data.clip_seconds=0.5", *decoder).batch(1, [0])[..., 0]
    assert len(clip) == 8000 and 2 * np.abs(np.fft.rfft(clip)).argmax() == 6000
