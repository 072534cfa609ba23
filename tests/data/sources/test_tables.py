"""The columns of parquet and Arrow files."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from codec.data import sources
from codec.data.sources.shards import columnar
from codec.errors import CodecError
from tests.support.shard_files import (
    RATE,
    assert_holds,
    encoded,
    parquet_of,
    recordings,
    samples,
    write_arrow,
    write_parquet,
)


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


def test_damage_to_a_parquet_footer_never_aborts_the_process(tmp_path):
    content = parquet_of(tmp_path / "a.parquet", [0], compression="none").read_bytes()
    footer = len(content) - 8 - int.from_bytes(content[-8:-4], "little")
    refused = 0
    # The footer starts with the schema. A bit there can change a column's type, or whether it may be null.
    for place in range(footer, footer + 60):
        (tmp_path / "a.parquet").write_bytes(content[:place] + bytes([content[place] ^ 2]) + content[place + 1 :])
        try:
            scan = columnar.scan(str(tmp_path / "a.parquet"), lambda: None)
        except CodecError:
            refused += 1
        else:
            assert scan.files or scan.found
            assert all(isinstance(member, str) or member.frames == len(samples(0)) for member in scan.found)
    assert refused


def test_a_parquet_file_with_a_damaged_page_is_left_out_and_named(tmp_path):
    parquet_of(tmp_path / "a.parquet", [0, 1])
    content = parquet_of(tmp_path / "b.parquet", [2, 3], compression="none", write_page_checksum=True).read_bytes()
    (tmp_path / "b.parquet").write_bytes(content[:500] + bytes(10) + content[510:])
    found = sources.index(str(tmp_path))
    assert_holds(found.recordings, [0, 1])
    assert len(found.left_out) == 1 and "b.parquet is not parquet, or is cut short or damaged" in found.left_out[0]
