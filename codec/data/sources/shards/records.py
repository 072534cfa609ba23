"""The records of a TFDS dataset, in array_record or TFRecord files, and the recordings that they make up."""

import hashlib
import io
import os
import struct
import zlib
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import soundfile

from codec import optional
from codec.audio.decoders import BLOCK
from codec.data.corpus import Recording
from codec.data.sources.shards.scanning import Allowance
from codec.errors import CodecError

_TFRECORD_HEAD, _TFRECORD_TAIL = 12, 4
"""A length and its checksum come before each record, and the record's checksum after it."""


class Feature(NamedTuple):
    """How a record holds its audio."""

    key: str
    dtype: str
    encoding: str
    """none (a list of numbers), bytes, zlib, or file."""
    text_key: str | None
    """The feature that holds the transcript, if there is one."""
    channels: int = 0
    sample_rate: int = 0
    """This and `channels` are zero in a prepared dataset, where each record has its own."""
    full_scale: float = 1

    def decode(self, record: Any, path: str) -> tuple[np.ndarray, int]:
        """[samples, channels] as stored, and their rate."""
        stored = record[self.key]
        try:
            if self.encoding == "file":
                return soundfile.read(io.BytesIO(stored.bytes_list.value[0]), dtype="float32", always_2d=True)
            if self.encoding == "none":
                values = np.array((stored.float_list if "float" in self.dtype else stored.int64_list).value)
            else:
                data = stored.bytes_list.value[0]
                values = np.frombuffer(_unpacked(data, path) if self.encoding == "zlib" else data, self.dtype)
            channels = self.channels or record["channels"].int64_list.value[0]
            return values.reshape(-1, channels), self.sample_rate or record["sample_rate"].int64_list.value[0]
        except (ValueError, IndexError, zlib.error, soundfile.LibsndfileError) as error:
            raise CodecError(f"{path} has a record whose audio cannot be read: {error}") from None


@dataclass(frozen=True, slots=True)
class DatasetRecording(Recording):
    """A recording that is stored as one or more records."""

    feature: Feature
    parts: tuple[tuple[str, int, int], ...]
    """The shard, place and length of each consecutive record."""
    cut_from: tuple[str, float]
    """Its `whole_identity` and `offset`, which `codec prepare` keeps for the validation split."""

    @property
    def noun(self) -> str:  # type: ignore[override]
        return "file" if self.whole_identity == self.identity else "segment"

    @property
    def whole_identity(self) -> str:
        return self.cut_from[0]

    @property
    def offset(self) -> float:
        return self.cut_from[1]

    @property
    def location(self) -> str:
        return f"{os.path.abspath(self.path)}#{self.name}"

    def blocks(self, start: int = 0, size: int = BLOCK) -> Generator[np.ndarray, None, None]:
        for shard, place, frames in self.parts:
            if start < frames:
                audio = self.feature.decode(read(shard, place), shard)[0]
                for offset in range(max(0, start), frames, size):
                    yield (audio[offset : offset + size] / np.float32(self.feature.full_scale)).astype(np.float32)
            start -= frames

    def checksum(self) -> str:
        digest = hashlib.sha256(str(self.sample_rate).encode())
        for block in self.blocks():
            digest.update(block.tobytes())
        return digest.hexdigest()[:32]


def places(path: str) -> Iterator[int]:
    """What `read` needs for each record: its index in an array_record file, its offset in a TFRecord file."""
    if ".array_record" in os.path.basename(path):
        with closing(_array_records(path)) as reader:
            yield from range(reader.num_records())
        return
    with open(path, "rb") as file:
        while file.peek(1):
            yield file.tell()
            file.seek(_next_length(file) + _TFRECORD_TAIL, os.SEEK_CUR)


def read(path: str, place: int) -> Any:
    """The features of one `tf.train.Example`, by name."""
    from google.protobuf.message import DecodeError
    from tensorflow_datasets.proto.tf_example_generated_pb2 import Example

    try:
        if ".array_record" in os.path.basename(path):
            with closing(_array_records(path)) as reader:
                (data,) = reader.read([place])
        else:
            with open(path, "rb") as file:
                file.seek(place)
                data = file.read(_next_length(file))
        return Example.FromString(data).features.feature
    except (DecodeError, RuntimeError, OSError) as error:
        raise CodecError(f"{path} is damaged at record {place}: {error}") from None


def _array_records(path: str) -> Any:
    reader = optional.array_record().ArrayRecordReader(path, "readahead_buffer_size:0,max_parallelism:0")
    if not reader.ok():
        raise CodecError(f"{path} is cut short or damaged.")
    return reader


def _next_length(file: BinaryIO) -> int:
    (length,) = struct.unpack("<Q", file.read(_TFRECORD_HEAD)[:8].ljust(8, b"\xff"))
    if file.tell() + length + _TFRECORD_TAIL > os.fstat(file.fileno()).st_size:
        raise CodecError(f"{file.name} is cut short or damaged.")
    return length


def _unpacked(data: bytes, path: str) -> bytes:
    unpacker, limit = zlib.decompressobj(), Allowance(path, len(data)).max_bytes
    content = unpacker.decompress(data, limit)
    if not unpacker.eof:
        raise ValueError(f"it is cut short, or unpacks to over {limit:,} bytes, the limit for its size.")
    return content
