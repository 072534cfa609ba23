"""`codec eval` with --decoded, --save-audio and --whole."""

import json
import os
import shutil
import signal as signals
import tempfile
from pathlib import Path

import numpy as np
import pytest
import soundfile
from scipy import signal

import codec
from codec.audio.reading import resample
from codec.data.corpus import Recording
from codec.evaluation import alignment, clips, decoded, opus, page, perceptual
from codec.formats import native
from tests.support.cases import LIKE_24KHZ, SPEECH, disk_full_at, random_model

SPOKEN = codec.read_audio(SPEECH, 16000, 1)[0]
SCORES = "si_snr", "mel_distance", "stft_distance"


def write(name, audio, rate=16000):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(name, resample(audio[None], 16000, rate, 1)[0], rate)


def results(out="evaluation"):
    return json.loads(Path(out, "scores.json").read_text())["results"]


@pytest.fixture(autouse=True)
def source(tmp_path, monkeypatch):
    """Three recordings. Clips are of one second, so that the first is cut, and only the quick scores are taken."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(clips, "SECONDS", 1)
    monkeypatch.setattr(perceptual, "available", lambda visqol: {})
    write("source/one/a.flac", SPOKEN[:35000])
    write("source/two/a.flac", SPOKEN[40000:52000])
    write("source/b.v1.wav", SPOKEN[60000:75000])
    rows = [{"audio_filepath": "source/one/a.flac", "offset": start, "duration": 0.7} for start in (0.3, 1.25)]
    Path("segments.jsonl").write_text("\n".join(map(json.dumps, rows)))


@pytest.mark.parametrize("arguments", [["source"], ["source", "--whole"], ["segments.jsonl"]], ids=" ".join)
def test_saved_audio_scores_as_its_system_did(ok, arguments):
    native.save(random_model(LIKE_24KHZ), Path("model"))
    ok("eval", *arguments, "-m", "model", "--save-audio")
    saved = [results()[1], results()[-1]]
    assert saved[0]["audio"] == "audio/model-3-kbps" and saved[1]["codec"] == "Opus"
    output = ok("eval", *arguments, *(f"--decoded=evaluation/{row['audio']}" for row in saved))
    assert "Warning" not in output and " minus " in output
    for before, after in zip(saved, results(), strict=True):
        assert [after[key] for key in SCORES] == pytest.approx([before[key] for key in SCORES], rel=1e-6)


@pytest.mark.parametrize("arguments", [["source"], ["source", "--whole"], ["segments.jsonl"]], ids=" ".join)
def test_outputs_of_any_rate_and_extension_are_matched_and_aligned(ok, arguments):
    write("theirs/one/a.wav", np.pad(SPOKEN[:35000], (400, 0)), 44100)
    write("theirs/two/a.flac.aiff", np.pad(SPOKEN[40000:52000], (400, 0)), 48000)
    write("theirs/source/b.v1.flac", -SPOKEN[60080:75000])
    if arguments == ["segments.jsonl"]:
        write("theirs/one/a.wav", np.pad(SPOKEN[:35000], (400, 0)))
        shutil.rmtree("theirs/two"), shutil.rmtree("theirs/source")
    output = ok("eval", *arguments, "--decoded", "theirs@12")
    theirs, baseline = results()
    assert "Warning" not in output and "delay of 25.0 ms" in output and "theirs minus Opus" in output
    assert all(clip["si_snr"] > 15 and round(clip["delay_seconds"], 4) in (0.025, -0.005) for clip in theirs["clips"])
    assert theirs["kbps"] == 12 and baseline["kbps"] == pytest.approx(12, rel=0.01)


def test_a_vocoder_is_aligned_by_its_loudness_and_noise_is_not_moved():
    noise = np.random.default_rng(0).standard_normal(len(SPOKEN))
    whispered = noise * np.abs(signal.hilbert(SPOKEN))
    assert alignment.delay(SPOKEN[None], np.pad(whispered, (9000, 7000))[None], 16000) == pytest.approx(1000, abs=32)
    assert alignment.delay(SPOKEN[None], np.pad(noise, 8000)[None], 16000) == 0
    assert alignment.delay(SPOKEN[None], np.pad(0 * noise, 8000)[None], 16000) == 0


def test_missing_spare_short_and_doubled_files_are_named(ok, refused):
    assert "nothing to score" in refused("eval", "source")
    command = "eval", "source", "--decoded", "theirs"
    assert "theirs does not exist" in refused(*command)
    shutil.copytree("source", "theirs")
    assert "'fast' is not a bitrate" in refused("eval", "source", "--decoded", "theirs@fast")
    # The other speaker's file of the same name must not stand in for it.
    Path("theirs/one/a.flac").rename("theirs/one/c.flac")
    message = refused(*command)
    assert "no audio for 2 of the 4 clips" in message and "needs one/a " in message and "one/c.flac" in message
    write("theirs/one/a.wav", SPOKEN[:4000])
    output = ok(*command)
    assert "such as one/c.flac" in output and "a.wav lasts 0.2 s, and its original 2.2 s" in output
    write("theirs/one/a.ogg", SPOKEN[:35000])
    assert "both one/a.ogg and one/a.wav" in refused(*command)


def test_a_folder_that_is_named_twice_is_not_compared_with_itself():
    one, two = Path("source/one"), Path("source/two")
    arguments = ["source/one", "source/two", "source/one@8", str(two.absolute()), "source/two/../one@8.0"]
    assert decoded.parse_all(arguments) == [(two, None), (one, 8)]
    assert decoded.parse_all(["source/one@6", "source/one@8"]) == [(one, 6), (one, 8)]


def test_saved_audio_replaces_only_saved_audio(ok, refused):
    command = "eval", "source", "--decoded", "source", "--save-audio"
    ok(*command), ok(*command, "--whole")
    assert sorted(path.name for path in Path("evaluation/audio/source/one").iterdir()) == ["a.wav"]
    assert "would replace it" in refused(*command, "--decoded", "evaluation/audio/source")
    assert "Choose an --out outside it" in refused(*command, "--out", "source/scores")
    write(mine := Path("evaluation/audio/source/one/a.wav"), SPOKEN[:999])
    assert f"{mine} is not from codec eval" in refused(*command) and soundfile.info(mine).frames == 999


def test_any_name_gives_a_file_of_its_own_inside_the_folder():
    names = ["a.wav", "a.flac", "A.ogg", "../up.wav", "/root.wav", ".hidden/a.wav", "twice", "twice"]
    recordings = [Recording(name, name, 16000, 16000, str(number)) for number, name in enumerate(names)]
    files = [clips.FileNames(recordings).of(excerpt) for excerpt in clips.choose(recordings, 100, whole=True)]
    assert len({file.casefold() for file in files}) == len(names) and not any("/" in file for file in files)


def test_whole_recordings_have_a_limit():
    with pytest.raises(codec.CodecError, match="up to 3,600 s"):
        clips.choose([Recording("day.flac", "day.flac", 16000, 16000 * 86400, "0")], 100, whole=True)


@pytest.mark.parametrize("given", ["exact", "exact.jsonl"])
def test_an_exact_copy_at_another_rate_is_exact_in_every_clip(ok, given):
    Path("exact").mkdir(), Path("copy").mkdir()
    soundfile.write("exact/a.wav", resample(SPOKEN[None, :48000], 16000, 22050, 1)[0], 22050, "FLOAT")
    soundfile.write("copy/a.wav", codec.read_audio("exact/a.wav", 16000, 1)[0], 16000, "FLOAT")
    # These start between two samples of the copy, and their ends are in silence, which any resampler keeps.
    if given == "exact.jsonl":
        faded = codec.read_audio("exact/a.wav", 22050, 1)[0] * np.sin(np.arange(66150) * np.pi / 15001) ** 4
        soundfile.write("exact/a.wav", faded, 22050, "FLOAT")
        soundfile.write("copy/a.wav", codec.read_audio("exact/a.wav", 16000, 1)[0], 16000, "FLOAT")
        rows = [{"audio_filepath": "exact/a.wav", "offset": n * 15001 / 22050, "duration": 0.68} for n in (1, 2, 3)]
        Path(given).write_text("\n".join(map(json.dumps, rows)))
    ok("eval", given, "--decoded", "copy")
    assert [clip["si_snr"] > 80 for clip in results()[0]["clips"]] == [True] * 3


def test_a_delay_of_whole_samples_at_a_higher_rate_is_taken_out_exactly(ok):
    Path("late").mkdir()
    soundfile.write("late/b.v1.wav", np.pad(codec.read_audio("source/b.v1.wav", 44100, 1)[0], (101, 0)), 44100, "FLOAT")
    ok("eval", "source/b.v1.wav", "--decoded", "late")
    assert results()[0]["si_snr"] > 40 and results()[0]["clips"][0]["delay_seconds"] == 101 / 44100


@pytest.mark.parametrize("given", ["voices", "voices/anna"])
def test_a_file_in_another_speakers_folder_is_not_taken(ok, refused, given):
    write("voices/anna/1.wav", SPOKEN[:9000]), write("theirs/bob/1.wav", SPOKEN[9000:18000])
    assert "no audio for 1 of the 1 clips" in refused("eval", given, "--decoded", "theirs")
    write("theirs/anna/1.wav", SPOKEN[:9000])
    assert "such as bob/1.wav" in ok("eval", given, "--decoded", "theirs") and results()[0]["si_snr"] > 80


def test_a_decoded_folder_inside_the_source_is_named(refused):
    write("source/decoded/b.v1.wav", SPOKEN[60000:75000])
    assert "lies inside the source" in refused("eval", "source", "--decoded", "source/decoded")


def test_a_narrow_or_mono_system_does_not_lower_the_rate_of_the_others(ok):
    speech, noise = SPOKEN[8000:20000], 0.01 * np.random.default_rng(0).standard_normal((12000, 2))
    stereo = np.stack([speech, SPOKEN[40000:52000]], axis=1)
    write("narrow/a.wav", stereo.mean(1), 8000), write("high/a.wav", speech, 48000), Path("wide").mkdir()
    soundfile.write("a.wav", stereo, 16000), soundfile.write("wide/a.wav", stereo + noise, 16000)
    ok("eval", "a.wav", "--decoded", "wide")
    (alone,) = results()
    assert "at 16000 Hz" in ok("eval", "a.wav", "--decoded", "wide", "--decoded", "narrow", "--decoded", "high")
    wide, narrow, _ = results()
    assert wide == alone and narrow["stft_distance"] > wide["stft_distance"]


def test_saved_audio_does_not_replace_a_file_that_the_list_names(ok, refused):
    ok("eval", "source", "--decoded", "source", "--save-audio")
    Path("l.txt").write_text(f"{(saved := Path('evaluation/audio/Original/b.v1.wav'))}\n")
    assert "would replace it" in refused("eval", "l.txt", "--decoded", "source", "--save-audio") and saved.exists()


def test_opus_at_its_floor_is_labelled_with_its_true_rate(ok):
    ok("eval", "source", "--decoded", "source@1.5", "--decoded", "source@2", "--save-audio")
    row = results()[-1]
    assert row["bandwidths"] == [1.5, 2] and row["audio"] == f"audio/Opus-{row['kbps']:.2f}-kbps"
    assert f">Opus, {row['kbps']:.2f} kbps<" in Path("evaluation/report.html").read_text()


def test_a_command_that_fails_leaves_the_earlier_evaluation_whole_and_nothing_else(ok, run, refused, monkeypatch):
    def everything():
        return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}

    Path("temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", os.path.abspath("temporary"))
    ok("eval", "source/two", "--decoded", "source/two", "--save-audio")
    before, command = everything(), ("eval", "source/b.v1.wav", "--decoded", "source@12", "--save-audio")
    with disk_full_at(57_000):
        assert f"in {tempfile.tempdir}: File too large" in refused(*command)
    with disk_full_at(70_000):  # Only the page is larger.
        assert "Could not write evaluation: File too large" in refused(*command)
    assert everything() == before
    for module, name in (opus, "round_trip"), (page, "render"):
        with monkeypatch.context() as patch:
            patch.setattr(module, name, lambda *_: signals.raise_signal(signals.SIGTERM))
            assert run(*command)[0] == 143 and everything() == before


def test_a_signal_between_the_files_does_not_part_them(ok, run, monkeypatch):
    ok("eval", "source/two", "--decoded", "source/two")
    replace = Path.replace

    def interrupted(path, target):
        replace(path, target)
        if target == Path("evaluation/scores.json"):
            signals.raise_signal(signals.SIGTERM)

    monkeypatch.setattr(Path, "replace", interrupted)
    assert run("eval", "source/one", "--decoded", "source/one")[0] == 143
    assert all("source/one" in Path("evaluation", name).read_text() for name in ("scores.json", "report.html"))
