"""Times and transcripts reach the recordings from the less usual lists, or the user is told that they do not."""

import json
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from codec import CodecError
from codec.data import sources
from codec.errors import CodecWarning
from tests.support import corpora
from tests.support.cases import write_corpus
from tests.support.corpora import SEGMENTS, Utterance, heard, write_audio, write_lines

TEXTS = ["hi there", "b b", "c c"]
SPEAKERS = ["anna", "bob", "anna"]


def texts(source):
    return [item.text for item in sources.index(str(source)).recordings]


def test_a_parquet_list_of_paths_gives_segments(tmp_path):
    corpora.table(tmp_path)
    rows = [{"path": f"audio/talk {item.file}.wav"} | item._asdict() for item in SEGMENTS]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "list.parquet")
    assert heard(tmp_path / "list.parquet") == [item.heard() for item in SEGMENTS]


@pytest.mark.parametrize(
    "lines",
    [["filename,onset,offset", "a.wav,0.5,1.5"], [{"audio": {"path": "a.wav"}, "offset": 1.5, "onset": 0.5}]],
)
def test_an_offset_beside_an_onset_is_the_end(tmp_path, lines):
    write_audio(tmp_path / "a.wav", 0)
    assert heard(write_lines(tmp_path / "list.txt", lines)) == [Utterance(0, 0.5, 1.5, None).heard()]


@pytest.mark.parametrize(
    ("name", "header", "line"),
    [
        ("metadata.csv", "", "{0}|{1}|{2}"),
        ("metadata.csv", "id|speaker|text", "{0}|s{0}|{2}"),
        ("metadata.csv", "", "wavs/{0}.wav|{2}"),
        ("metadata.csv", "", "wavs/{0}.wav|{1} smith|en|{2}"),
        ("metadata.csv", "audio_file|text|speaker_name", "wavs/{0}.wav|{2}|{1}"),
        ("metadata.csv", "file_name,transcription", "wavs/{0}.wav,{2}"),
        ("metadata.jsonl", "", '{{"file_name": "wavs/{0}.wav", "text": "{2}"}}'),
    ],
)
def test_a_folder_and_its_metadata_give_the_transcripts(tmp_path, name, header, line):
    for number in range(3):
        write_audio(tmp_path / f"wavs/{number}.wav", number, seconds=0.1)
    write_lines(tmp_path / name, [header, *map(line.format, range(3), SPEAKERS, TEXTS)])
    assert texts(tmp_path) == texts(tmp_path / name) == TEXTS


@pytest.mark.parametrize(
    ("cell", "text"), [("hello there", "hello there"), ("你好", "你好"), ("800", None), ("dog", None)]
)
def test_without_a_header_only_phrases_are_transcripts(tmp_path, cell, text):
    write_audio(tmp_path / "a.wav", 0, seconds=0.1)
    write_lines(tmp_path / "metadata.csv", ["track,genre", "1,rock"])
    assert texts(write_lines(tmp_path / "transcripts.tsv", [f"a.wav\t{cell}"])) == texts(tmp_path) == [text]


def test_a_table_of_ids_is_read_as_one_of_paths_is(tmp_path):
    for number in range(3):
        write_audio(tmp_path / f"a{number}.wav", number, seconds=0.1)
    lines = ["My corpus\t", "id\ttext", 'a0\t"one\ttwo"', "a1\tthree", "a2\tfour\tfive"]
    for source in (write_lines(tmp_path / "transcripts.tsv", lines), tmp_path):
        with pytest.warns(CodecWarning, match=r"Entry 5 of .* too many cells"):
            assert texts(source) == ["one\ttwo", "three", None]


def test_a_text_that_is_named_after_a_file_is_of_no_other(tmp_path):
    for number, name in enumerate(["a.wav", "a.flac", "b.flac"]):
        write_audio(tmp_path / name, number, seconds=0.1)
    write_lines(tmp_path / "a.wav.txt", ["one"]), write_lines(tmp_path / "b.wav.txt", ["two"])
    assert texts(tmp_path) == [None, "one", None]


def test_a_packed_librispeech_has_its_transcripts_and_a_shar_says_that_it_has_none(tmp_path):
    corpora.librispeech(tmp_path / "plain")
    write_lines(tmp_path / "shar/cuts.000000.jsonl", [json.dumps({"id": "a"})])
    with tarfile.open(packed := tmp_path / "shar/recording.000000.tar", "w") as archive:
        archive.add(tmp_path / "plain", "LibriSpeech")
    assert texts(packed) == corpora.TEXTS
    with pytest.warns(CodecWarning, match="Lhotse Shar"):
        sources.index(str(packed.parent))
    with pytest.raises(CodecError, match="give the folder"):
        sources.index(str(packed.parent / "recording.{000000..000001}.tar"))


def test_kaldi_folders_below_the_source_are_named(tmp_path):
    write_audio(tmp_path / "a.wav", 0, seconds=0.1)
    write_lines(tmp_path / "data/train/wav.scp", ["a a.wav"])
    with pytest.warns(CodecWarning, match="name a Kaldi folder: .*train"):
        assert texts(tmp_path) == [None]
    with pytest.raises(CodecError, match=r"Kaldi folders: .*train"):
        sources.index(str(tmp_path / "data"))


@pytest.mark.parametrize(
    ("names", "times"),
    [
        ("start_ms,end_ms", "500,1500"),
        ("from,to", "0.5,1.5"),
        ("start,length", "0.5,1"),
        ("Start (ms),Duration (ms)", "500,1000"),
        ("startTime,endTime", "0.5,1.5"),
        ("seg_start,seg_end", "0.5,1.5"),
        ("start_sample,end_sample", "4000,12000"),
    ],
)
def test_times_are_read_in_the_unit_that_their_headings_name(tmp_path, names, times):
    write_audio(tmp_path / "a.wav", 0)
    row = {"path": "a.wav", "text": "hi"} | dict(zip(names.split(","), map(float, times.split(",")), strict=True))
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "a.parquet")
    table = write_lines(tmp_path / "a.csv", [f"path,{names},text", f"a.wav,{times},hi"])
    for source in (table, write_lines(tmp_path / "a.jsonl", [row]), tmp_path / "a.parquet"):
        assert heard(source) == [Utterance(0, 0.5, 1.5, "hi").heard()]


@pytest.mark.parametrize("names", ["start_frame,end_frame", "start,stop", "from,to", "start_sample,duration"])
def test_times_in_an_unknown_unit_are_an_error_that_names_their_columns(tmp_path, names):
    write_audio(tmp_path / "a.wav", 0)
    with pytest.raises(CodecError, match=names.replace(",", " and ")):
        texts(write_lines(tmp_path / "a.csv", [f"path,{names},text", "a.wav,500,1500,hi"]))


def test_gigaspeech_points_to_lhotse(tmp_path):
    corpus = {"dataset": "g", "audios": [{"path": "a.opus", "segments": [{"begin_time": 0, "end_time": 1}]}]}
    for indent in (None, 1):
        (tmp_path / "all.json").write_text(json.dumps(corpus, indent=indent))
        with pytest.raises(CodecError, match="lhotse prepare"):
            texts(tmp_path / "all.json")


def columns(source):
    return [item.columns for item in sources.index(str(source)).recordings]


def test_a_recording_carries_the_other_columns_of_its_row(tmp_path):
    write_audio(tmp_path / "a.wav", 0)
    row = {"path": "a.wav", "start": 0, "end": 1, "text": "hi", "Speaker": "007", "age": 31, "note": None}
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "a.parquet")
    for source in (write_lines(tmp_path / "a.jsonl", [row]), tmp_path / "a.parquet"):
        assert columns(source) == [{"Speaker": "007", "age": 31}]
    table = write_lines(tmp_path / "a.csv", ["path,text,Speaker,age,note", 'a.wav,hi,"Smith, A",31,'])
    assert columns(table) == [{"Speaker": "Smith, A", "age": "31"}]
    held = {"audio": {"bytes": (tmp_path / "a.wav").read_bytes()}, "text": "hi", "speaker": 7, "snr": float("nan")}
    pq.write_table(pa.Table.from_pylist([held]), tmp_path / "b.parquet")
    assert [item["speaker"] for item in columns(tmp_path / "b.parquet")] == [7]


def test_kaldi_and_lhotse_give_their_speakers(tmp_path):
    corpora.kaldi(tmp_path)
    write_lines(tmp_path / "utt2spk", ["u0 anna", "u2 bob"])
    assert columns(tmp_path) == [{"speaker": "anna"}, {}, {"speaker": "bob"}]
    turns = [{"start": 0, "duration": 1, "speaker": name, "language": "en"} for name in ("anna", "bob")]
    cuts = [corpora.lhotse_cut(0, supervisions=turns[:1]), corpora.lhotse_cut(1, supervisions=turns)]
    expected = [{"speaker": "anna", "language": "en"}, {"language": "en"}]
    assert columns(write_lines(tmp_path / "cuts.jsonl", cuts)) == expected


def test_single_words_are_transcripts_in_ljspeechs_layout_and_labels_in_a_list_of_paths(tmp_path):
    words = ["yes", "no", "up"]
    write_corpus(tmp_path / "wavs", [f"a{number}.wav" for number in range(3)])
    write_lines(tmp_path / "metadata.csv", [f"a{number}.wav|{word}" for number, word in enumerate(words)])
    write_lines(tmp_path / "list.txt", [f"wavs/a{number}.wav|{word}" for number, word in enumerate(words)])
    assert texts(tmp_path / "metadata.csv") == words
    assert texts(tmp_path / "list.txt") == [None] * 3
