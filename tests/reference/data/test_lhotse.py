"""Manifests that Lhotse wrote give the samples and the transcripts that Lhotse loads."""

import lhotse
import numpy as np
import pytest
from lhotse.kaldi import export_to_kaldi

from codec import CodecError
from codec.data import sources
from tests.support.corpora import TEXTS, write_audio

pytestmark = pytest.mark.reference


@pytest.fixture
def manifests(tmp_path):
    """A mono file, a stereo file, and a recording with a file for each channel. Some times fall between samples."""
    for name, numbers in {"mono.flac": [0], "stereo.wav": [1, 2], "left.wav": [3], "right.wav": [4]}.items():
        write_audio(tmp_path / "audio" / name, *numbers)
    mono, stereo, left = (
        lhotse.Recording.from_file(tmp_path / "audio" / name) for name in ("mono.flac", "stereo.wav", "left.wav")
    )
    right = lhotse.AudioSource("file", [1], str(tmp_path / "audio/right.wav"))
    pair = lhotse.Recording("pair", [*left.sources, right], left.sampling_rate, left.num_samples, left.duration)
    spans = [
        ("mono", 0.0000625, 1.0001875, 0),
        ("mono", 2.34567, 1.65433, 0),
        ("stereo", 0.3, 0.7, 0),
        ("stereo", 1.1, 1.23456, 1),
        ("stereo", 3, 0.5, [0, 1]),
        ("pair", 0.5, 1, 1),
    ]
    supervisions = [
        lhotse.SupervisionSegment(f"s{number}", *span, text=TEXTS[number % 3], speaker="a")
        for number, span in enumerate(spans)
    ]
    return lhotse.RecordingSet.from_recordings([mono, stereo, pair]), lhotse.SupervisionSet.from_segments(supervisions)


def read(source):
    found = sources.index(str(source))
    assert found.left_out == []
    return {item.name: (np.concatenate(list(item.blocks())).T, item.text) for item in found.recordings}


def assert_same(ours, theirs):
    assert ours.keys() == theirs.keys()
    for name, (audio, text) in theirs.items():
        np.testing.assert_array_equal(ours[name][0], audio, strict=True)
        assert ours[name][1] == text


def utterances(manifests):
    return lhotse.CutSet.from_manifests(*manifests).trim_to_supervisions(keep_overlapping=False).to_eager()


@pytest.mark.parametrize("name", ["cuts.jsonl.gz", "cuts.jsonl", "cuts.json", "cuts.json.gz"])
def test_cuts_give_what_lhotse_loads(manifests, tmp_path, name):
    cuts = utterances(manifests)
    assert {type(cut).__name__ for cut in cuts} == {"MonoCut", "MultiCut"}
    cuts.to_file(tmp_path / name)
    assert_same(read(tmp_path / name), {cut.id: (cut.load_audio(), cut.supervisions[0].text) for cut in cuts})


def test_windows_have_a_transcript_only_if_they_hold_all_of_it(manifests, tmp_path):
    cuts = lhotse.CutSet.from_manifests(*manifests).filter(lambda cut: cut.recording_id == "mono")
    windows = cuts.cut_into_windows(1.5).to_eager()
    windows.to_file(tmp_path / "cuts.jsonl.gz")
    texts = zip(windows, [TEXTS[0], None, None], strict=True)
    assert_same(read(tmp_path / "cuts.jsonl.gz"), {cut.id: (cut.load_audio(), text) for cut, text in texts})


def test_recordings_and_supervisions_give_what_lhotse_loads(manifests, tmp_path):
    recordings, supervisions = manifests
    (folder := tmp_path / "manifests").mkdir()
    recordings.to_file(folder / "talks_recordings_dev.jsonl.gz")
    supervisions.to_file(folder / "talks_supervisions_dev.jsonl.gz")
    loaded = {
        item.id: (recordings[item.recording_id].load_audio(item.channel, item.start, item.duration), item.text)
        for item in supervisions
    }
    assert_same(read(folder), loaded)
    in_one_file = recordings.filter(lambda item: item.id != "pair").to_eager()
    in_one_file.to_file(tmp_path / "recordings.jsonl")
    assert_same(read(tmp_path / "recordings.jsonl"), {item.id: (item.load_audio(), None) for item in in_one_file})


def test_a_kaldi_folder_that_lhotse_exported_gives_its_supervisions(tmp_path):
    write_audio(tmp_path / "talk.wav", 0)
    recording = lhotse.Recording.from_file(tmp_path / "talk.wav")
    supervisions = [
        lhotse.SupervisionSegment(f"s{number}", "talk", 1.25 * number, 1.125, text=text, speaker="a")
        for number, text in enumerate(TEXTS)
    ]
    manifests = lhotse.RecordingSet.from_recordings([recording]), lhotse.SupervisionSet.from_segments(supervisions)
    export_to_kaldi(*manifests, tmp_path / "data")
    loaded = {item.id: (recording.load_audio(0, item.start, item.duration), item.text) for item in supervisions}
    assert_same(read(tmp_path / "data"), loaded)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda cut: cut.perturb_speed(1.1), r"has transforms \(Speed\)"),
        (lambda cut: cut.perturb_volume(2), r"has transforms \(Volume\)"),
        (lambda cut: cut.resample(16000), r"has transforms \(Resample\)"),
        (lambda cut: cut.pad(10), "is a MixedCut"),
        (lambda cut: cut.mix(cut.with_id("other"), offset_other_by=1), "is a MixedCut"),
    ],
)
def test_a_cut_that_only_lhotse_can_make_is_refused(manifests, tmp_path, change, reason):
    lhotse.CutSet.from_cuts([change(manifests[0]["mono"].to_cut())]).to_file(tmp_path / "cuts.jsonl.gz")
    with pytest.raises(CodecError, match=reason):
        sources.index(str(tmp_path / "cuts.jsonl.gz"))
