"""Token shards, opened by Hugging Face's `datasets`."""

import numpy as np
import pytest

import codec
from codec.tokens import parquet
from tests.support.cases import random_model
from tests.support.token_folders import write_manifest
from tests.tokens.test_tokenize import CONFIG

pytestmark = [pytest.mark.reference, pytest.mark.filterwarnings("ignore")]


def test_datasets_opens_the_shards(ok, tmp_path, monkeypatch):
    import datasets

    # Otherwise `load_dataset` reports each use to the hub.
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(parquet, "_SHARD_ROWS", (2, 2))
    monkeypatch.chdir(tmp_path)
    source = write_manifest([("a", 0, 0.125, "007"), ("b", 0.125, 0.125, "né 好"), ("c", 0.0625, 0.0625, "null")])
    ok("tokenize", source, "t", "-m", random_model(CONFIG).save("model"), "--format", "parquet")
    for streaming in (False, True):
        rows = datasets.load_dataset(
            "parquet", data_files="t/data/*.parquet", split="train", cache_dir="cache", streaming=streaming
        )
        assert {row["name"]: row["text"] for row in rows} == {"a": "007", "b": "né 好", "c": "null"}
        for row, item in zip(rows, codec.Tokens("t"), strict=True):
            expected = vars(item) | {"path": "talk.wav", "columns": row["columns"]}
            np.testing.assert_equal({key: row[key] for key in expected}, expected)
