"""The token index has one true row for each recording, whatever happens to the corpus."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile

import codec
from codec.data import sources
from codec.files import read_rows, write_rows
from codec.formats import native
from tests.support.cases import contents, random_model, write_corpus
from tests.tokens.test_tokenize import CONFIG

NAMES = ["1.wav", "2.wav"]


@pytest.fixture
def tokenize(ok, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    native.save(random_model(CONFIG), Path("model"))
    return lambda source: ok("tokenize", source, "t", "-m", "model")


def assert_holds(files):
    """The index has these names and no others, each with the codes of its file."""
    rows = read_rows(Path("t/index.jsonl"))
    assert sorted(row["name"] for row in rows) == sorted(files)
    for row in rows:
        expected = random_model(CONFIG).encode(codec.read_audio(files[row["name"]], 8000, 1)).codes
        assert np.mean(np.load(Path("t", row["codes"])) == expected) > 0.99


def as_version_1():
    keys = ("name", "codes", "frames", "length", "scales", "source_stamp")
    write_rows(index := Path("t/index.jsonl"), [{key: row[key] for key in keys} for row in read_rows(index)])
    Path("t/tokens.json").write_text(json.dumps(json.loads(Path("t/tokens.json").read_text()) | {"version": 1}))


@pytest.fixture(params=[lambda: None, as_version_1], ids=["version 2", "version 1"])
def between(request):
    return request.param


def test_a_list_that_grows_and_a_corpus_that_moves_keep_one_row_a_recording(tokenize, between):
    write_corpus(Path("c"), ["a/1.wav", "a/2.wav", "b/1.wav"])
    Path("c/list.txt").write_text("a/1.wav\na/2.wav\n")
    tokenize("c/list.txt"), between()
    Path("c/list.txt").write_text("a/1.wav\na/2.wav\nb/1.wav\n")
    assert "1 recordings coded and 2 there" in tokenize("c/list.txt")
    shutil.copytree("c", "copied", copy_function=shutil.copyfile)
    assert "0 recordings coded and 3 there" in tokenize("copied")
    Path("copied/a/2.wav").rename("copied/renamed.wav"), Path("copied").rename("moved")
    assert "0 recordings coded and 3 there" in tokenize("moved")
    assert_holds({"1.wav": "c/a/1.wav", "2.wav": "c/a/2.wav", "b/1.wav": "c/b/1.wav"})


def test_two_sources_with_the_same_names_sizes_and_times_are_kept_apart(tokenize, between):
    for seed, name in enumerate(["train", "test"]):
        for path in write_corpus(Path(name), NAMES, seed).iterdir():
            os.utime(path, (1e9, 1e9))
    tokenize("train"), between()
    assert "2 recordings coded and 0 there" in (output := tokenize("test")) and "also lists 2" in output
    assert "0 recordings coded and 2 there" in tokenize("train")
    assert_holds({name: f"train/{name}" for name in NAMES} | {f"test/{name}": f"test/{name}" for name in NAMES})


def test_a_changed_file_is_coded_again_in_its_row(tokenize, between):
    tokenize(write_corpus(Path("a"), NAMES)), between()
    os.utime(write_corpus(Path("a"), NAMES[:1], seed=5) / "1.wav", (1e9, 1e9))
    assert "1 recordings coded and 1 there" in tokenize("a")
    assert_holds({name: f"a/{name}" for name in NAMES})


def test_files_that_differ_only_where_their_identity_does_not_look_are_told_apart(tokenize):
    for name, level in (("train", 0.5), ("test", -0.25)):
        Path(name).mkdir()
        audio = np.zeros(80_000)
        audio[12_000:18_000] = level * np.sin(np.arange(6000))
        soundfile.write(f"{name}/1.wav", audio, 8000)
        tokenize(name)
    assert len({sources.index(name).recordings[0].identity for name in ("train", "test")}) == 1
    assert_holds({"1.wav": "train/1.wav", "test/1.wav": "test/1.wav"})


def test_a_recording_that_goes_leaves_the_index_and_comes_back_without_work(tokenize):
    names = [f"{number}.wav" for number in range(5)]
    tokenize(write_corpus(Path("a"), names))
    Path("a/0.wav").unlink(), Path("a/1.wav").write_text("not audio")
    assert "2 have gone from the source or cannot be read" in tokenize("a")
    assert_holds({name: f"a/{name}" for name in names[2:]})
    assert [row["name"] for row in read_rows(Path("t/removed.jsonl")) if Path("t", row["codes"]).exists()] == names[:2]
    assert "0 recordings coded and 5 there" in tokenize(write_corpus(Path("a"), names))
    assert not Path("t/removed.jsonl").exists()


def test_a_part_of_a_corpus_leaves_the_rest_alone(tokenize):
    tokenize(write_corpus(Path("a"), ["x/1.wav", "y/1.wav"]))
    assert "0 recordings coded and 1 there" in tokenize("a/x")
    assert_holds({"x/1.wav": "a/x/1.wav", "y/1.wav": "a/y/1.wav"})


def test_a_long_name_or_a_file_that_vanishes_does_not_end_the_job(tokenize, monkeypatch):
    names = ["é" * 125 + ".wav", "A.wav", "a.wav"]
    write_corpus(Path("a"), [*names, "gone.wav"])
    found = sources.index("a")
    monkeypatch.setattr(sources, "index", lambda *_: Path("a/gone.wav").unlink() or found)
    assert "3 recordings coded" in tokenize("a") and "gone.wav" in Path("t/failed.txt").read_text()
    assert_holds({name: f"a/{name}" for name in names})
    assert len({row["codes"].lower() for row in read_rows(Path("t/index.jsonl"))}) == 3


@pytest.mark.parametrize("text", ["[1, 2]", "{", '{"a": 1}', '{"format": "encodec-jax tokens", "version": 4}'])
def test_a_foreign_or_later_header_is_one_message(tokenize, refused, text):
    Path("t").mkdir(), Path("t/tokens.json").write_text(text)
    before = contents(Path("t"))
    output = refused("tokenize", write_corpus(Path("a"), NAMES), "t", "-m", "model")
    assert ("Upgrade" if "version" in text else "is not from codec tokenize") in output and contents(
        Path("t")
    ) == before


def test_an_array_that_was_cut_short_is_coded_again(tokenize, between):
    tokenize(write_corpus(Path("a"), NAMES)), between()
    Path("t/codes/1.wav.npy").write_bytes(Path("t/codes/1.wav.npy").read_bytes()[:-2])
    assert "1 recordings coded and 1 there" in tokenize("a")
    assert_holds({name: f"a/{name}" for name in NAMES})
