"""Any source as a sharded TFDS dataset of short records, from which a clip is quick to read."""

import itertools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from codec import files, optional, outputs
from codec.audio.limiter import limited
from codec.audio.pcm import to_integers
from codec.audio.reading import conform, cut
from codec.data.corpus import Corpus, Recording
from codec.data.sources.shards.tfds import PREPARED_NAME, PREPARED_VERSION
from codec.errors import CodecError

RECORD_SECONDS = 10
SHARD_BYTES = 1 << 28


def prepare(
    corpus: Corpus,
    folder: Path,
    sample_rate: int | None,
    channels: int | None,
    progress: Callable[[float, float], None],
) -> list[str]:
    """Write `corpus` to `folder` as a dataset. Returns why files were left out or cut short.

    Each file keeps its rate and its channels, unless `sample_rate` or `channels` is given.
    """
    optional.array_record()
    import tensorflow_datasets as tfds

    numbers = dict.fromkeys(("start", "sample_rate", "channels", "offset_microseconds", "has_text"), np.int64)
    texts = {key: tfds.features.Text() for key in ("file", "identity", "whole_identity", "text", "columns")}
    audio = tfds.features.Tensor(shape=(None,), dtype=np.int16, encoding="bytes", doc="Interleaved samples.")
    features = tfds.features.FeaturesDict({"audio": audio, **texts, **numbers})
    failures = list(corpus.left_out)

    def examples() -> Iterator[dict[str, Any]]:
        done, total = 0.0, sum(item.seconds for item in corpus.recordings)
        for item in corpus.recordings:
            try:
                yield from _records_of(item, sample_rate or item.sample_rate, channels)
            except CodecError as error:
                failures.append(str(error))
            progress(done := done + item.seconds, total)

    with outputs.published(folder, folder=True) as draft:
        draft.mkdir()
        lengths, size = _write_shards(map(features.serialize_example, examples()), draft)
        if not lengths:
            raise CodecError(f"No file could be read. The first: {failures[0]}")
        for index in range(len(lengths)):
            (draft / str(index)).rename(draft / f"{PREPARED_NAME}-train.array_record-{index:05}-of-{len(lengths):05}")
        identity = tfds.core.DatasetIdentity(PREPARED_NAME, tfds.core.Version(PREPARED_VERSION), str(draft), __name__)
        info = tfds.core.DatasetInfo(builder=identity, features=features, description="Audio prepared by encodec-jax.")
        info.set_file_format("array_record")
        info.set_splits(tfds.core.SplitDict([tfds.core.SplitInfo("train", lengths, size)]))
        info.write_to_directory(draft)
    return failures


def _write_shards(records: Iterator[bytes], folder: Path) -> tuple[list[int], int]:
    """Write the records into files named 0, 1 and so on. Returns the number of records in each, and the total bytes."""
    lengths: list[int] = []
    total = 0
    for first in records:
        path, count, size = folder / str(len(lengths)), 0, 0
        try:
            # PCM hardly compresses, and a group of one record can be read alone.
            writer = optional.array_record().ArrayRecordWriter(str(path), "group_size:1,uncompressed")
            for record in itertools.chain([first], records):
                writer.write(record)
                count, size = count + 1, size + len(record)
                if size >= SHARD_BYTES:
                    break
            writer.close()
        except RuntimeError as error:
            raise files.WriteError(path, str(error).partition(";")[0]) from None
        lengths.append(count)
        total += size
    return lengths, total


def _records_of(item: Recording, rate: int, channels: int | None) -> Iterator[dict[str, Any]]:
    channels = channels or next((block.shape[1] for block in item.blocks(size=1)), 1)
    size = RECORD_SECONDS * rate
    blocks = limited(conform(item.blocks(), item.sample_rate, rate, channels, item.path), rate)
    for index, piece in enumerate(cut(blocks, size, size)):
        yield {
            "audio": to_integers(piece).ravel(),
            "file": os.fsencode(item.name),
            "identity": item.identity,
            "whole_identity": item.whole_identity,
            "offset_microseconds": round(item.offset * 1e6),
            # An empty transcript says that nothing is said, which differs from having none.
            "has_text": int(item.text is not None),
            "text": (item.text or "") if index == 0 else "",
            "columns": item.columns_json if index == 0 else "",
            "start": index * size,
            "sample_rate": rate,
            "channels": channels,
        }
