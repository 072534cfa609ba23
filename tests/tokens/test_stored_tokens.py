"""Token folders of every version open, and take more recordings."""

import json
import os
import tarfile
from pathlib import Path

import numpy as np
import pytest
import soundfile

import codec
from tests.inference.test_coding import assert_same_codes
from tests.support.cases import write_corpus
from tests.support.paths import STORED
from tests.support.token_folders import (
    assert_is_audio,
    both_formats,
    stored_text,
)

pytestmark = pytest.mark.usefixtures("workplace")


@pytest.mark.parametrize("version", [1, 2])
def test_stored_arrays_open(version):
    with tarfile.open(STORED / f"version-{version}.tar.gz") as archive:
        archive.extractall(filter="data")
    (item,) = codec.Tokens("tokens")
    assert json.loads(Path("tokens/tokens.json").read_text())["version"] == version
    assert (item.name, item.length) == ("clip.flac", soundfile.info("decoded.wav").frames)
    np.testing.assert_array_equal(item.codes, np.load("tokens/codes/clip.flac.npy"))


def test_stored_shards_open(ok):
    with tarfile.open(STORED / "tokens-parquet-2.tar.gz") as archive:
        archive.extractall("stored", filter="data")
    tokens = codec.Tokens("stored/tokens")
    assert [(item.name, item.text, item.start) for item in tokens] == [("a", "One.", 0), ("b", "Ещё", 0.125)]
    assert tokens[0].path == "/tmp/tokens-stored/kaldi/talk.wav"
    ok("detokenize", "stored/tokens", "out", "-m", "stored/model")
    assert_is_audio("out/b.wav", soundfile.read("stored/b.wav")[0][None])


@both_formats
def test_stored_tokens_of_version_3_open(layout):
    with tarfile.open(STORED / "tokens-3.tar.gz") as archive:
        archive.extractall("stored", filter="data")
    (item,) = codec.Tokens(f"stored/{layout}")
    assert (item.name, item.path, item.text, item.columns) == ("clip.wav", "x/clip.wav", "Ещё", {"speaker": "Zoë"})
    assert_same_codes(
        item.codes, codec.load("stored/model").encode(codec.read_audio(f"stored/audio/{item.path}", 8000, 1)).codes
    )


@pytest.mark.parametrize(
    ("archive", "folder", "source", "model"),
    [
        ("version-1", "tokens", "audio", "run"),
        ("version-2", "tokens", "audio", "run"),
        ("tokens-parquet-2", "tokens", "kaldi", "model"),
        ("tokens-3", "npy", "audio/list.csv", "model"),
        ("tokens-3", "parquet", "audio/list.csv", "model"),
    ],
)
def test_stored_tokens_take_more_recordings_and_lose_their_absolute_paths(ok, archive, folder, source, model):
    with tarfile.open(STORED / f"{archive}.tar.gz") as file:
        file.extractall(filter="data")
    before = list(codec.Tokens(folder))
    assert "1 recordings coded" in ok("tokenize", write_corpus(Path("more"), ["new.wav"]), folder, "-m", model)
    *kept, new = codec.Tokens(folder)
    np.testing.assert_equal(list(map(vars, kept)), list(map(vars, before)))
    assert new.path == os.path.abspath("more/new.wav") and "/tmp/" not in stored_text(folder)
    assert f"0 recordings coded and {len(before)} there" in ok("tokenize", source, folder, "-m", model)
    assert all(Path(item.path).is_file() for item in codec.Tokens(folder))
