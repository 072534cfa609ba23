"""Small audio files, and shards of them."""

import io
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import soundfile

RATE = 8000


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


def tar_of(path, seeds, mode="w", format="FLAC"):
    pairs = [[(f"{seed}.{format.lower()}", encoded(seed, format)), (f"{seed}.txt", b"say %d" % seed)] for seed in seeds]
    return write_tar(path, [member for pair in pairs for member in pair], mode)


def parquet_of(path, seeds, **options):
    audio = [{"bytes": encoded(seed), "path": f"{seed}.flac"} for seed in seeds]
    return write_parquet(path, {"audio": audio, "text": [f"say {seed}" for seed in seeds]}, **options)


def heard(recording, start=0):
    """A mono recording as 16-bit samples."""
    return np.round(np.concatenate(list(recording.blocks(start)))[:, 0] * 2**15).astype(np.int16)
