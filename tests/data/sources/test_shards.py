"""WebDataset and parquet shards as sources."""

import json
import os
import shutil
import tarfile
import tracemalloc
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from codec.config import resolve
from codec.data import members, sources, unpacking
from codec.data.sources.shards import parquet, webdataset
from codec.errors import CodecError, CodecWarning
from codec.files import read_rows
from codec.formats import native
from codec.training.inputs import Inputs
from tests.support.cases import ARCHITECTURES, random_model, variant
from tests.support.shard_files import (
    RATE,
    encoded,
    heard,
    parquet_of,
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
def small_packs(monkeypatch):
    monkeypatch.setattr(unpacking, "STRETCH_BYTES", 6000)
    monkeypatch.setattr(unpacking, "KEPT_BYTES", 12000)


def recordings(source):
    found = sources.index(str(source))
    assert found.left_out == []
    return found.recordings


def texts(source):
    return {item.member: item.text for item in recordings(source)}


def assert_holds(found, seeds):
    assert [item.frames for item in found] == [len(samples(seed)) for seed in seeds]
    for item, seed in zip(found, seeds, strict=True):
        np.testing.assert_array_equal(heard(item), samples(seed))


@pytest.mark.parametrize("name", WRITERS)
def test_a_shard_gives_the_recordings_of_its_files_in_any_order(name, tmp_path, small_packs):
    seeds = [*range(10), 3]
    found = recordings(WRITERS[name](tmp_path / name, seeds))
    assert [item.text for item in found] == [f"say {seed}" for seed in seeds]
    assert [item.name for item in found] == [f"{name}/{seed}.flac" for seed in range(10)] + [f"{name}/3.flac~2"]
    assert {item.pack is None for item in found} == {name in ("a.tar", "plain.parquet", "a.arrow")}
    (tmp_path / "3.flac").write_bytes(encoded(3))
    (plain,) = recordings(tmp_path / "3.flac")
    assert (found[3].identity, found[3].checksum()) == (plain.identity, plain.checksum())
    order = np.random.default_rng(0).integers(len(seeds), size=40)
    with ThreadPoolExecutor(4) as pool:
        for index, audio in zip(order, pool.map(lambda index: heard(found[index], 500), order), strict=True):
            np.testing.assert_array_equal(audio, samples(seeds[index])[500:])


@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz", "shard", "shard.mp3"])
def test_a_tar_of_mp3s_is_never_one_recording(name, tmp_path):
    mp3s = [(f"{seed}.mp3", encoded(seed, "MP3", 2 * RATE)) for seed in range(3)]
    found = recordings(write_tar(tmp_path / name, mp3s, "w:gz" if name.endswith("gz") else "w"))
    assert [len(heard(item)) for item in found] == [item.frames for item in found] == [2 * RATE] * 3


@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_members_find_their_transcripts(format, tmp_path):
    audio, long = encoded(0), "ü" * 90 + "/" + "x" * 150
    shard = [
        tarfile.TarInfo("empty"),
        ("./v1.0/a.txt", b"\xef\xbb\xbf first \r\n"), ("./v1.0/a.flac", audio), ("./v1.0/._a.flac", b"metadata"),
        ("b.1.flac", audio), ("b.2.flac", audio), ("b.2.txt", b"007"),
        ("c.clean.flac", audio), ("c.noisy.FLAC", audio), ("c.json", b'{"Text": "both"}'), ("c.noisy.TXT", b"own"),
        ("d.flac", audio), ("d.json", b'{"speaker": 3}'), ("d.jpg", b"picture"),
        (f"{long}.flac", audio), (f"{long}.transcript.txt", "größe".encode("utf-16")),
        ("e.flac", audio), ("e.txt", b"one"), ("e.flac", audio), ("e.txt", b"two"),
        ("../../f.flac", audio), ("/g.flac", audio),
    ]  # fmt: skip
    assert texts(write_tar(tmp_path / "a.tar", shard, format=format)) == {
        "v1.0/a.flac": " first ",
        "b.1.flac": None,
        "b.2.flac": "007",
        "c.clean.flac": "both",
        "c.noisy.FLAC": "own",
        "d.flac": None,
        f"{long}.flac": "größe",
        "e.flac": "one",
        "e.flac~2": "two",
        "f.flac": None,
        "g.flac": None,
    }


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_hard_links_are_read_and_bad_members_are_named(mode, tmp_path):
    hard, soft = tarfile.TarInfo("hard.flac"), tarfile.TarInfo("soft.flac")
    hard.type, hard.linkname, soft.type, soft.linkname = tarfile.LNKTYPE, "0.flac", tarfile.SYMTYPE, "0.flac"
    shard = [("0.flac", encoded(0)), ("0.txt", b"\xe9"), ("1.flac", encoded(1)), hard, soft, ("bad.wav", b"no")]
    with pytest.warns(CodecWarning, match=r"a\.tar cannot be used.* 0\.txt is not UTF-8"):
        found = sources.index(str(write_tar(tmp_path / "a.tar", shard, mode)))
    assert_holds(found.recordings, [0, 1, 0])
    assert [reason.split()[0] for reason in found.left_out] == ["soft.flac", "bad.wav"]


def test_tars_that_were_joined_are_read_to_the_end(tmp_path):
    parts = [tar_of(tmp_path / "part.tar", seeds).read_bytes() for seeds in ([0, 1], [2])]
    (tmp_path / "all.tar").write_bytes(b"".join(parts))
    assert_holds(recordings(tmp_path / "all.tar"), [0, 1, 2])


def test_a_long_member_is_read_in_constant_memory(tmp_path):
    shard = write_tar(tmp_path / "a.tar", [("long.wav", encoded(0, "WAV", 8_000_000))])
    tracemalloc.start()
    (item,) = recordings(shard)
    assert sum(map(len, item.blocks())) == 8_000_000 and item.checksum()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4_000_000


def floats(seed):
    return (samples(seed) / 2**15).tolist()


COLUMNS = {
    "raw bytes": {"id": [7, 8], "wav": [encoded(0), encoded(1)]},
    "large bytes": {"blob": pa.array([encoded(0), encoded(1)], pa.large_binary())},
    "array": {"audio": [{"array": floats(seed), "path": None, "sampling_rate": RATE} for seed in (0, 1)]},
    "array beside its rate": {"audio": [floats(0), floats(1)], "sampling_rate": [RATE] * 2, "embedding": [[0.5]] * 2},
    "integers": {"speech": [samples(0).tolist(), samples(1).tolist()], "sr": [RATE] * 2},
    "channels first": {"audio": [{"array": [floats(seed)] * 2, "sampling_rate": RATE} for seed in (0, 1)]},
    "beside an image": {
        "image": [{"bytes": b"picture", "path": "a.png"}] * 2,
        "audio": [{"bytes": encoded(seed), "path": f"/home/writer/{seed}.flac"} for seed in (0, 1)],
    },
}


@pytest.mark.parametrize("form", COLUMNS)
@pytest.mark.parametrize(("name", "write"), [("a.parquet", write_parquet), ("a.arrow", write_arrow)])
def test_a_table_holds_audio_in_many_forms(form, name, write, tmp_path):
    found = recordings(write(tmp_path / name, COLUMNS[form] | {"Sentence": ["007", None]}))
    assert_holds(found, [0, 1])
    assert [(item.sample_rate, item.text) for item in found] == [(RATE, "007"), (RATE, None)]
    names = {"raw bytes": ["7", "8"], "beside an image": ["0.flac", "1.flac"]}.get(form, ["0", "1"])
    assert [item.member for item in found] == names


@pytest.mark.parametrize(
    ("name", "options"), [("a.parquet", {}), ("a.parquet", {"compression": "none"}), ("a.arrow", {})]
)
def test_each_recording_in_a_list_of_audio_counts_and_a_shared_text_is_no_transcript(name, options, tmp_path):
    turns = [[{"bytes": encoded(seed), "path": "a.flac"} for seed in row] for row in ([0, 1], [], [2])]
    write = write_arrow if name == "a.arrow" else write_parquet
    found = sources.index(str(write(tmp_path / name, {"turns": turns, "text": ["both", "", "one"]}, **options)))
    assert_holds(found.recordings, [0, 1, 2])
    assert [(item.member, item.text, item.columns) for item in found.recordings] == [
        ("0/0-a.flac", None, {"row_text": "both"}),
        ("0/1-a.flac", None, {"row_text": "both"}),
        ("a.flac", "one", {}),
    ]
    assert found.left_out == [f"Row 1 of {tmp_path / name} has no audio in its column turns."]


def test_a_dataset_that_was_saved_to_disk_gives_its_splits_and_not_its_caches(tmp_path):
    for name, seed in (("train/data-00000-of-00001", 0), ("train/cache-0123456789abcdef", 0), ("test/data-0", 1)):
        parquet_of(tmp_path / f"{name}.arrow", [seed], write_arrow)
    (tmp_path / "train/dataset_info.json").write_text("{}")
    assert_holds(recordings(f"{tmp_path}@train"), [0])
    assert_holds(recordings(tmp_path / "test"), [1])


@pytest.mark.parametrize("as_struct", [False, True])
def test_parquet_may_only_name_its_files(as_struct, tmp_path):
    (tmp_path / "clips").mkdir()
    for seed in (0, 1):
        (tmp_path / f"clips/{seed}.flac").write_bytes(encoded(seed))
    paths = ["clips/0.flac", str(tmp_path / "clips/1.flac"), "clips/gone.flac"]
    audio = [{"bytes": None, "path": path} for path in paths] if as_struct else paths
    found = sources.index(str(write_parquet(tmp_path / "data/a.parquet", {"audio": audio, "text": [*"abc"]})))
    assert_holds(found.recordings, [0, 1])
    assert [item.text for item in found.recordings] == ["a", "b"]
    assert len(found.left_out) == 1 and "gone.flac" in found.left_out[0]


def test_each_audio_column_counts_and_empty_rows_are_named(tmp_path):
    def column(*seeds):
        return [None if seed is None else {"bytes": encoded(seed), "path": "a.flac"} for seed in seeds]

    features = {"clean": {"_type": "Audio"}, "noisy": {"_type": "Audio"}, "cover": {"_type": "Image"}}
    table = pa.table({"clean": column(0, 1), "noisy": column(2, None), "cover": column(3, 4)})
    table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    pq.write_table(table, tmp_path / "a.parquet")
    found = sources.index(str(tmp_path / "a.parquet"))
    assert_holds(found.recordings, [0, 1, 2])
    assert [item.member for item in found.recordings] == ["clean/a.flac", "clean/a.flac~2", "noisy/a.flac"]
    assert found.left_out == [f"Row 1 of {tmp_path / 'a.parquet'} has no audio in its column noisy."]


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


@pytest.mark.parametrize("kind", [webdataset, parquet])
def test_reading_in_order_unpacks_a_shard_once_and_keeps_little(kind, tmp_path, monkeypatch, small_packs):
    unpacked, unpack = [], kind.unpack
    monkeypatch.setattr(kind, "unpack", lambda *given: (unpacked.append(1) or pair for pair in unpack(*given)))
    seeds = range(30)
    shard = parquet_of(tmp_path / "a.parquet", seeds) if kind is parquet else tar_of(tmp_path / "a.tgz", seeds, "w:gz")
    ordered = sorted(recordings(shard), key=lambda item: (item.reading_order, item.identity))
    assert len({item.reading_order for item in ordered}) > 5
    for item in ordered:
        heard(item)
    assert len(unpacked) == 30
    assert sum(len(data) for pack in unpacking.UNPACKER._kept.values() for data in pack.values()) <= 12000


@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz", "snappy.parquet", "plain.parquet"])
def test_start_up_advises_to_prepare_only_compressed_shards(name, tmp_path, monkeypatch, small_packs):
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


def test_damage_to_a_parquet_footer_never_aborts_the_process(tmp_path):
    content = parquet_of(tmp_path / "a.parquet", [0], compression="none").read_bytes()
    footer = len(content) - 8 - int.from_bytes(content[-8:-4], "little")
    refused = 0
    # The footer starts with the schema. A bit there can change a column's type, or whether it may be null.
    for place in range(footer, footer + 60):
        (tmp_path / "a.parquet").write_bytes(content[:place] + bytes([content[place] ^ 2]) + content[place + 1 :])
        try:
            scan = parquet.scan(str(tmp_path / "a.parquet"), lambda: None)
        except CodecError:
            refused += 1
        else:
            assert scan.left_out or scan.files or [member.frames for member in scan.members] == [len(samples(0))]
    assert refused


@pytest.mark.slow
def test_a_folder_and_its_shards_give_the_same_tokens(ok, tmp_path, small_packs):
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
