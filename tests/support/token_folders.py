"""Small corpora to tokenize, and checks of what comes out."""

from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import soundfile

import codec
from codec.audio.limiter import limited
from tests.inference.test_coding import assert_same_codes
from tests.support.cases import random_model, variant, write_corpus
from tests.tokens.test_tokenize import CONFIG

BARE = variant(CONFIG, loudness_scale=False)
NAMES = [f"{number}.wav" for number in range(5)]
both_formats = pytest.mark.parametrize("layout", ["npy", "parquet"])


def write_manifest(rows):
    """Each row is an id, a start, a duration and a transcript, within one file."""
    write_corpus(Path("k"), ["talk.wav"])
    Path("k/wav.scp").write_text(f"talk {Path('k/talk.wav').absolute()}\n")
    Path("k/segments").write_text("".join(f"{name} talk {start} {start + span}\n" for name, start, span, _ in rows))
    Path("k/text").write_text("".join(f"{name} {text}\n" for name, _, _, text in rows), encoding="utf-8")
    return "k"


def assert_holds(paths, folder="t"):
    """The folder has these names and no others, each with the codes of its file."""
    tokens = codec.Tokens(folder)
    assert sorted(item.name for item in tokens) == sorted(paths) and len(tokens) == len(paths)
    for item in tokens:
        expected = random_model(CONFIG).encode(codec.read_audio(paths[item.name], 8000, 1))
        assert_same_codes(item.codes, expected.codes)
        assert item.length == expected.length
        np.testing.assert_allclose(item.scales, expected.scales, rtol=1e-6)


def assert_is_audio(path, expected):
    audio, rate = soundfile.read(path, always_2d=True)
    assert audio.T.shape == expected.shape and expected.std() > 0.002
    np.testing.assert_allclose(audio, np.concatenate(list(limited([expected.T], rate))), atol=2e-4)


def stored_text(folder):
    """All that an upload of the folder would tell."""
    paths = [path for path in Path(folder).rglob("*") if path.is_file() and path.suffix != ".npy"]
    shards = [pq.read_table(path) for path in paths if path.suffix == ".parquet"]
    others = [path.read_text() for path in paths if path.suffix != ".parquet"]
    return str([*others, *((shard.to_pylist(), shard.schema.metadata) for shard in shards)])
