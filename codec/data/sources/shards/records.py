"""Single records of array_record and TFRecord files, without TensorFlow."""

import os
import struct
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from codec import optional
from codec.errors import CodecError

_TFRECORD_HEAD, _TFRECORD_TAIL = 12, 4
"""A length and its checksum come before each record, and the record's checksum after it."""


def places(path: str) -> Iterator[int]:
    """What `read` needs for each record: its index in an array_record file, its offset in a TFRecord file."""
    if _is_array_record(path):
        with closing(_reader(path)) as reader:
            yield from range(reader.num_records())
        return
    with open(path, "rb") as file:
        while head := file.read(_TFRECORD_HEAD):
            yield file.tell() - len(head)
            file.seek(_length(file, head) + _TFRECORD_TAIL, os.SEEK_CUR)


def read(path: str, place: int) -> Any:
    """The features of one `tf.train.Example`, by name."""
    from google.protobuf.message import DecodeError
    from tensorflow_datasets.proto.tf_example_generated_pb2 import Example

    try:
        if _is_array_record(path):
            with closing(_reader(path)) as reader:
                (data,) = reader.read([place])
        else:
            with open(path, "rb") as file:
                file.seek(place)
                data = file.read(_length(file, file.read(_TFRECORD_HEAD)))
        return Example.FromString(data).features.feature
    except (DecodeError, RuntimeError, OSError) as error:
        raise CodecError(f"{path} is damaged at record {place}: {error}") from None


def _is_array_record(path: str) -> bool:
    return ".array_record" in os.path.basename(path)


def _reader(path: str) -> Any:
    reader = optional.array_record().ArrayRecordReader(path, "readahead_buffer_size:0,max_parallelism:0")
    if not reader.ok():
        raise CodecError(f"{path} is cut short or damaged.")
    return reader


def _length(file: Any, head: bytes) -> int:
    (length,) = struct.unpack("<Q", head[:8].ljust(8, b"\xff"))
    if file.tell() + length + _TFRECORD_TAIL > os.fstat(file.fileno()).st_size:
        raise CodecError(f"{file.name} is cut short or damaged.")
    return length
