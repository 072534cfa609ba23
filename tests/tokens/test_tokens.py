"""Tokens in both formats: reading them, and keeping their shards true."""

import json
import os
import pickle
import random
import shutil
import tarfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import soundfile

import codec
from codec import files
from codec.data import sources
from codec.errors import CodecWarning
from codec.tokens import parquet
from tests.inference.test_coding import assert_same_codes
from tests.support.cases import contents, disk_full_at, random_model, write_corpus
from tests.support.token_folders import (
    NAMES,
    assert_holds,
    assert_is_audio,
    both_formats,
    stored_text,
    write_manifest,
)
from tests.tokens.test_tokenize import CONFIG

pytestmark = pytest.mark.usefixtures("workplace")


@both_formats
def test_tokens_are_a_sequence_that_decodes_to_the_original_lengths(tokenize, ok, layout):
    write_corpus(Path("a"), [*NAMES, "sub/x.y.wav"])
    soundfile.write("a/0.flac", soundfile.read("a/1.wav")[0][:1237] / 4, 8000)
    tokenize("a", layout)
    assert_holds({name: f"a/{name}" for name in [*NAMES, "0.flac", "sub/x.y.wav"]})
    tokens = codec.Tokens("t")
    assert tokens[-1].name == "sub/x.y.wav" and tokens[0].text is None and tokens[0].codes.dtype == np.int32
    with pytest.raises(IndexError):
        tokens[7]
    copy = pickle.loads(pickle.dumps(tokens))
    np.testing.assert_equal([vars(copy[i]) for i in (6, 0, 4)], [vars(tokens[i]) for i in (6, 0, 4)])

    assert "7 recordings written" in ok("detokenize", "t", "out", "-m", "model")
    for item in tokens:
        assert_is_audio(f"out/{item.name}".replace(".flac", ".flac.wav"), random_model(CONFIG).decode(item))
    assert soundfile.info("out/0.flac.wav").frames == 1237
    output = ok("info", "t")
    assert f"tokens, {layout}" in output and "7, of which 0" in output and "1,324 frames" in output


@both_formats
def test_segments_keep_their_ids_times_and_transcripts_as_their_manifest_changes(tokenize, layout):
    def listed():
        return {item.name: (item.start, item.duration, item.text) for item in codec.Tokens("t")}

    rows = [("a", 0, 0.125, "007"), ("b", 0.125, 0.125, "né 好"), ("c", 0.0625, 0.125, "null")]
    tokenize(write_manifest(rows), layout)
    assert listed() == {name: tuple(rest) for name, *rest in rows}
    for item in codec.Tokens("t"):
        audio = codec.read_audio("k/talk.wav", 8000, 1)[:, int(item.start * 8000) :][:, :1000]
        assert_same_codes(item.codes, random_model(CONFIG).encode(audio).codes)
    # A transcript is corrected, an utterance moves to the times that another has left, and that one gets new times.
    rows = [("a", 0, 0.125, "seven"), ("b", 0.0625, 0.125, "né 好"), ("c", 0.125, 0.0625, "null")]
    assert "2 recordings coded and 1 there" in (output := tokenize(write_manifest(rows), layout))
    assert "Transcripts now follow the source: 1 changed." in output
    assert listed() == {name: tuple(rest) for name, *rest in rows}
    assert "0 recordings coded and 3 there" in (output := tokenize("k", layout)) and "Transcripts" not in output
    Path("k/text").unlink()
    assert "source: 3 removed." in tokenize("k", layout)
    # The corpus moves and a segment gets other times, both at once.
    Path("k").rename("moved"), Path("moved/wav.scp").write_text("talk talk.wav\n")
    Path("moved/segments").write_text(Path("moved/segments").read_text().replace("0.125 0.1875", "0 0.0625"))
    assert "1 recordings coded and 2 there" in tokenize("moved", layout)
    assert listed() == {"a": (0, 0.125, None), "b": (0.0625, 0.125, None), "c": (0, 0.0625, None)}


def test_a_lost_shard_is_named_and_coded_again(tokenize):
    tokenize(write_corpus(Path("a"), NAMES), "parquet")
    Path("t/data/00001.parquet").unlink()
    with pytest.raises(codec.CodecError, match=r"lacks data/00001\.parquet"):
        codec.Tokens("t")
    assert "2 recordings coded and 3 there" in tokenize("a", "parquet") and len(codec.Tokens("t")) == 5
    header = json.loads(Path("t/tokens.json").read_text())
    assert header.pop("shards") == [0, 1]
    Path("t/tokens.json").write_text(json.dumps(header)), Path("t/data/00000.parquet").unlink()
    with pytest.raises(codec.CodecError, match=r"lacks data/00000\.parquet"):
        codec.Tokens("t")


@both_formats
def test_tokens_are_never_a_source(tokenize, ok, layout):
    write_corpus(Path("a"), NAMES[:1])
    with tarfile.open("a/0.tar", "w") as archive:
        archive.add("a/0.wav")
    Path("a/0.wav").unlink(), tokenize("a", layout, "a/t")
    found, part = sources.index("a"), "a/t/index.jsonl" if layout == "npy" else "a/t/data"
    assert len(found.recordings) == 1 and not found.left_out
    for source in ("a/t", part):
        with pytest.raises(codec.CodecError, match="token folder"):
            sources.index(source)
    assert f"tokens, {layout}" in ok("info", part)


def test_no_name_leads_out_of_the_output_folder(tokenize, ok, monkeypatch):
    names = ["../b", str(Path("b").absolute()), "../../b", "x", "X", "x.wav/y", "x.npy/y", "é" * 200]
    found = sources.index(str(write_corpus(Path("k"), [f"{number}.wav" for number in range(len(names))])))
    renamed = [replace(item, name=name) for item, name in zip(found.recordings, names, strict=True)]
    found = replace(found, recordings=renamed)
    monkeypatch.setattr(sources, "index", lambda *_: found)
    tokenize("k", "npy")
    assert [item.name for item in codec.Tokens("t")] == sorted(names)
    ok("detokenize", "t", "out", "-m", "model")
    assert sorted(os.listdir()) == ["k", "model", "out", "t"]
    assert sum(path.is_file() for path in Path("out").rglob("*")) == len(codec.Tokens("t")) == len(names)


@pytest.mark.parametrize("array", ["../mine.npy", "codes/../../mine.npy", "HERE/mine.npy", "codes/link/mine.npy"])
def test_no_row_makes_tokenize_write_outside_its_arrays(tokenize, refused, array):
    tokenize(write_corpus(Path("a"), NAMES[:1]), "npy")
    mine = Path(shutil.copy("t/codes/0.wav.npy", "mine.npy")).read_bytes()
    Path("t/codes/link").symlink_to(Path.cwd())
    (row,) = files.read_rows(index := Path("t/index.jsonl"))
    files.write_rows(index, [row | {"codes": array.replace("HERE", os.getcwd()), "identity": "changed"}])
    assert "mine.npy" in refused("tokenize", "a", "t", "-m", "model") and Path("mine.npy").read_bytes() == mine
    if "link" not in array:
        assert "mine.npy" in refused("detokenize", "t", "out", "-m", "model")


@both_formats
@pytest.mark.parametrize("wrong", [{"length": 10**15}, {"length": -1}, {"name": None}])
def test_a_row_that_cannot_be_true_is_refused_before_any_work(tokenize, refused, layout, wrong):
    tokenize(write_corpus(Path("a"), NAMES[:1]), layout)
    row, codes = codec.Tokens("t").read(0)
    if layout == "npy":
        files.write_rows(Path("t/index.jsonl"), [row | wrong])
    else:
        parquet._write_shard(Path("t/data/00000.parquet"), [(row | wrong, codes)], Path())
    for command in (["info", "t"], ["detokenize", "t", "out", "-m", "model"]):
        assert f"{next(iter(wrong))} is" in refused(*command)
    with pytest.raises(codec.CodecError, match="remove"):
        codec.Tokens("t")[0]


@both_formats
def test_tokens_name_no_folder_of_this_machine_and_still_find_their_audio(tokenize, tmp_path, monkeypatch, layout):
    own, far = write_corpus(tmp_path / "anna/talks", ["x/1.wav", "x/2.wav"]), tmp_path / "private place"
    write_corpus(far, ["3.wav", "4.wav"]), (own / "x/bad.wav").touch(), (far / "empty.wav").touch()
    paths = [own / "x/1.wav", own / "x/2.wav", far / "3.wav", far / "4.wav"]
    (own / "list.txt").write_text("".join(f"{path}\n" for path in [*paths, own / "x/bad.wav", far / "empty.wav"]))
    monkeypatch.setattr(sources, "index", lambda source, *_, index=sources.index: with_short_names(index(source)))
    assert str(far / "empty.wav") in tokenize(own / "list.txt", layout)
    assert all(name in Path("t/failed.txt").read_text() for name in ("x/bad.wav", "empty.wav"))
    assert not [word for word in (tmp_path.name, "anna", "private") if word in stored_text("t")]
    Path("t").rename("moved")
    assert [item.path for item in codec.Tokens("moved")] == list(map(str, paths))

    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another machine"))
    assert [item.path for item in codec.Tokens("moved")] == ["x/1.wav", "x/2.wav", "3.wav", "4.wav"]
    assert "0 recordings coded and 4 there" in tokenize(own / "list.txt", layout, "moved")
    assert [item.path for item in codec.Tokens("moved")] == list(map(str, paths))


def with_short_names(corpus):
    """As a manifest with ids has. A plain list's names begin at the folder that all its files share."""
    return replace(corpus, recordings=[replace(item, name=Path(item.path).name) for item in corpus.recordings])


@both_formats
def test_a_lists_other_columns_are_kept_and_follow_the_list(tokenize, layout):
    def tokenized(*rows):
        files.write_rows(Path("a/list.jsonl"), [{"path": name} | row for name, row in zip(NAMES, rows, strict=False)])
        return tokenize("a/list.jsonl", layout)

    write_corpus(Path("a"), NAMES[:3])
    rows = [{"speaker": "Zoë", "frames": "many", "tags": [1, None]}, {"speaker": 7}, {}]
    assert "1 of the 3 recordings have a transcript" in tokenized(rows[0] | {"text": "Hello."}, *rows[1:])
    assert [item.columns for item in codec.Tokens("t")] == rows
    assert "0 recordings coded" in tokenized(*rows[::-1])
    assert [item.columns for item in codec.Tokens("t")] == rows[::-1]


def test_shards_hold_one_row_a_recording_as_the_corpus_changes(tokenize):
    odd = os.fsdecode(b"caf\xe9.wav")
    write_corpus(Path("a"), [*NAMES, "odd.wav"]), Path("a/odd.wav").rename(f"a/{odd}")
    tokenize("a", "parquet")
    before = contents(Path("t/data"))
    assert "0 recordings coded and 6 there" in tokenize("a", "parquet") and contents(Path("t/data")) == before
    os.utime(write_corpus(Path("a"), NAMES[:1], seed=5) / "0.wav", (1e9, 1e9))
    Path("a/4.wav").rename("4.wav")
    assert "1 recordings coded and 4 there" in (output := tokenize("a", "parquet")) and "1 have gone" in output
    assert_holds({name: f"a/{name}" for name in [*NAMES[:4], odd]})
    assert pq.read_table("t/removed")["name"].to_pylist() == ["4.wav"]
    Path("4.wav").rename("a/4.wav"), Path("a").rename("b")
    assert "0 recordings coded and 6 there" in tokenize("b", "parquet") and not Path("t/removed").exists()
    assert_holds({name: f"b/{name}" for name in [*NAMES, odd]})
    assert {Path(item.path).parent.name for item in codec.Tokens("t")} == {"b"}


@pytest.mark.slow
@both_formats
def test_a_stop_at_any_write_loses_nothing(tokenize, refused, monkeypatch, layout):
    tokenize(write_corpus(Path("a"), NAMES), layout, "before")
    Path("a/1.wav").unlink()
    os.utime(write_corpus(Path("a"), ["0.wav", "new.wav"], seed=5) / "0.wav", (1e9, 1e9))
    new_file, writes = files.new_file, []
    monkeypatch.setattr(files, "new_file", lambda path, **more: writes.append(path) or new_file(path, **more))
    tokenize("a", layout, shutil.copytree("before", "whole"))
    for stop in range(sum(path.parts[0] == "whole" for path in writes)):
        counter = iter(range(1000))

        def failing(path, counter=counter, stop=stop, **more):
            if not path.is_absolute() and next(counter) == stop:
                raise codec.CodecError("stopped")
            return new_file(path, **more)

        monkeypatch.setattr(files, "new_file", failing)
        refused("tokenize", "a", out := shutil.copytree("before", f"t{stop}"), "-m", "model")
        assert int(tokenize("a", layout, out).split()[0]) <= 2
        np.testing.assert_equal(*([vars(item) for item in codec.Tokens(name)] for name in (out, "whole")))
        assert list(Path(out).glob("removed*"))
    assert stop > 6


def test_an_unfinished_folder_says_so_and_a_full_disk_is_one_message(tokenize, refused):
    write_corpus(Path("a"), NAMES), tokenize("a", "parquet", "first")
    with disk_full_at(Path("first/data/00000.parquet").stat().st_size - 900):
        output = refused("tokenize", "a", "t", "-m", "model", "--format", "parquet")
    assert "Could not write t/data/00000.parquet" in output
    with pytest.warns(CodecWarning, match="has not finished"):
        assert len(codec.Tokens("t")) == 0
    assert "format parquet, not npy" in refused("tokenize", "a", "t", "-m", "model", "--format", "npy")
    assert "npy or parquet" in refused("tokenize", "a", "t", "-m", "model", "--format", "csv")
    Path("mine/data").mkdir(parents=True)
    assert "is not from codec" in refused("tokenize", "a", "mine", "-m", "model", "--format", "parquet")


@pytest.mark.slow
@both_formats
def test_damage_gives_one_error_or_the_right_codes(tokenize, layout):
    tokenize(write_corpus(Path("a"), NAMES[:3]), layout)
    expected, draw, errors = [item.codes for item in codec.Tokens("t")], random.Random(0), 0
    path = Path("t/index.jsonl" if layout == "npy" else "t/data/00000.parquet")
    whole = path.read_bytes()
    for _ in range(100):
        place = draw.randrange(len(whole) - 1)
        files.write_bytes(path, whole[:place] + bytes([draw.randrange(256)]) + whole[place + 1 :])
        try:
            np.testing.assert_equal([item.codes for item in codec.Tokens("t")], expected)
        except codec.CodecError:
            errors += 1
    assert errors > 10


@pytest.mark.slow
def test_an_open_folder_outlasts_a_new_index_and_a_copy_notices_it(tokenize):
    tokenize(write_corpus(Path("a"), NAMES[1:3]), "npy")
    tokens = codec.Tokens("t")
    tokenize(write_corpus(Path("a"), NAMES[:1]), "npy")
    assert [item.name for item in tokens] == NAMES[1:3]
    with pytest.raises(codec.CodecError, match="has changed"):
        pickle.loads(pickle.dumps(tokens))[0]


@pytest.mark.slow
def test_grain_shuffles_tokens(tokenize):
    import grain

    tokenize(write_corpus(Path("a"), NAMES), "parquet")
    dataset = grain.MapDataset.source(codec.Tokens("t")).shuffle(1).map(lambda item: item.name)
    assert sorted(names := list(dataset.to_iter_dataset())) == NAMES != names
