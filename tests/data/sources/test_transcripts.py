"""A recording's transcript is found by its id, in a folder and in a tar alike, and is never guessed."""

import json
import tarfile

import pytest

from codec import CodecError
from codec.config import resolve
from codec.data import sources
from codec.data.sources.lists import pairing
from codec.errors import CodecWarning
from codec.training.inputs import Inputs
from codec.training.report.display import Display
from tests.support.corpora import write_audio, write_lines

CORPORA = {
    "libritts": (
        {"dev/1/2/1_2_0.wav": "No. 1 it is", "dev/1/2/1_2_1.wav": "Number two"},
        {
            "dev/1/2/1_2_0.original.txt": "No. 1 it is",
            "dev/1/2/1_2_0.normalized.txt": "Number one it is",
            "dev/1/2/1_2_1.normalized.txt": "Number two",
            "dev/1/2/1_2.trans.tsv": "1_2_0\tNo. 1 it is\tNumber one it is\n1_2_1\tNo. 2\tNumber two",
            "dev/1/2/1_2.book.tsv": "1_2_0\tChapter one\tChapter one\ttrue\t0.5\n1_2_9\tNot read\tNot read\tfalse\t1",
            "SPEAKERS.txt": "; ID | SEX | NAME\n1 | F | Anna Smith",
        },
    ),
    "vctk": (
        {"wav/p1/p1_001_mic1.flac": "Ask her.", "wav/p1/p1_001_mic2.flac": "Ask her.", "wav/p2/p2_001_mic1.flac": None},
        {"txt/p1/p1_001.txt": "Ask her.", "wav/log.txt": "x"},
    ),
    "mls": (
        {"train/audio/1/2/1_2_0.flac": "ja", "dev/audio/3/4/3_4_0.flac": "die zeile"},
        {
            "train/transcripts.txt": "1_2_0\tja",
            "train/segments.txt": "1_2_0\thttp://example.org/a.mp3\t0.0\t1.0",
            "dev/transcripts.txt": "3_4_0\tdie zeile",
        },
    ),
    "emilia": (
        {"EN/B0/S0/mp3/W0.wav": "first", "EN/B1/S0/mp3/W0.wav": "second"},
        {
            "EN/B0.jsonl": json.dumps({"id": "x", "wav": "B0/S0/mp3/W0.wav", "text": "first", "duration": 1}),
            "EN/B1.jsonl": json.dumps({"id": "x", "wav": "B1/S0/mp3/W0.wav", "text": "second", "duration": 1}),
        },
    ),
    "ids that repeat": (
        {"wav/anna/1.wav": "by anna", "wav/bob/1.wav": "by bob", "wav/cat/1.wav": None, "wav/cat/2.wav": None},
        {"txt/anna/1.txt": "by anna", "txt/bob/1.txt": "by bob", "txt/dan/2.txt": "by dan"},
    ),
    "a neighbour's text": ({"anna/1.wav": None, "bob/2.wav": None}, {"bob/1.txt": "by bob"}),
    "the text of a whole talk": ({"talk_1.wav": None, "talk_part2.wav": None}, {"talk.txt": "all of it"}),
    "a name by chance": (
        {"es/syllables/da.wav": None, "it/syllables/da.wav": None, "es/syllables/de.wav": None, "wav/a.wav": "hi"},
        {"da.txt": "the Danish letters", "de.txt": "the German letters", "a.txt": "hi"},
    ),
    "notes above repeated ids": ({"anna/1.wav": None, "bob/1.wav": None}, {"README.txt": "1 Plug it in"}),
    "notes beside transcripts": ({"1.wav": "10 20 30"}, {"1.txt": "10 20 30", "notes.txt": "1.wav too much wind"}),
    "bars": ({"wavs/a1.wav": "Hi there"}, {"train.txt": "a1|Hi there"}),
    "copies": ({"wav/a.wav": "hi", "flac/a.flac": "hi"}, {"txt/a.lab": "hi"}),
    "a header": (
        {"a/1.wav": "Yes"},
        {"index.csv": "id,speaker,text\n1,Anna Smith,Yes", "names.csv": "id,title\n1,A b"},
    ),
}


def write(root, audio, texts):
    for number, name in enumerate(audio):
        write_audio(root / name, number, seconds=0.05)
    for name, text in texts.items():
        write_lines(root / name, [text])
    return root


def packed(root):
    with tarfile.open(path := root.with_suffix(".tar.gz"), "w:gz") as archive:
        archive.add(root, ".")
    return path


def found(source, **options):
    recordings = sources.index(str(source), **options).recordings
    return {getattr(item, "member", item.name): item.text for item in recordings}


@pytest.mark.parametrize("name", CORPORA)
def test_a_transcript_is_found_by_its_recordings_id(tmp_path, name):
    audio, texts = CORPORA[name]
    root = write(tmp_path / "corpus", audio, texts)
    assert found(root) == found(packed(root)) == audio


@pytest.mark.parametrize(
    ("audio", "texts", "message"),
    [
        (["wav/a.wav"], {"txt1/a.txt": "one", "txt2/a.txt": "two"}, r"txt1/a\.txt and txt2/a\.txt"),
        (["a1.wav"], {"a1.txt": "one", "transcripts.txt": "a1 two"}, r"a1\.txt and transcripts\.txt"),
        (["a1.wav"], {"transcripts.txt": "a1 one\na1 two"}, r"a1\.wav has transcripts that differ"),
        (["anna/1.wav", "bob/1.wav"], {"transcripts.txt": "1 whose"}, r"anna/1\.wav or of bob/1\.wav"),
    ],
)
def test_an_ambiguous_transcript_is_an_error_unless_only_audio_is_wanted(tmp_path, audio, texts, message):
    root = write(tmp_path / "corpus", audio, texts)
    for source in (root, packed(root)):
        with pytest.raises(CodecError, match=message):
            found(source)
        assert list(found(source, audio_only=True)) == audio


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        ({"README.txt": "1 Plug in the microphone\n2 Speak up"}, "nothing says"),
        ({"notes.txt": "1.wav too much wind", "todo.txt": "1.wav cut the start"}, "nothing says"),
        ({"metadata.tsv": "a/1.wav\tAnna Smith\tfemale"}, "nothing says"),
        ({"licenses/1.txt": "CC BY 4.0"}, "nothing says"),
        ({"a/1.txt": "0.000000\t0.800000\tcough"}, "with their times"),
        ({"a/1.lab": "0 2000000 sil\n2000000 4000000 a"}, "with their times"),
        ({"a/1.txt": "1\n00:00:00,000 --> 00:00:01,000\nHello"}, "with their times"),
    ],
)
def test_stray_text_is_no_transcript(tmp_path, texts, message):
    root = write(tmp_path / "corpus", ["a/1.wav"], texts)
    with pytest.warns(CodecWarning, match=message):
        assert found(root) == {"a/1.wav": None}


def test_training_reads_no_transcripts(tmp_path, monkeypatch):
    write(tmp_path, ["a.wav", "b.wav"], {"a.txt": "hi"})
    monkeypatch.setattr(pairing, "Pairing", None)
    inputs = Inputs(resolve("tiny", [f"data.sources=[{tmp_path}]"]), Display(quiet=True))
    assert [item.text for item in inputs.training + inputs.held_out] == [None, None]


def test_a_table_of_ids_is_a_source(tmp_path):
    write(tmp_path, *CORPORA["mls"])
    assert found(tmp_path / "dev/transcripts.txt") == {"3_4_0.flac": "die zeile"}


def test_the_lists_in_a_folder_and_the_json_in_a_tar_give_their_other_columns(tmp_path):
    texts = {"metadata.csv": "file_name,label\na.wav,dog", "b.json": '{"text": "hi", "speaker": 3, "words": [1]}'}
    root = write(tmp_path / "corpus", ["a.wav", "b.wav"], texts)
    for source in (root, packed(root)):
        described = [(item.text, item.columns) for item in sources.index(str(source)).recordings]
        assert described == [(None, {"label": "dog"}), ("hi", {"speaker": 3})]


def test_transcripts_that_cannot_be_used_are_named(tmp_path):
    rows = [{"path": "a.wav", "start": 0, "end": 0.01, "text": "a part"}, {"path": "gone.wav", "text": "gone"}]
    write_lines(tmp_path / "lists/all.jsonl", rows), write_audio(tmp_path / "a.wav", 0)
    with pytest.warns(CodecWarning, match=r"2 of the transcripts.*Entry 1 of lists/all\.jsonl is a segment"):
        assert found(tmp_path) == {"a.wav": None}
