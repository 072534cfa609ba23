"""The recordings in a table as Hugging Face's `datasets` writes it: a column of audio, and often one of text."""

import io
import json
import mmap
import posixpath
import re
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from datetime import timedelta
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np
import pyarrow
from pyarrow import types

from codec.audio.decoders import check_rate
from codec.data.sources.lists.fields import columns_json, text_of
from codec.data.sources.shards import tables
from codec.data.sources.shards.scanning import Member, Scan, probe
from codec.data.unpacking import Contents
from codec.errors import CodecError

_AUDIO_WORDS = re.compile("audio|speech|sound|wav|flac|mp3|opus|ogg|^array$|^samples$", re.IGNORECASE)
_PATH_COLUMNS = ("audio", "audio_filepath", "audio_path", "path", "file", "file_name", "filename", "wav")
_NAME_COLUMNS = ("path", "file", "file_name", "filename", "id", "__key__")
_RATE_COLUMNS = ("sampling_rate", "sample_rate", "sr")
_MAX_CHANNELS = 64
_LARGE_GROUP_BYTES, _LARGE_GROUP = 1 << 26, threading.Lock()
"""A page may be as large as its row group and is read whole, so the threads that index take turns at large ones."""


class _Item(NamedTuple):
    """One recording in a column."""

    row: int
    name: str
    path: str | None
    """The path that the table states for it."""
    cells: dict[str, Any]
    """The other columns of its row, as values that JSON can hold."""
    content: bytes
    """Its audio as the bytes of a file. If there are none, `fault` says why, unless it is the file at `path`."""
    fault: str
    place: int
    """The bytes of the items before it in its row group."""


def scan(path: str, member_done: Callable[[], None]) -> Scan:
    """Go through the shard once, for its recordings and their transcripts."""
    found: list[Member | str] = []
    files, first_row = [], 0
    with tables.opened(path) as table:
        if not (columns := _audio_columns(table.schema)):
            names = ", ".join(table.schema.names)
            return Scan(no_audio=f"{path} has no column of audio, or of paths. Its columns are {names}.")
        table.allowance.spend(entries=len(columns) * sum(max(0, rows) for rows, _ in table.groups))
        for group, (rows, size) in enumerate(table.groups):
            for column in columns:
                prefix = f"{column}/" if len(columns) > 1 else ""
                locator = _Locator(path, table.plain_start(group, column))
                with _LARGE_GROUP if size > _LARGE_GROUP_BYTES else nullcontext():
                    for item in _items(table, group, column, first_row):
                        if item.content or item.fault:
                            found.append(item.fault or _member(item, prefix, f"{group} {column}", locator))
                        else:
                            files.append((item.row + 1, str(item.path), item.cells))
                        member_done()
            first_row += rows
    return Scan(found, files)


def unpack(path: str, stream: str) -> Contents:
    """The recordings in one column of one row group."""
    group, _, column = stream.partition(" ")
    with tables.opened(path) as table:
        yield from ((item.place, item.content) for item in _items(table, int(group), column) if item.content)


class _Locator:
    """Finds where the values of an uncompressed column lie in the file, so that each can be read alone.

    pyarrow does not tell. But values are stored in their order, so each is looked for after the last.
    """

    def __init__(self, path: str, start: int) -> None:
        self.path, self._position = path, start
        self._offsets: dict[int, int] = {}
        """Where each value so far was found, by its hash. A dictionary page stores a repeated value once."""

    def find(self, content: bytes) -> int:
        """The offset of the column's next value, or -1. After one that is not there as it is, none is looked for."""
        if self._position < 0:
            return -1
        with open(self.path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
            offset = mapped.find(content, self._offsets.get(hash(content), self._position))
        self._offsets[hash(content)] = offset
        self._position = -1 if offset < 0 else max(self._position, offset + len(content))
        return offset


def _member(item: _Item, prefix: str, stream: str, locator: _Locator) -> Member | str:
    offset = locator.find(item.content)
    if isinstance(facts := probe(io.BytesIO(item.content), f"Row {item.row:,} of {locator.path}"), str):
        return facts
    stream, place = (stream, item.place) if offset < 0 else ("", offset)
    text = text_of(item.cells)
    others = columns_json(item.cells, item.path, text)
    return Member(prefix + item.name, stream, place, len(item.content), *facts, text, others)


def _items(table: tables.Table, group: int, column: str, first_row: int = 0) -> Iterator[_Item]:
    """The recordings in one column of one row group. A row without any counts as one, so that it is reported."""
    place = 0
    for number, (cell, row) in enumerate(_rows(table, group, column), first_row):
        described, cells = f"Row {number:,} of {table.path}", {key: _for_json(value) for key, value in row.items()}
        values = cell.values if _holds_several(cell.type) and cell.is_valid and len(cell) else [cell]
        table.allowance.spend(entries=len(values) - 1)
        if len(values) > 1:  # The row's text is not the transcript of any one of its recordings.
            cells = {f"row_{key}" if text_of({key: ""}) is not None else key: value for key, value in cells.items()}
        for turn, fields in enumerate(map(_fields, values)):
            path, content, fault = _first(fields, ["path"], str), _first(fields, ["bytes"], bytes) or b"", ""
            if not content and (samples := _first(fields, ["array"], pyarrow.Array)) is not None:
                try:
                    content = _as_wav(samples, _first(row | fields, _RATE_COLUMNS, int | float), described)
                except CodecError as error:
                    fault = str(error)
            elif not content and (not path or "\0" in path):
                fault = f"{described} has no audio in its column {column}."
            texts = [value for value in (path, *cells.values()) if isinstance(value, str)]
            table.allowance.spend(len(content) + sum(map(len, texts)))
            name = _name(path or _first(row, _NAME_COLUMNS, str | int), number)
            name = f"{number}/{turn}-{name}" if len(values) > 1 else name
            yield _Item(number, name, path, cells, content, fault, place)
            place += len(content)


def _rows(table: tables.Table, group: int, column: str) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Each row's Arrow scalar in `column`, and its values in the columns that hold neither bytes nor lists."""
    simple = (field for field in table.schema if not field.type.num_fields and field.name != column)
    names = [field.name for field in simple if not re.search("binary|extension", str(field.type))]
    for batch in table.batches(group, [column, *names]):
        batch.validate(full=True)
        for scalars in zip(*batch.columns, strict=True):
            row = dict(zip(batch.schema.names, scalars, strict=True))
            yield row.pop(column), {name: _value(scalar) for name, scalar in row.items()}


def _fields(cell: Any) -> dict[str, Any]:
    """The fields of a struct. Any other cell stands for whichever of `bytes`, `path` and `array` has its type."""
    if not cell.is_valid or _holds_several(cell.type):
        return {}
    if types.is_struct(cell.type):
        return {name: _value(scalar) for name, scalar in cell.items()}
    return dict.fromkeys(("bytes", "path", "array"), _value(cell))


def _value(scalar: Any) -> Any:
    """An Arrow scalar as Python's value. A list stays an Arrow array, and anything else that is nested is None."""
    if scalar.type.num_fields:
        return scalar.values if _is_list(scalar.type) else None
    try:
        return scalar.as_py()
    except (ValueError, OverflowError):  # Python's times have a smaller range than Arrow's, and no nanoseconds.
        return str(scalar.cast("string"))


def _for_json(value: Any) -> Any:
    if isinstance(value, timedelta | Decimal):
        return value.total_seconds() if isinstance(value, timedelta) else float(value)
    return value if isinstance(value, str | int | float | None) else str(value)


def _first(values: dict[str, Any], keys: Sequence[str], kind: Any) -> Any:
    """The value of the first of `keys`, in any case, that has one of this kind, or None."""
    values = {key.lower(): value for key, value in values.items()}
    return next((values[key] for key in keys if isinstance(values.get(key), kind)), None)


def _name(stated: str | int | None, row: int) -> str:
    """An absolute path is one on the machine that wrote the shard, and only its last part means anything here."""
    name = str(row if stated in (None, "") else stated).replace("\\", "/")
    return posixpath.basename(name) if re.match(r"/|\w+:/", name) else name


def _as_wav(values: Any, sample_rate: float | None, described: str) -> bytes:
    """A list of numbers, or of lists of them, as a float WAV file. Integers are 16-bit PCM."""
    if sample_rate is None or not np.isfinite(sample_rate):
        raise CodecError(f"{described} has samples but no sampling_rate.")
    check_rate(rate := round(sample_rate), described)
    is_nested = _is_list(values.type)
    if is_nested and (values.null_count or len(values.value_lengths().unique()) > 1):
        raise CodecError(f"{described} has channels of different lengths.")
    audio = (values.flatten() if is_nested else values).to_numpy(zero_copy_only=False)
    if audio.dtype.kind not in "if" or not audio.size:
        raise CodecError(f"{described} holds no samples, as floats or as signed integers.")
    if audio.dtype.kind == "i" and (audio.itemsize == 1 or audio.min() < -(2**15) or audio.max() >= 2**15):
        raise CodecError(f"{described} has integer samples that are not 16-bit. Store floats, with 1 as full scale.")
    audio = audio.reshape(len(values), -1)
    audio = audio if audio.shape[0] >= audio.shape[1] else audio.T
    if (channels := audio.shape[1]) > _MAX_CHANNELS:
        raise CodecError(f"{described} has {channels:,} channels. The limit is {_MAX_CHANNELS}.")
    with np.errstate(over="ignore"):
        data = (audio / 2**15 if audio.dtype.kind == "i" else audio).astype("<f4").tobytes()
    # libsndfile would put the time in the header, and so change the recording's identity.
    size = min(len(data), 2**32 - 37)
    layout = struct.pack("<IHHIIHH", 16, 3, channels, rate, 4 * channels * rate, 4 * channels, 32)
    return b"RIFF" + struct.pack("<I", 36 + size) + b"WAVEfmt " + layout + b"data" + struct.pack("<I", size) + data


def _audio_columns(schema: Any) -> list[str]:
    """The columns that hold audio, or else the one that holds the paths of audio files."""
    declared = _declared_features(schema)
    holding = [field.name for field in schema if _can_hold_audio(field.type, declared.get(field.name))]
    named = [name for name in holding if declared.get(name) == "Audio" or _AUDIO_WORDS.search(name)]
    # A list of numbers is as likely to be an embedding, so it needs a name that says audio.
    unnamed = [name for name in holding if not _is_list(kind := schema.field(name).type) or _holds_several(kind)]
    strings = {field.name.lower(): field.name for field in schema if field.type in ("string", pyarrow.large_string())}
    return named or unnamed or [strings[name] for name in _PATH_COLUMNS if name in strings][:1]


def _declared_features(schema: Any) -> dict[str, str | None]:
    """The kind of feature that `datasets` has noted for each column. An image is stored just as audio is."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        # A list of features is `[feature]` or `{"feature": feature}`, by the version of `datasets`.
        inner = {key: of[0] if isinstance(of, list) else of.get("feature", of) for key, of in features.items()}
        return {name: feature.get("_type") for name, feature in inner.items()}
    except (TypeError, LookupError, ValueError, AttributeError):
        return {}


def _can_hold_audio(kind: Any, declared: str | None) -> bool:
    kind = kind.value_type if _holds_several(kind) else kind
    if types.is_struct(kind):
        return declared in (None, "Audio", "Video") and any(field.name in ("bytes", "array", "path") for field in kind)
    if _is_list(kind):
        inner = kind.value_type.value_type if _is_list(kind.value_type) else kind.value_type
        return types.is_floating(inner) or types.is_integer(inner)
    return types.is_binary(kind) or types.is_large_binary(kind) or types.is_binary_view(kind)


def _is_list(kind: Any) -> bool:
    return types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)


def _holds_several(kind: Any) -> bool:
    """Whether a column has a list of recordings in each row, as `List(Audio)` does."""
    return _is_list(kind) and types.is_struct(kind.value_type)
