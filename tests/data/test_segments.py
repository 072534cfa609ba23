"""Segments of recordings: what they hold, their side of the validation split, and their way through `prepare`."""

import json
import shutil
import tarfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

from codec import CodecError
from codec.config import resolve
from codec.data import preparing, sources, split
from codec.data.corpus import Recording
from codec.data.segments import segment_of
from codec.runs import used_recordings
from codec.runs.folder import Run
from codec.training.inputs import Inputs
from codec.training.report.display import Display
from tests.support import corpora
from tests.support.corpora import RATE, heard, ramp, write_audio, write_lines
from tests.support.paths import STORED


@pytest.fixture
def whole(tmp_path):
    write_audio(tmp_path / "talk.flac", 0)
    return sources.index(str(tmp_path / "talk.flac")).recordings[0]


def test_a_segment_reads_from_any_place_and_never_beyond_its_end(whole):
    segment = segment_of(whole, 0.5, 1.5)
    assert (segment.name, segment.path, segment.seconds) == ("talk.flac#0.5-2", whole.path, 1.5)
    for start, size in ((0, 1 << 16), (7, 1000), (11999, 5), (12000, 5)):
        blocks = [np.zeros((0, 1)), *segment.blocks(start, size)]
        np.testing.assert_array_equal(np.concatenate(blocks)[:, 0], ramp(0)[4000 + start : 16000])
    inner = segment_of(segment, 1, None)
    assert (inner.offset, inner.seconds, inner.whole_identity) == (1.5, 0.5, whole.identity)


def test_a_segment_is_clipped_to_its_file_within_half_a_second(whole):
    assert segment_of(whole, 3, 1.5).frames == RATE
    for start, seconds in ((3, 1.51), (4, 0.1), (-0.1, 1), (1, 0), (1, -1), (5, None), (0, np.inf), (np.nan, 1)):
        with pytest.raises(CodecError, match=r"talk\.flac, which lasts 4 s"):
            segment_of(whole, start, seconds)


def test_a_segment_of_a_file_that_has_shrunk_is_an_error(whole, tmp_path):
    segment = segment_of(whole, 1, 2)
    write_audio(tmp_path / "talk.flac", 0, seconds=2)
    with pytest.raises(CodecError, match="ends 1 s before its segment"):
        list(segment.blocks())


def test_a_segments_identity_is_that_of_its_audio_and_times_alone():
    whole = Recording("a.wav", "/a.wav", 16000, 160000, "0" * 24)
    segment = segment_of(whole, 0.5, 2)
    assert segment.identity == "1f23b19e8fc2e75859e9d16a"
    assert segment_of(replace(whole, path="/b.wav"), 0.5, 2, name="b", text="Hello").identity == segment.identity
    others = [segment_of(whole, 0.5, 2.1), segment_of(whole, 0.6, 2), segment_of(whole, 0.5, 2, channel=1), whole]
    assert all(item.identity != segment.identity and item.location != segment.location for item in others)


def test_a_file_is_hashed_once_for_all_its_segments_until_it_changes(whole, tmp_path, monkeypatch):
    hashed, checksum = [], Recording.checksum
    monkeypatch.setattr(Recording, "checksum", lambda item: hashed.append(item) or checksum(item))
    segments = [segment_of(whole, start, 1) for start in range(4)]
    before = {item.checksum() for item in segments}
    assert len(before) == 4 and len(hashed) == 1
    write_audio(tmp_path / "talk.flac", 1, seconds=5)
    assert before.isdisjoint(item.checksum() for item in segments) and len(hashed) == 2


spans = st.lists(st.tuples(st.integers(0, 1), st.integers(0, 12), st.integers(1, 8)), max_size=8)


@given(spans, spans)
def test_recordings_overlap_if_they_share_a_second_of_one_file(first, second):
    def segments(spans):
        return [segment_of(Recording("", "", RATE, 20 * RATE, str(file)), *times) for file, *times in spans]

    def seconds(file, start, length):
        return {(file, second) for second in range(start, start + length)}

    taken = set().union(*(seconds(*span) for span in second))
    assert split.overlapping(segments(first), segments(second)) == [bool(taken & seconds(*span)) for span in first]


def manifest(path, spans):
    rows = [
        {"audio_filepath": f"audio/{file}.wav", "offset": start, "duration": seconds, "text": f"{file} at {start}"}
        for file, start, seconds in spans
    ]
    for file in {file for file, *_ in spans}:
        write_audio(path.parent / f"audio/{file}.wav", file)
    return str(write_lines(path, rows))


def inputs(*sources, earlier=None, **data):
    return Inputs(resolve("tiny", [], {"data": {"sources": list(sources), **data}}), Display(quiet=True), earlier)


def files_of(recordings):
    return {item.text.split()[0] for item in recordings}


def test_segments_of_one_recording_fall_on_one_side_in_all_sources(tmp_path):
    first = manifest(tmp_path / "a.json", [(file, start, 1) for file in range(8) for start in range(3)])
    second = manifest(tmp_path / "b.json", [(file, 3, 1) for file in range(8)])
    found = inputs(first, second, valid_share=0.4)
    assert len(found.training) + len(found.held_out) == 32 and len(files_of(found.held_out)) > 1
    assert files_of(found.training).isdisjoint(files_of(found.held_out))
    by_files = inputs(str(tmp_path / "audio"), valid_share=0.4)
    assert {item.path for item in by_files.held_out} == {item.path for item in found.held_out}


def test_a_run_remembers_the_side_of_a_recording_that_is_cut_anew(tmp_path):
    source = manifest(tmp_path / "a.json", [(file, start, 1) for file in range(8) for start in range(2)])
    settings = resolve("tiny", [], {"data": {"sources": [source]}}).data
    listed = sources.index(source).recordings
    # This is the opposite of the split that the identities give.
    sides = split.held_out(listed, settings.valid_share)
    training, held_out = ([item for item, held in zip(listed, sides, strict=True) if held == side] for side in (1, 0))
    (tmp_path / "run").mkdir()
    used_recordings.write(run := Run(tmp_path / "run"), training, held_out, None)
    manifest(tmp_path / "a.json", [(file, start, 1) for file in range(8) for start in range(4)])
    resumed = inputs(source, earlier=used_recordings.EarlierData.of(run, settings))
    assert files_of(resumed.held_out) == files_of(held_out) and files_of(resumed.training) == files_of(training)
    assert resumed.changes == {"new": 16, "gone": 0, "changed_sides": 0}


def test_what_overlaps_a_validation_segment_is_not_trained_on(tmp_path):
    source = manifest(tmp_path / "train.json", [(0, 0, 1), (0, 1, 1), (0, 1.5, 1), (0, 2, 1), (1, 1, 1)])
    valid = manifest(tmp_path / "dev.json", [(0, 1, 1)])
    assert [item.text for item in inputs(source, valid=valid).training] == ["0 at 0", "0 at 2", "1 at 1"]
    assert [item.name for item in inputs(str(tmp_path / "audio"), valid=valid).training] == ["1.wav"]
    assert [item.text for item in inputs(source, valid=str(tmp_path / "audio/0.wav")).training] == ["1 at 1"]


def test_prepare_keeps_segments_transcripts_and_the_split(ok, tmp_path, monkeypatch):
    monkeypatch.setattr(preparing, "RECORD_SECONDS", 1)
    corpora.lhotse_cuts(tmp_path / "corpus")
    silence = [{"start": 0, "duration": 1, "text": ""}]
    cuts = [corpora.lhotse_cut(0), corpora.lhotse_cut(1, supervisions=[]), corpora.lhotse_cut(2, supervisions=silence)]
    source, prepared = str(write_lines(tmp_path / "corpus/cuts.jsonl", cuts)), str(tmp_path / "prepared")
    assert "holds 3 segments (4 s)" in ok("prepare", source, prepared)
    original, before = heard(source), inputs(source)
    assert [item.name for item in inputs(source, valid=write_overlap(tmp_path)).training] == ["u0", "u2"]
    assert [item.name for item in inputs(prepared, valid=write_overlap(tmp_path)).training] == ["u0", "u2"]
    shutil.rmtree(tmp_path / "corpus")
    assert heard(prepared) == original and [text for _, text in original] == [corpora.TEXTS[0], None, ""]
    assert inputs(prepared).fingerprint() == before.fingerprint()


def test_stored_segments_still_open(tmp_path):
    with tarfile.open(STORED / "segments-1.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    write_audio(tmp_path / "talk.wav", 0)
    listed = write_lines(tmp_path / "a.csv", ["path,start,end,text", "talk.wav,0.5,0.625,Ça va?", "talk.wav,2,2.125,"])
    stored, now = (sources.index(str(source)).recordings for source in (tmp_path / "prepared", listed))
    assert heard(stored) == heard(now)
    for key in ("name", "identity", "whole_identity", "offset"):
        assert [getattr(item, key) for item in stored] == [getattr(item, key) for item in now]


@pytest.mark.slow
def test_a_kaldi_folder_is_trained_on_resumed_tokenized_and_scored(ok, recipe):
    corpora.kaldi(Path("data"))
    assert "validating on" in (started := ok("train", recipe, "--data", "data", "--out", "run", "train.steps=2"))
    assert "2 segments (3 s)" in started and "1 segment (1 s)" in started
    assert "Warning" not in ok("train", "run", "train.steps=3")
    assert "3 recordings coded" in ok("tokenize", "data", "tokens", "-m", "run")
    rows = [json.loads(line) for line in Path("tokens/index.jsonl").read_text().splitlines()]
    assert sorted((row["name"], row["length"]) for row in rows) == [("u0", 12000), ("u1", 14000), ("u2", 9000)]
    assert "Means over 3 clips" in ok("eval", "data", "-m", "run")


def write_overlap(folder):
    row = {"audio_filepath": "corpus/audio/talk 0.wav", "offset": 3, "duration": 0.5}
    return str(write_lines(folder / "dev.json", [row]))


def test_prepare_keeps_other_columns_and_does_not_clip(ok, tmp_path):
    loud = 1.5 * np.sin(np.arange(2000) / 5)
    soundfile.write(tmp_path / "a.wav", loud, RATE, "FLOAT")
    ok("prepare", write_lines(tmp_path / "a.csv", ["path,speaker", "a.wav,Zoë"]), tmp_path / "prepared")
    (item,) = sources.index(str(tmp_path / "prepared")).recordings
    assert item.columns == {"speaker": "Zoë"}
    assert np.corrcoef(np.concatenate(list(item.blocks()))[:, 0], loud)[0, 1] > 0.999


def test_stored_columns_still_open(tmp_path):
    with tarfile.open(STORED / "prepared-1.2.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    (item,) = stored = sources.index(str(tmp_path / "prepared")).recordings
    assert heard(stored) == [(ramp(0, 0.05).tobytes(), "Ça va?")] and item.columns == {"speaker": "Zoë"}
