"""Shards that the `webdataset` and `datasets` packages write."""

import warnings

import numpy as np
import pytest

from codec.data import sources
from codec.errors import CodecWarning
from tests.support.shard_files import RATE, encoded, heard, samples

with warnings.catch_warnings(action="ignore"):
    import datasets
    import webdataset

pytestmark = pytest.mark.reference

SEEDS = range(7)
TEXTS = [f"größe {seed}" for seed in SEEDS]


def checked(source):
    found = sources.index(str(source))
    assert found.left_out == [] and [item.text for item in found.recordings] == TEXTS
    for item, seed in zip(found.recordings, SEEDS, strict=True):
        assert (item.sample_rate, item.frames) == (RATE, len(samples(seed)))
        np.testing.assert_array_equal(heard(item), samples(seed))
    return found.recordings


def with_audio(values):
    # Casting a column, unlike encoding an example, does not need torchcodec.
    return datasets.Dataset.from_dict({"audio": values, "sentence": TEXTS}).cast_column("audio", datasets.Audio())


@pytest.mark.parametrize("suffix", ["tar", "tar.gz"])
def test_shards_of_a_shard_writer(suffix, tmp_path):
    with webdataset.ShardWriter(str(tmp_path / f"speech-%06d.{suffix}"), maxcount=3, verbose=0) as writer:
        for seed in SEEDS:
            transcript = {"txt": TEXTS[seed]} if seed % 2 else {"json": {"speaker": 1, "text": TEXTS[seed]}}
            writer.write({"__key__": f"{'speaker' * 20}/{seed % 3}", "flac": encoded(seed), **transcript})
    found = checked(tmp_path)
    assert found[4].name == f"speech-000001.{suffix}/{'speaker' * 20}/1.flac"
    assert {item.stream is None for item in found} == {suffix == "tar"}


def test_a_dataset_laid_out_as_on_the_hub(tmp_path):
    dataset = with_audio([{"bytes": encoded(seed), "path": f"{seed}.flac"} for seed in SEEDS])
    (tmp_path / "data").mkdir()
    for index in range(2):
        dataset.shard(2, index).to_parquet(tmp_path / f"data/train-{index:05}-of-00002.parquet", batch_size=2)
    dataset.select([0]).to_parquet(tmp_path / "data/validation-00000-of-00001.parquet")
    with pytest.warns(CodecWarning, match="Took the train split"):
        found = checked(tmp_path)
    # `datasets` leaves audio uncompressed, so each recording is read alone.
    assert [item.stream for item in found] == [None] * len(SEEDS)


def test_a_dataset_of_paths(tmp_path):
    for seed in SEEDS:
        (tmp_path / f"{seed}.flac").write_bytes(encoded(seed))
    with_audio([str(tmp_path / f"{seed}.flac") for seed in SEEDS]).to_parquet(tmp_path / "a.parquet")
    checked(tmp_path / "a.parquet")


def test_a_dataset_of_decoded_arrays(tmp_path):
    audio = [{"path": f"{seed}.wav", "array": samples(seed) / 2**15, "sampling_rate": RATE} for seed in SEEDS]
    datasets.Dataset.from_dict({"audio": audio, "text": TEXTS}).to_parquet(tmp_path / "a.parquet")
    checked(tmp_path / "a.parquet")
