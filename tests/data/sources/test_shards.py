"""Shards of every format, and folders of them, as sources."""

import os
import shutil
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from codec.config import resolve
from codec.data import members, sources, unpacking
from codec.data.sources.shards import columnar, webdataset
from codec.errors import CodecError, CodecWarning
from codec.files import read_rows
from codec.formats import native
from codec.training.inputs import Inputs
from tests.support.cases import ARCHITECTURES, random_model, variant
from tests.support.shard_files import (
    RATE,
    assert_holds,
    encoded,
    heard,
    parquet_of,
    recordings,
    samples,
    tar_of,
    write_arrow,
    write_parquet,
    write_tar,
)

WRITERS = {
    "a.tar": tar_of,
    "a.tar.gz": lambda path, seeds: tar_of(path, seeds, "w:gz"),
    "a.tar.bz2": lambda path, seeds: tar_of(path, seeds, "w:bz2"),
    "a.tar.xz": lambda path, seeds: tar_of(path, seeds, "w:xz"),
    "snappy.parquet": lambda path, seeds: parquet_of(path, seeds, row_group_size=4),
    "plain.parquet": lambda path, seeds: parquet_of(path, seeds, row_group_size=4, compression="none"),
    "a.arrow": lambda path, seeds: parquet_of(path, seeds, write_arrow),
}


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.setattr(unpacking, "UNPACKER", unpacking.Unpacker())
    yield
    unpacking.UNPACKER.close()


@pytest.fixture
def little_kept(monkeypatch):
    monkeypatch.setattr(unpacking, "KEPT_BYTES", 12000)


@pytest.mark.parametrize("name", WRITERS)
def test_a_shard_gives_the_recordings_of_its_files_in_any_order(name, tmp_path, little_kept):
    seeds = [*range(10), 3]
    found = recordings(WRITERS[name](tmp_path / name, seeds))
    assert [item.text for item in found] == [f"say {seed}" for seed in seeds]
    assert [item.name for item in found] == [f"{name}/{seed}.flac" for seed in range(10)] + [f"{name}/3.flac~2"]
    assert {item.stream is None for item in found} == {name in ("a.tar", "plain.parquet", "a.arrow")}
    (tmp_path / "3.flac").write_bytes(encoded(3))
    (plain,) = recordings(tmp_path / "3.flac")
    assert (found[3].identity, found[3].checksum()) == (plain.identity, plain.checksum())
    order = np.random.default_rng(0).integers(len(seeds), size=40)
    with ThreadPoolExecutor(4) as pool:
        for index, audio in zip(order, pool.map(lambda index: heard(found[index], 500), order), strict=True):
            np.testing.assert_array_equal(audio, samples(seeds[index])[500:])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.parquet", {"text": ["a"], "embedding": [[0.5]]}, "no column of audio.*text, embedding"),
        ("a.parquet", {"audio": [[0.5]]}, "no sampling_rate"),
        ("a.parquet", {"audio": [[1 << 20]], "sr": [RATE]}, "not 16-bit"),
        ("a.parquet", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.parquet", b"", "not parquet"),
        ("a.tar", b"<html>" * 200, "not a tar"),
        ("a.tar", [("a.jpg", b"picture")], "holds no audio files"),
        ("a.tar.zst", b"\x28\xb5\x2f\xfd" + bytes(600), "zstd -d"),
    ],
)
def test_a_shard_without_usable_audio_is_one_error(name, content, message, tmp_path):
    write = {dict: write_parquet, list: write_tar, bytes: type(tmp_path).write_bytes}[type(content)]
    write(tmp_path / name, content)
    with pytest.raises(CodecError, match=message):
        sources.index(str(tmp_path / name))


def test_a_hub_folder_gives_its_train_split_and_says_so(tmp_path):
    parquet_of(tmp_path / "data/train-00000-of-00002.parquet", [0, 1])
    second = parquet_of(tmp_path / "data/train-00001-of-00002.parquet", [0, 2])
    parquet_of(tmp_path / "data/test-00000-of-00001.parquet", [3])
    (tmp_path / "README.md").write_text("A dataset.")
    with pytest.warns(CodecWarning, match=r"Took the train split .*\(2 shards\).*1 shard, such as data.test-00000"):
        found = recordings(tmp_path)
    assert_holds(found, [0, 1, 0, 2])
    assert len({item.name for item in found}) == len({item.location for item in found}) == 4
    assert_holds(recordings(f"{tmp_path}@test"), [3])
    with pytest.raises(CodecError, match="has the split dev"):
        recordings(f"{tmp_path}@dev")
    second.unlink()
    with pytest.warns(CodecWarning, match="Only 1 of the 2 shards"):
        recordings(f"{tmp_path}@train")


@pytest.mark.parametrize(
    ("names", "split", "taken"),
    [
        (["train_data/train-000", "train_data/validation-000", "train_data/test-000"], "", [0]),
        (["train_data/train-000", "train_data/test-000"], "@train", [0]),
        (["shard-000", "dev-000", "test-000"], "", [0]),
        (["test/000", "train/000"], "", [1]),
        (["trainset", "valset", "testset"], "", [0]),
        (["speechTrain-0", "speechTest-0"], "", [0]),
        (["speechTrain-0", "speechTest-0"], "@test", [1]),
        (["de/train-000", "en/test-000", "en/train-000"], "@en", [2]),
        (["bird", "car", "train"], "@all", [0, 1, 2]),
        (["test-000", "test-001"], "", [0, 1]),
    ],
)
@pytest.mark.filterwarnings("ignore:Took")
def test_a_split_in_a_shards_name_outranks_its_folders_and_tests_are_not_taken_unasked(tmp_path, names, split, taken):
    for seed, name in enumerate(names):
        tar_of(tmp_path / f"{name}.tar", [seed])
    assert_holds(recordings(f"{tmp_path}{split}"), taken)


def test_a_choice_of_splits_that_is_left_open_is_an_error_that_names_them(tmp_path):
    train = tar_of(tmp_path / "train-000.tar", [0])
    tar_of(tmp_path / "test-000.tar", [1])
    with pytest.raises(CodecError, match=r"several splits.*@test, .*@train, .*@all"):
        sources.index(str(tmp_path), ask_split=True)
    assert_holds(sources.index(f"{tmp_path}@test", ask_split=True).recordings, [1])
    train.rename(tmp_path / "dev-000.tar")
    with pytest.raises(CodecError, match=r"several splits.*@dev, .*@test"):
        recordings(tmp_path)


def test_shards_are_still_read_when_an_audio_file_appears_beside_them(tmp_path):
    tar_of(tmp_path / "sub/a.tar", [0, 1])
    before = recordings(tmp_path)
    (tmp_path / "example.flac").write_bytes(encoded(1))
    example, *others = recordings(tmp_path)
    assert example.name == "example.flac" and others == before
    assert_holds(recordings(f"{tmp_path}@sub"), [0, 1])


def test_an_archive_beside_its_unpacked_files_adds_only_their_transcripts(tmp_path):
    tar_of(tmp_path / "download.tar.gz", [0, 1], "w:gz")
    write_tar(tmp_path / "papers.tar", [("a.pdf", b"paper")])
    for seed in range(2):
        (tmp_path / f"{seed}.flac").write_bytes(encoded(seed))
    with pytest.warns(CodecWarning, match=r"papers\.tar holds no audio files"):
        found = recordings(tmp_path)
    assert [(item.name, item.text) for item in found] == [("0.flac", "say 0"), ("1.flac", "say 1")]


def test_only_a_shard_that_changed_is_indexed_again(tmp_path, monkeypatch):
    tar_of(tmp_path / "a.tar", [0, 1])
    tar_of(tmp_path / "b.tar", [2, 3])
    before = recordings(tmp_path)
    scanned, scan = [], webdataset.scan
    monkeypatch.setattr(webdataset, "scan", lambda path, done: scanned.append(path) or scan(path, done))
    assert recordings(tmp_path) == before and not scanned
    os.utime(tar_of(tmp_path / "b.tar", [2, 4]), ns=(1, 1))
    assert_holds(recordings(tmp_path), [0, 1, 2, 4])
    assert scanned == [str(tmp_path / "b.tar")]

    assert_holds(before[:3], [0, 1, 2])
    with pytest.raises(CodecError, match="has changed since it was indexed"):
        heard(before[3])
    (tmp_path / "a.tar").unlink()
    with pytest.raises(CodecError, match="cannot be read"):
        heard(before[0])


@pytest.mark.parametrize("kind", [webdataset, columnar])
def test_reading_about_in_order_unpacks_a_shard_once_and_keeps_little(kind, tmp_path, monkeypatch, little_kept):
    unpacked, unpack = [], kind.unpack
    monkeypatch.setattr(kind, "unpack", lambda *given: (unpacked.append(1) or pair for pair in unpack(*given)))
    seeds = range(30)
    shard = parquet_of(tmp_path / "a.parquet", seeds) if kind is columnar else tar_of(tmp_path / "a.tgz", seeds, "w:gz")
    found = recordings(shard)
    for seed in seeds:
        assert_holds([found[seed ^ 1]], [seed ^ 1])
    assert len(unpacked) == 30
    assert sum(map(len, unpacking.UNPACKER._kept.values())) <= 12000 and not unpacking.UNPACKER._open


def test_a_member_that_is_larger_than_what_is_kept_can_be_read_twice_without_a_new_start(tmp_path, monkeypatch):
    starts, unpack = [], webdataset.unpack
    monkeypatch.setattr(unpacking, "KEPT_BYTES", 100)
    monkeypatch.setattr(webdataset, "unpack", lambda *given: starts.append(1) or unpack(*given))
    for seed, item in enumerate(recordings(tar_of(tmp_path / "a.tgz", range(4), "w:gz"))):
        assert_holds([item, item], [seed, seed])
    assert len(starts) == 1


@pytest.mark.parametrize("name", ["a.tar.gz", "snappy.parquet"])
def test_what_was_unpacked_is_not_taken_for_a_later_shard_at_its_path(name, tmp_path):
    assert_holds(recordings(WRITERS[name](tmp_path / name, [0, 1])), [0, 1])
    os.utime(WRITERS[name](tmp_path / name, [2, 3]), ns=(1, 1))
    assert_holds(recordings(tmp_path / name), [2, 3])


@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz", "snappy.parquet", "plain.parquet"])
def test_start_up_advises_to_prepare_only_compressed_shards(name, tmp_path, monkeypatch, little_kept):
    monkeypatch.setattr(members, "_SLOW_BYTES", 3000)
    config = resolve("demo", [f"data.sources=[{WRITERS[name](tmp_path / name, range(20))}]"])
    said = []
    inputs = Inputs(config, SimpleNamespace(say=said.append, warn=said.append))
    assert any("codec prepare" in line for line in said) == (name in ("a.tar.gz", "snappy.parquet"))
    assert inputs.sampler.batch(0, range(2)).any()


def damaged(content, random):
    """Cut short, or with a bit flipped, a stretch overwritten or a stretch gone; often near the end, in a footer."""
    content = bytearray(content)
    place = random.integers(len(content) * 9 // 10 if random.random() < 0.3 else 0, len(content))
    length = min(int(random.choice([1, 16, 600, 4096])), len(content) - place)
    match random.integers(5):
        case 0:
            del content[place:]
        case 1:
            content[place] ^= 1 << random.integers(8)
        case 2:
            content[place : place + length] = bytes(length)
        case 3:
            content[place : place + length] = random.bytes(length)
        case _:
            del content[place : place + length]
    return content


@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz", "snappy.parquet", "plain.parquet", "a.arrow"])
@pytest.mark.parametrize("trials", [25, pytest.param(400, marks=pytest.mark.slow)])
def test_damage_gives_the_right_audio_or_is_reported(name, trials, tmp_path):
    content = WRITERS[name](tmp_path / name, range(6)).read_bytes()
    expected = [samples(seed).tolist() for seed in range(6)]
    reported = 0
    for trial in range(trials):
        (shard := tmp_path / f"{trial}-{name}").write_bytes(damaged(content, np.random.default_rng([trials, trial])))
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always", CodecWarning)
            try:
                found = sources.index(str(shard))
                audio = [heard(item).tolist() for item in found.recordings]
            except CodecError as error:
                assert shard.name in str(error)
                reported += 1
                continue
        reported += bool(found.left_out or said)
        assert found.left_out or said or audio == expected, trial
    assert reported > trials // 3


@pytest.mark.slow
def test_a_folder_and_its_shards_give_the_same_tokens(ok, tmp_path, little_kept):
    native.save(random_model(variant(ARCHITECTURES["causal"], lstm_layers=0, residual_layers=0)), tmp_path / "model")
    (tmp_path / "files").mkdir()
    for seed in range(8):
        (tmp_path / f"files/{seed}.flac").write_bytes(encoded(seed))
    tar_of(tmp_path / "tars/0.tar", range(3))
    tar_of(tmp_path / "tars/1.tar.gz", range(3, 8), "w:gz")
    parquet_of(tmp_path / "parquet/0.parquet", range(3), compression="none")
    parquet_of(tmp_path / "parquet/1.parquet", range(3, 8), row_group_size=2)
    ok("prepare", tmp_path / "tars", tmp_path / "prepared")

    def tokens(source):
        out = tmp_path / f"{source}-tokens"
        assert "8 recordings coded" in ok("tokenize", tmp_path / source, out, "-m", tmp_path / "model")
        rows = read_rows(out / "index.jsonl")
        return {os.path.basename(row["name"]): (row["identity"], np.load(out / row["codes"]).tolist()) for row in rows}

    expected = tokens("files")
    assert len({str(codes) for _, codes in expected.values()}) == 8
    assert tokens("tars") == tokens("parquet") == tokens("prepared") == expected

    shutil.move(tmp_path / "tars", tmp_path / "moved")
    assert "8 there already" in ok("tokenize", tmp_path / "moved", tmp_path / "tars-tokens", "-m", tmp_path / "model")
