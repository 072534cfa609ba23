"""The recordings in a table as Hugging Face's `datasets` writes it: a column of audio, and often one of text."""

import io
import json
import posixpath
import re
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from decimal import Decimal
from typing import Any, Protocol

import numpy as np

from codec.audio.decoders import check_rate
from codec.data import unpacking
from codec.data.members import Member, Scan, probe
from codec.data.sources.lists.fields import columns_json, text_of
from codec.data.sources.shards.allowance import Allowance, Excess
from codec.errors import CodecError

_AUDIO_WORDS = re.compile("audio|speech|sound|wav|flac|mp3|opus|ogg|^array$|^samples$", re.IGNORECASE)
_PATH_COLUMNS = ("audio", "audio_filepath", "audio_path", "path", "file", "file_name", "filename", "wav")
_NAME_COLUMNS = ("path", "file", "file_name", "filename", "id", "__key__")
_RATE_COLUMNS = ("sampling_rate", "sample_rate", "sr")
_MAX_CHANNELS = 64
_LARGE_ROW_GROUP = threading.Lock()
"""A page may be as large as its row group and is read whole, so the threads that index take turns at large ones."""


class Table(Protocol):
    """An open parquet or Arrow file."""

    path: str
    format: str
    schema: Any
    groups: list[tuple[int, int]]
    """The rows and the unpacked bytes of each part that is read by itself."""

    def batches(self, group: int, columns: list[str], allowance: Allowance) -> Iterator[Any]:
        """The group's record batches. `allowance` is told what they take before they are read."""

    def locator(self, group: int, column: str) -> Callable[[bytes], int | None]:
        """A function that is given the column's values in turn, and tells where each lies in the file, if it does."""


def scan(table: Table, member_done: Callable[[], None]) -> Scan:
    """Go through the shard once, for its recordings and their transcripts."""
    found, path = Scan([], [], [], []), table.path
    if not (columns := _audio_columns(table.schema)):
        names = ", ".join(table.schema.names)
        return found._replace(no_audio=f"{path} has no column of audio, or of paths. Its columns are {names}.")
    allowance = _allowance(path)
    allowance.spend(entries=len(columns) * sum(max(0, count) for count, _ in table.groups))
    first_row = 0
    for group, (count, size) in enumerate(table.groups):
        rows = range(first_row, first_row + count)
        for column in columns:
            prefix = f"{column}/" if len(columns) > 1 else ""
            turn = _LARGE_ROW_GROUP if size > unpacking.STRETCH_BYTES else nullcontext()
            try:
                with turn, damage_reported(path, table.format):
                    part = _scan_column(table, group, column, rows, prefix, allowance, member_done)
            except Excess:
                raise
            except CodecError as error:
                found.left_out.append(f"Rows {rows.start:,} to {rows.stop - 1:,} are lost: {error}")
                continue
            found.members.extend(part.members)
            found.files.extend(part.files)
            found.left_out.extend(part.left_out)
        first_row = rows.stop
    return found


def unpack(table: Table, stream: str, members: Sequence[Member]) -> unpacking.Contents:
    """The bytes of `members`, which ascend, from one column of one row group."""
    group, _, column = stream.partition(" ")
    wanted = {member.place for member in members}
    allowance = _allowance(table.path)
    rows = _rows(table, int(group), column, allowance)
    for place, item in enumerate(item for row in rows for item in _items(row, column, allowance)):
        if place in wanted:
            yield place, _content(item, column, table.path) or b""


def _allowance(path: str) -> Allowance:
    return Allowance(path, "If it is sound, write it again without compression and without dictionaries.")


@contextmanager
def damage_reported(path: str, format: str) -> Iterator[None]:
    import pyarrow

    try:
        yield
    except (pyarrow.ArrowException, OSError, UnicodeError, KeyError, struct.error) as error:
        reason = " ".join(str(error).split())[:200].rstrip(".")
        raise CodecError(f"{path} is not {format}, or is cut short or damaged ({reason}). Fetch it again.") from None


def _audio_columns(schema: Any) -> list[str]:
    """The columns that hold audio, or else the one that holds the paths of audio files."""
    import pyarrow

    declared = _declared_features(schema)
    holding = [field.name for field in schema if _can_hold_audio(field.type, declared.get(field.name))]
    named = [name for name in holding if declared.get(name) == "Audio" or _AUDIO_WORDS.search(name)]
    # A list of numbers is as likely to be an embedding, so it needs a name that says audio.
    unnamed = [name for name in holding if not _is_list(kind := schema.field(name).type) or _holds_several(kind)]
    strings = {field.name.lower(): field.name for field in schema if field.type in ("string", pyarrow.large_string())}
    paths = [strings[name] for name in _PATH_COLUMNS if name in strings]
    return named or unnamed or paths[:1]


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
    from pyarrow import types

    kind = kind.value_type if _holds_several(kind) else kind
    if types.is_struct(kind):
        return declared in (None, "Audio", "Video") and any(field.name in ("bytes", "array", "path") for field in kind)
    if _is_list(kind):
        inner = kind.value_type.value_type if _is_list(kind.value_type) else kind.value_type
        return types.is_floating(inner) or types.is_integer(inner)
    return types.is_binary(kind) or types.is_large_binary(kind) or types.is_binary_view(kind)


def _is_list(kind: Any) -> bool:
    from pyarrow import types

    return types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)


def _holds_several(kind: Any) -> bool:
    """Whether a column has a list of recordings in each row, as `List(Audio)` does."""
    from pyarrow import types

    return _is_list(kind) and types.is_struct(kind.value_type)


def _rows(table: Table, group: int, column: str, allowance: Allowance) -> Iterator[dict[str, Any]]:
    """Each row of a row group as Arrow scalars: its audio under the name of `column`, and what describes it."""
    names = [field.name for field in table.schema if field.name == column or _is_plain(field.type)]
    for batch in table.batches(group, names, allowance):
        batch.validate(full=True)
        for values in zip(*batch.columns, strict=True):
            yield dict(zip(batch.schema.names, values, strict=True))


def _items(row: dict[str, Any], column: str, allowance: Allowance) -> Iterator[dict[str, Any]]:
    """The row once for each recording in it. A row without any counts as one, so that it is reported."""
    cell = row[column]
    if not (_holds_several(cell.type) and cell.is_valid and len(cell)):
        return iter([row])
    allowance.spend(entries=len(cell))
    return (row | {column: value} for value in cell.values)


def _is_plain(kind: Any) -> bool:
    """Whether a column holds text, numbers or the like, and neither bytes nor lists."""
    return not kind.num_fields and not re.search("binary|extension", str(kind))


def _cells(row: dict[str, Any], column: str) -> dict[str, Any]:
    """The row without its audio, as values that JSON can hold."""

    def plain(scalar: Any) -> Any:
        try:
            value = scalar.as_py()
        except (ValueError, OverflowError):  # Python's times have a smaller range than Arrow's, and no nanoseconds.
            return str(scalar.cast("string"))
        if isinstance(value, timedelta | Decimal):
            return value.total_seconds() if isinstance(value, timedelta) else float(value)
        return value if isinstance(value, str | int | float | None) else str(value)

    return {name: plain(scalar) for name, scalar in row.items() if name != column}


def _scan_column(
    table: Table,
    group: int,
    column: str,
    rows: range,
    prefix: str,
    allowance: Allowance,
    member_done: Callable[[], None],
) -> Scan:
    """One column of one row group. `rows` are its numbers in the shard, and `prefix` goes before each name."""
    found = Scan([], [], [], [])
    locate = None
    number, place = rows.start, 0
    for row in _rows(table, group, column, allowance):
        described, cells = f"Row {number:,} of {table.path}", _cells(row, column)
        is_shared = _holds_several(row[column].type) and row[column].is_valid and len(row[column]) > 1
        if is_shared:  # The row's text is not the transcript of any one of its recordings.
            cells = {f"row_{key}" if text_of({key: ""}) is not None else key: value for key, value in cells.items()}
        for turn, item in enumerate(_items(row, column, allowance)):
            stated = _first(_fields(item[column]), ["path"], str) or _first(item, [column], str)
            allowance.spend(sum(len(value) for value in (stated, *cells.values()) if isinstance(value, str)))
            try:
                if (content := _content(item, column, described)) is not None:
                    allowance.spend(len(content))
                    locate = locate or table.locator(group, column)
                    offset = locate(content)
                    stream, position = (f"{group} {column}", place) if offset is None else (None, offset)
                    name = _name(stated or _first(item, _NAME_COLUMNS, (str, int)), number)
                    name = f"{prefix}{number}/{turn}-{name}" if is_shared else prefix + name
                    facts, text = probe(io.BytesIO(content), described), text_of(cells)
                    others = columns_json(cells, stated, text)
                    found.members.append(Member(name, stream, position, len(content), *facts, text, others))
                elif stated and "\0" not in stated:
                    found.files.append((number + 1, stated, cells))
                else:
                    raise CodecError(f"{described} has no audio in its column {column}.")
            except Excess:
                raise
            except CodecError as error:
                found.left_out.append(str(error))
            place += 1
            member_done()
        number += 1
    if number != rows.stop:
        raise CodecError(
            f"{table.path} is damaged: a row group has {number - rows.start:,} of its {len(rows):,} rows. "
            "Fetch it again."
        )
    return found


def _name(stated: str | int | None, row: int) -> str:
    """An absolute path is one on the machine that wrote the shard, and only its last part means anything here."""
    if stated in (None, ""):
        return str(row)
    name = str(stated).replace("\\", "/")
    return posixpath.basename(name) if re.match(r"/|\w+:/", name) else name


def _fields(value: Any) -> dict[str, Any]:
    """The fields of a struct scalar. Any other has none."""
    import pyarrow

    return dict(value.items()) if isinstance(value, pyarrow.StructScalar) and value.is_valid else {}


def _first(values: dict[str, Any], keys: Sequence[str], kind: Any) -> Any:
    """The first of `keys` whose Arrow scalar is a Python value of this kind, or None."""
    values = {key.lower(): value for key, value in values.items()}
    keys = [key.lower() for key in keys]
    simple = (values[key].as_py() for key in keys if key in values and not values[key].type.num_fields)
    return next((value for value in simple if isinstance(value, kind)), None)


def _content(row: dict[str, Any], column: str, described: str) -> bytes | None:
    """The row's audio as the bytes of a file, or None if it holds none."""
    fields = _fields(row[column])
    if content := _first(fields, ["bytes"], bytes) or _first(row, [column], bytes):
        return content
    samples = fields.get("array", row[column])
    if not _is_list(samples.type) or _holds_several(samples.type) or not samples.is_valid:
        return None
    sample_rate = _first(row | fields, _RATE_COLUMNS, (int, float))
    if sample_rate is None or not np.isfinite(sample_rate):
        raise CodecError(f"{described} has samples but no sampling_rate.")
    check_rate(round(sample_rate), described)
    return _as_wav(_samples(samples.values, described), round(sample_rate))


def _samples(values: Any, described: str) -> np.ndarray:
    """A list of numbers, or of lists of them, as float32 [samples, channels]. Integers are 16-bit PCM."""
    outer = len(values)
    if _is_list(values.type):
        if values.null_count or len(values.value_lengths().unique()) > 1:
            raise CodecError(f"{described} has channels of different lengths.")
        values = values.flatten()
    audio = values.to_numpy(zero_copy_only=False)
    if audio.dtype.kind not in "if" or not audio.size:
        raise CodecError(f"{described} holds no samples, as floats or as signed integers.")
    audio = audio.reshape(outer, -1)
    audio = audio if audio.shape[0] >= audio.shape[1] else audio.T
    if audio.shape[1] > _MAX_CHANNELS:
        raise CodecError(f"{described} has {audio.shape[1]:,} channels. The limit is {_MAX_CHANNELS}.")
    if audio.dtype.kind == "i":
        if audio.itemsize == 1 or audio.min() < -(2**15) or audio.max() >= 2**15:
            raise CodecError(
                f"{described} has integer samples that are not 16-bit. Store floats, with 1 as full scale."
            )
        audio = audio / 2**15
    with np.errstate(over="ignore"):
        return audio.astype("<f4")


def _as_wav(audio: np.ndarray, sample_rate: int) -> bytes:
    """A float WAV file. libsndfile would put the time in its header, and so change the recording's identity."""
    frame_bytes, size = 4 * audio.shape[1], min(audio.nbytes, 2**32 - 37)
    layout = struct.pack("<IHHIIHH", 16, 3, audio.shape[1], sample_rate, sample_rate * frame_bytes, frame_bytes, 32)
    header = b"RIFF" + struct.pack("<I", 36 + size) + b"WAVEfmt " + layout + b"data" + struct.pack("<I", size)
    return header + audio.tobytes()
