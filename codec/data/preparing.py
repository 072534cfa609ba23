"""Any source as a sharded TFDS dataset of short records, from which a clip is quick to read."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from codec import files
from codec.data.audio import conform, cut
from codec.data.corpus import Corpus, Recording
from codec.data.datasets import PREPARED_NAME, PREPARED_VERSION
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
    """Each file keeps its rate and channels unless they are given. Returns why files were left out or cut short."""
    import tensorflow_datasets as tfds
    from array_record.python.array_record_module import ArrayRecordWriter

    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise CodecError(f"{folder} exists already. Remove it or choose another name.")
    numbers = dict.fromkeys(("start", "sample_rate", "channels"), np.int64)
    audio = tfds.features.Tensor(shape=(None,), dtype=np.int16, encoding="bytes", doc="Interleaved samples.")
    features = tfds.features.FeaturesDict({"audio": audio, "file": tfds.features.Text(), **numbers})
    failures, lengths, sizes = list(corpus.left_out), [], []
    with files.new_folder(folder) as draft:
        writer: Any = None
        for record in map(features.serialize_example, _examples(corpus, sample_rate, channels, failures, progress)):
            if writer is None or sizes[-1] >= SHARD_BYTES:
                if writer is not None:
                    writer.close()
                # PCM hardly compresses, and a group of one record can be read alone.
                writer = ArrayRecordWriter(str(draft / str(len(lengths))), "group_size:1,uncompressed")
                lengths.append(0)
                sizes.append(0)
            writer.write(record)
            lengths[-1] += 1
            sizes[-1] += len(record)
        if writer is None:
            raise CodecError(f"No file could be read. The first: {failures[0]}")
        writer.close()
        for index in range(len(lengths)):
            (draft / str(index)).rename(draft / f"{PREPARED_NAME}-train.array_record-{index:05}-of-{len(lengths):05}")
        identity = tfds.core.DatasetIdentity(PREPARED_NAME, tfds.core.Version(PREPARED_VERSION), str(draft), __name__)
        info = tfds.core.DatasetInfo(builder=identity, features=features, description="Audio prepared by encodec-jax.")
        info.set_file_format("array_record")
        info.set_splits(tfds.core.SplitDict([tfds.core.SplitInfo("train", lengths, sum(sizes))]))
        info.write_to_directory(draft)
    return failures


def _examples(
    corpus: Corpus,
    sample_rate: int | None,
    channels: int | None,
    failures: list[str],
    progress: Callable[[float, float], None],
) -> Iterator[dict[str, Any]]:
    done, total = 0.0, sum(item.seconds for item in corpus.recordings)
    for item in corpus.recordings:
        try:
            yield from _records_of(item, sample_rate or item.sample_rate, channels)
        except CodecError as error:
            failures.append(str(error))
        progress(done := done + item.seconds, total)


def _records_of(item: Recording, rate: int, channels: int | None) -> Iterator[dict[str, Any]]:
    channels = channels or next((block.shape[1] for block in item.blocks(size=1)), 1)
    size = RECORD_SECONDS * rate
    for index, piece in enumerate(cut(conform(item.blocks(), item.sample_rate, rate, channels, item.path), size, size)):
        samples = np.clip(np.round(piece * 2**15), -(2**15), 2**15 - 1).astype(np.int16)
        yield {
            "audio": samples.ravel(),
            "file": os.fsencode(item.name),
            "start": index * size,
            "sample_rate": rate,
            "channels": channels,
        }
