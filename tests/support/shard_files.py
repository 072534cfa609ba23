"""Small audio files, and shards of them."""

import bz2
import gzip
import io
import lzma
import tarfile
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import soundfile

from codec.data import sources

RATE = 8000
_PLAIN = {"store_schema": False, "write_statistics": False}


def samples(seed, frames=None):
    """16-bit noise, of a length that differs from seed to seed."""
    return np.random.default_rng(seed).integers(-3000, 3000, frames or 900 + 37 * seed).astype(np.int16)


def encoded(seed, format="FLAC", frames=None):
    content = io.BytesIO()
    soundfile.write(content, samples(seed, frames), RATE, format=format)
    return content.getvalue()


def write_tar(path, members, mode="w", format=tarfile.PAX_FORMAT):
    """`members` are pairs of a name and its bytes, or headers of members without content."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, mode, format=format) as tar:
        for member in members:
            if isinstance(member, tarfile.TarInfo):
                tar.addfile(member)
            else:
                header = tarfile.TarInfo(member[0])
                header.size = len(member[1])
                tar.addfile(header, io.BytesIO(member[1]))
    return path


def write_parquet(path, columns, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, **options)
    return path


def write_arrow(path, columns, **options):
    """In batches of four rows, as `save_to_disk` writes them by the thousand."""
    path.parent.mkdir(parents=True, exist_ok=True)
    table = pa.table(columns)
    with pa.ipc.new_stream(str(path), table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, 4)
    return path


def tar_of(path, seeds, mode="w", format="FLAC"):
    pairs = [[(f"{seed}.{format.lower()}", encoded(seed, format)), (f"{seed}.txt", b"say %d" % seed)] for seed in seeds]
    return write_tar(path, [member for pair in pairs for member in pair], mode)


def parquet_of(path, seeds, write=write_parquet, **options):
    audio = [{"bytes": encoded(seed), "path": f"{seed}.flac"} for seed in seeds]
    return write(path, {"audio": audio, "text": [f"say {seed}" for seed in seeds]}, **options)


def heard(recording, start=0):
    """A mono recording as 16-bit samples."""
    return np.round(np.concatenate(list(recording.blocks(start)))[:, 0] * 2**15).astype(np.int16)


def recordings(source):
    found = sources.index(str(source))
    assert found.left_out == []
    return found.recordings


def assert_holds(found, seeds):
    assert [item.frames for item in found] == [len(samples(seed)) for seed in seeds]
    for item, seed in zip(found, seeds, strict=True):
        np.testing.assert_array_equal(heard(item), samples(seed))


def _header(name, size, kind=tarfile.REGTYPE):
    header = tarfile.TarInfo(name)
    header.size, header.type = size, kind
    return header.tobuf(tarfile.GNU_FORMAT)


def _tar_of_zeros(compress, name):
    """1 GiB of zeros in a few kilobytes. Streams that follow one another unpack as one."""
    return compress(_header(name, 1 << 30)) + compress(bytes(1 << 24)) * 64


def _nulls(path):
    rows = pa.table({"audio": pa.nulls(1 << 20, pa.binary())})
    with pq.ParquetWriter(path, rows.schema) as writer:
        for _ in range(50):
            writer.write_table(rows)


def _repeated(count):
    """A megabyte that a dictionary stores once."""
    return pa.DictionaryArray.from_arrays(np.zeros(count, np.int32), pa.array([bytes(1 << 20)]))


def _repeated_in_a_row(path):
    items = pa.StructArray.from_arrays([_repeated(5000)], ["bytes"])
    write_parquet(path, {"audio": pa.ListArray.from_arrays([0, 5000], items)}, **_PLAIN)


def _silent_samples(path):
    samples = pa.ListArray.from_arrays([0, 20_000_000], np.zeros(20_000_000, np.float32))
    write_parquet(path, {"audio": samples, "sampling_rate": [RATE]})


def _arrow_of_nulls(path):
    rows = pa.StructArray.from_arrays([pa.Array.from_buffers(pa.null(), 1 << 30, [None])], ["path"])
    with pa.ipc.new_stream(str(path), pa.schema([("audio", rows.type)])) as writer:
        writer.write_batch(pa.record_batch({"audio": rows}))


BOMBS = {
    "long-name.tar": lambda path: path.write_bytes(_header("a", 10**12, tarfile.GNUTYPE_LONGNAME) + bytes(1024)),
    "pax.tar": lambda path: path.write_bytes(_header("a", 10**12, tarfile.XHDTYPE) + bytes(1024)),
    "member.tar.bz2": lambda path: path.write_bytes(_tar_of_zeros(bz2.compress, "a.wav")),
    "member.tar.gz": lambda path: path.write_bytes(_tar_of_zeros(gzip.compress, "a.wav")),
    "skipped.tar.xz": lambda path: path.write_bytes(_tar_of_zeros(partial(lzma.compress, preset=0), "a.bin")),
    "headers.tar.bz2": lambda path: path.write_bytes(bz2.compress(_header("a", 0) * 2000) * 20),
    "nulls.parquet": _nulls,
    "cell.parquet": lambda path: write_parquet(path, {"audio": [bytes(80 << 20)]}, compression="zstd", **_PLAIN),
    "samples.parquet": _silent_samples,
    "repeats.parquet": lambda path: write_parquet(path, {"audio": _repeated(5000)}, **_PLAIN),
    "list.parquet": _repeated_in_a_row,
    "nulls.arrow": _arrow_of_nulls,
    "compressed.arrow": lambda path: write_arrow(path, {"audio": [bytes(1 << 20)]}, compression="zstd"),
}
"""Writers of small shards that ask for gigabytes or for hours."""
