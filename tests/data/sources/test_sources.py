"""File lists, TFDS datasets and the index."""

import gzip
import json
import shutil
import sys
import tarfile

import numpy as np
import pytest
import soundfile

from codec import CodecError
from codec.config import resolve
from codec.data import SAMPLE, preparing, probing, sources
from codec.training.inputs import Inputs
from codec.training.report.display import Display
from tests.support.cases import RECORDED

NAMES = ["a/one, two.wav", "a/é;|.FLAC", "b/3.wav"]


@pytest.fixture
def folder(tmp_path):
    for index, name in enumerate(NAMES, 1):
        (tmp_path / "audio" / name).parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(tmp_path / "audio" / name, np.full(8000 * index, index / 8), 8000)
    return tmp_path / "audio"


def listed(source):
    return [(item.name, item.frames) for item in sources.index(str(source)).recordings]


def whole(recording, start=0):
    return np.concatenate(list(recording.blocks(start)))


def lines(template, head=""):
    return head + "".join(template.format(name) + "\n" for name in NAMES)


LISTS = {
    "plain.txt": lines("audio/{}").encode(),
    "encodec-pytorch.csv": lines('"ROOT/{}"').encode(),
    "fairseq.tsv": lines("{}\t8000", "ROOT\n").encode(),
    "spreadsheet.CSV": lines('7; "audio/{}" ;1,5', "My corpus;;\n;;\nid;Path;seconds\n")
    .replace("\n", "\r\n")
    .encode("utf-8-sig"),
    "windows.txt": lines('audio/{}\tsaid "hello').replace("/", "\\").encode("utf-16"),
    "legacy.lst": lines("audio/{}", "# made from b/3.wav\n\n").encode("cp1252"),
    "pairs.csv": lines('b/3.wav,"audio/{}"', "noisy,path\n").encode(),
    "audiocraft.jsonl.gz": lines('{{"path": "ROOT/{}", "duration": 1.0, "sample_rate": 8000}}').encode(),
    "array.json": json.dumps([{"audio_filepath": f"audio/{name}"} for name in NAMES], indent=1).encode(),
}


@pytest.mark.parametrize("name", LISTS)
def test_a_list_names_what_the_folder_holds(folder, name):
    content = LISTS[name].replace(b"ROOT", bytes(folder))
    (path := folder.parent / name).write_bytes(gzip.compress(content) if name.endswith("gz") else content)
    assert listed(path) == listed(folder) == list(zip(NAMES, (8000, 16000, 24000), strict=True))
    assert sources.index(str(path)).left_out == []


def test_bad_lines_are_reported_and_bad_lists_refused(folder):
    (path := folder / "list.csv").write_text(lines('"{}"') + "missing.wav\noops\n")
    assert [reason.replace(f"{folder}/", "") for reason in sources.index(str(path)).left_out] == [
        "Entry 5 of list.csv names no audio file.",
        "missing.wav cannot be opened: No such file or directory.",
    ]
    for content, message in [
        ("", "names no audio files"),
        ("b/3.wav,b/3.wav\n", "columns 1 and 2"),
        ("\0", "not text"),
    ]:
        path.write_text(content)
        with pytest.raises(CodecError, match=message):
            sources.index(str(path))


def test_the_index_is_remembered_until_a_file_changes(folder, monkeypatch):
    listed(folder)
    probed, probe = [], probing._probe
    monkeypatch.setattr(probing, "_probe", lambda path: probed.append(path) or probe(path))
    soundfile.write(folder / "b/3.wav", np.zeros(5), 8000)
    assert listed(folder)[1:] == [(NAMES[1], 16000), ("b/3.wav", 5)] and probed == [str(folder / "b/3.wav")]


def inputs(*overrides, **data):
    return Inputs(resolve("tiny", overrides, {"data": data}), Display(quiet=True))


def test_a_folder_a_list_and_a_prepared_dataset_give_the_same_clips(run, tmp_path, monkeypatch):
    monkeypatch.setattr(preparing, "RECORD_SECONDS", 1)
    monkeypatch.setattr(preparing, "SHARD_BYTES", 1 << 20)
    (tmp_path / "list.txt").write_text("".join(f"{path}\n" for path in SAMPLE.rglob("*.flac")))
    assert "holds 13 files (100 s)" in run("prepare", tmp_path / "list.txt", tmp_path / "prepared")[1]
    assert len(list((tmp_path / "prepared").glob("*.array_record-*"))) > 3 and "tensorflow" not in sys.modules
    first, *others = (
        inputs(sources=[str(source)]) for source in (SAMPLE, tmp_path / "list.txt", tmp_path / "prepared")
    )
    for other in others:
        assert other.fingerprint() == first.fingerprint()
        np.testing.assert_allclose(other.sampler.batch(1, range(64)), first.sampler.batch(1, range(64)), atol=1e-4)
        np.testing.assert_allclose(np.hstack(other.validation_clips()), np.hstack(first.validation_clips()), atol=1e-4)


def test_tfds_itself_reads_a_prepared_dataset(run, folder, tmp_path):
    import tensorflow_datasets as tfds

    soundfile.write(folder / "nan.wav", [np.nan], 8000, "FLOAT")
    status, output = run("prepare", folder, tmp_path / "prepared", "--sample-rate", 16000, "--channels", 2)
    assert status == 0 and "nan.wav holds samples that are NaN" in output
    record = tfds.builder_from_directory(tmp_path / "prepared").as_data_source("train")[2]
    assert (record["file"], record["sample_rate"], record["audio"].shape) == (b"b/3.wav", 16000, (96000,))
    assert record["audio"][5000] == 3 / 8 * 2**15
    assert "exists already" in run("prepare", folder, tmp_path / "prepared")[1]


@pytest.fixture
def catalogue(tmp_path, monkeypatch):
    """Written by TFDS and TensorFlow, with real Audio features: see tests/reference/data/record_tfds.py."""
    with tarfile.open(RECORDED / "tfds.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    return tmp_path


@pytest.mark.parametrize("name", ["int16", "int64", "float32", "float32_from_wav", "stereo_zlib", "lazy"])
def test_an_audio_feature_reads_at_the_right_scale(catalogue, name):
    ramp = np.arange(-200, 200)[:, None] / 512
    recordings = sources.index(f"tfds:as_{name}").recordings
    assert [(item.sample_rate, item.frames) for item in recordings] == [(22050, 400)] * 2
    np.testing.assert_array_equal(whole(recordings[1], 7), (np.hstack([ramp, -ramp]) if "stereo" in name else ramp)[7:])
    assert [item.text for item in recordings] == ["a ramp"] * 2
    assert len(sources.index(f"{catalogue}/as_{name}@test").recordings) == 1


def test_a_dataset_gives_all_its_splits_or_asks_for_one(catalogue):
    assert len(sources.index("tfds:as_int16@all").recordings) == 3
    with pytest.raises(CodecError, match=r"several splits.*train, test or all"):
        sources.index("tfds:as_int16", ask_split=True)


def test_a_wrong_or_damaged_dataset_is_named(catalogue):
    for name in ("int16", "int64"):
        (shard,) = (catalogue / f"as_{name}").rglob("*-train.*")
        shard.write_bytes(shard.read_bytes()[:-70000] if name == "int64" else shard.read_bytes()[:-9])
    shutil.copytree(catalogue / "as_lazy", catalogue / "as_lazy" / "other")
    for source, message in [
        ("tfds:as_int16", "cut short or damaged"),
        ("tfds:as_int64", "cut short or damaged"),
        ("tfds:as_float32@valid", "no split valid. Choose from train, test"),
        ("tfds:as_lazy", "several datasets"),
        ("tfds:nothing", "is not prepared in"),
    ]:
        with pytest.raises(CodecError, match=message):
            sources.index(source)


def test_sources_mix_by_duration_or_by_weight(folder):
    two = {"sources": [str(folder / "a"), str(folder / "b")], "valid_share": 0}
    for weights, share in (([], 0.5), ([1, 9], 0.9)):
        levels = inputs(**two, weights=weights).sampler.batch(1, range(400))[:, 0, 0]
        assert np.mean(levels == 3 / 8) == pytest.approx(share, abs=0.06)
    with pytest.raises(CodecError, match="one weight for each of the 2 sources"):
        inputs(**two, weights=[1])


def test_clips_are_mixed_as_often_as_asked_and_never_clip(folder):
    levels = inputs(sources=[str(folder / "b")], mix=[0.3, 0.1]).sampler.batch(1, range(500))[:, 0, 0]
    assert [np.isclose(levels, level).mean() for level in (3 / 8, 6 / 8, 1)] == pytest.approx([0.6, 0.3, 0.1], abs=0.06)


@pytest.mark.parametrize("suffix", ["ogg", "wav", "aiff"])
def test_a_file_of_headers_alone_is_left_out(tmp_path, suffix):
    soundfile.write(tmp_path / f"none.{suffix}", np.zeros((0, 2)), 22050)
    soundfile.write(tmp_path / "some.wav", np.zeros(100), 22050)
    soundfile.write(tmp_path / "more.wav", np.zeros(100), 22050)
    found = sources.index(str(tmp_path))
    assert len(found.recordings) == 2 and f"none.{suffix}" in found.left_out[0]
