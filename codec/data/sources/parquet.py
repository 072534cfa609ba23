"""One parquet shard, as Hugging Face's `datasets` writes it: a column of audio, and often one of transcripts."""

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
from typing import Any, BinaryIO

import numpy as np

from codec.data import unpacking
from codec.data.decoders import check_rate
from codec.data.lists.fields import columns_json, text_of
from codec.data.members import Member, Scan, probe
from codec.errors import CodecError

SUFFIXES = (".parquet", ".parq", ".pq")
_AUDIO_WORDS = re.compile("audio|speech|sound|wav|flac|mp3|opus|ogg|^array$|^samples$", re.IGNORECASE)
_PATH_COLUMNS = ("audio", "audio_filepath", "audio_path", "path", "file", "file_name", "filename", "wav")
_NAME_COLUMNS = ("path", "file", "file_name", "filename", "id", "__key__")
_RATE_COLUMNS = ("sampling_rate", "sample_rate", "sr")
_BATCH_BYTES = 1 << 22
_PAGE_HEADER_BYTES = 1 << 14
"""More than lies between two values that follow one another in an uncompressed column."""
_MAX_CHANNELS = 64
_LARGE_ROW_GROUP = threading.Lock()
"""A page may be as large as its row group and is read whole, so the threads that index take turns at large ones."""


def has_signature(path: str) -> bool:
    try:
        with open(path, "rb") as file:
            return file.read(4) == b"PAR1"
    except OSError:
        return False


def scan(path: str, member_done: Callable[[], None]) -> Scan:
    """Go through the shard once, for its recordings and their transcripts."""
    found = Scan([], [], [], [])
    with _open(path) as table, open(path, "rb") as file:
        columns = _audio_columns(table.schema_arrow, path)
        first_row = 0
        for group in range(table.num_row_groups):
            metadata = table.metadata.row_group(group)
            rows = range(first_row, first_row + metadata.num_rows)
            is_large = metadata.total_byte_size > unpacking.STRETCH_BYTES
            for column in columns:
                prefix = f"{column}/" if len(columns) > 1 else ""
                try:
                    with _LARGE_ROW_GROUP if is_large else nullcontext(), _damage_reported(path):
                        part = _scan_column(path, file, table, group, column, rows, prefix, member_done)
                except CodecError as error:
                    found.left_out.append(f"Rows {rows.start:,} to {rows.stop - 1:,} are lost: {error}")
                    continue
                found.members.extend(part.members)
                found.files.extend(part.files)
                found.left_out.extend(part.left_out)
            first_row = rows.stop
        if first_row != table.metadata.num_rows:
            raise CodecError(f"{path} is damaged: it should have {table.metadata.num_rows:,} rows, not {first_row:,}.")
    return found


def unpack(path: str, stream: str, members: Sequence[Member]) -> unpacking.Contents:
    """The bytes of `members`, which ascend, from one column of one row group."""
    group, _, column = stream.partition(" ")
    wanted = {member.place for member in members}
    with _open(path) as table:
        for place, row in enumerate(_rows(table, int(group), column)):
            if place in wanted:
                yield place, _content(row, column, path) or b""


@contextmanager
def _open(path: str) -> Iterator[Any]:
    import pyarrow.parquet

    with open(path, "rb") as file, _damage_reported(path):
        # With a buffer, a column is read a page at a time instead of all at once.
        yield pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)


@contextmanager
def _damage_reported(path: str) -> Iterator[None]:
    import pyarrow

    try:
        yield
    except (pyarrow.ArrowException, OSError, UnicodeError, KeyError) as error:
        reason = " ".join(str(error).split())[:200].rstrip(".")
        raise CodecError(f"{path} is not parquet, or is cut short or damaged ({reason}). Fetch it again.") from None


def _audio_columns(schema: Any, path: str) -> list[str]:
    """The columns that hold audio, or else the one that holds the paths of audio files."""
    import pyarrow

    declared = _declared_features(schema)
    holding = [field.name for field in schema if _can_hold_audio(field.type, declared.get(field.name))]
    named = [name for name in holding if declared.get(name) == "Audio" or _AUDIO_WORDS.search(name)]
    # A list of numbers is as likely to be an embedding, so it needs a name that says audio.
    unnamed = [name for name in holding if not _is_list(schema.field(name).type)]
    strings = {field.name.lower(): field.name for field in schema if field.type in ("string", pyarrow.large_string())}
    paths = [strings[name] for name in _PATH_COLUMNS if name in strings]
    if columns := named or unnamed or paths[:1]:
        return columns
    raise CodecError(f"{path} has no column of audio, or of paths. Its columns are {', '.join(schema.names)}.")


def _declared_features(schema: Any) -> dict[str, str | None]:
    """The kind of feature that `datasets` has noted for each column. An image is stored just as audio is."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {name: feature.get("_type") for name, feature in features.items() if isinstance(feature, dict)}
    except (TypeError, KeyError, ValueError, AttributeError):
        return {}


def _can_hold_audio(kind: Any, declared: str | None) -> bool:
    from pyarrow import types

    if types.is_struct(kind):
        return declared in (None, "Audio", "Video") and any(field.name in ("bytes", "array", "path") for field in kind)
    if _is_list(kind):
        inner = kind.value_type.value_type if _is_list(kind.value_type) else kind.value_type
        return types.is_floating(inner) or types.is_integer(inner)
    return types.is_binary(kind) or types.is_large_binary(kind) or types.is_binary_view(kind)


def _is_list(kind: Any) -> bool:
    from pyarrow import types

    return types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)


def _rows(table: Any, group: int, column: str) -> Iterator[dict[str, Any]]:
    """Each row of a row group as Arrow scalars: its audio under the name of `column`, and what describes it."""
    names = [field.name for field in table.schema_arrow if field.name == column or _is_plain(field.type)]
    metadata = table.metadata.row_group(group)
    batch_size = min(1024, max(1, _BATCH_BYTES * metadata.num_rows // max(1, metadata.total_byte_size)))
    for batch in table.iter_batches(batch_size, [group], names, use_threads=False):
        batch.validate(full=True)
        for values in zip(*batch.columns, strict=True):
            yield dict(zip(batch.schema.names, values, strict=True))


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
    path: str,
    file: BinaryIO,
    table: Any,
    group: int,
    column: str,
    rows: range,
    prefix: str,
    member_done: Callable[[], None],
) -> Scan:
    """One column of one row group. `rows` are its numbers in the shard, and `prefix` goes before each name."""
    found = Scan([], [], [], [])
    locator = None
    count = 0
    for place, row in enumerate(_rows(table, group, column)):
        described = f"Row {rows.start + place:,} of {path}"
        cells = _cells(row, column)
        stated = _first(_fields(row[column]), ["path"], str) or _first(row, [column], str)
        try:
            if (content := _content(row, column, described)) is not None:
                # pyarrow aborts the process when it is asked about a damaged column, but raises when it reads one.
                # So the locator, which asks, is made only after a row has been read.
                locator = locator or _Locator(file, table, group, column)
                offset = locator.find(content)
                stream, position = (f"{group} {column}", place) if offset is None else (None, offset)
                name = _name(stated or _first(row, _NAME_COLUMNS, (str, int)), rows.start + place)
                facts = probe(io.BytesIO(content), described)
                text = text_of(cells)
                others = columns_json(cells, stated, text)
                found.members.append(Member(prefix + name, stream, position, len(content), *facts, text, others))
            elif stated and "\0" not in stated:
                found.files.append((rows.start + place + 1, stated, cells))
            else:
                raise CodecError(f"{described} has no audio in its column {column}.")
        except CodecError as error:
            found.left_out.append(str(error))
        count += 1
        member_done()
    if count != len(rows):
        raise CodecError(f"{path} is damaged: a row group has {count:,} of its {len(rows):,} rows. Fetch it again.")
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
    if not _is_list(samples.type) or not samples.is_valid:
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


class _Locator:
    """Finds where the values of an uncompressed column lie in the file, so that each can be read alone.

    Parquet's readers do not tell. But values are stored in their order, so each is looked for just after the last.
    """

    def __init__(self, file: BinaryIO, table: Any, group: int, column: str) -> None:
        self._file = file
        self._position: int | None = None
        self._offsets: dict[int, int] = {}
        """Where each value so far was found, by its hash. A dictionary page stores a repeated value once."""
        for number, leaf in enumerate(table.schema):
            if leaf.path in (column, f"{column}.bytes"):
                chunk = table.metadata.row_group(group).column(number)
                if chunk.compression == "UNCOMPRESSED":
                    self._position = max(0, chunk.dictionary_page_offset or chunk.data_page_offset)

    def find(self, content: bytes) -> int | None:
        """The offset of the column's next value, or None if it is not in the file as it is."""
        if self._position is None:
            return None
        for start in (self._position, self._offsets.get(hash(content), self._position)):
            self._file.seek(start)
            skipped = self._file.read(len(content) + _PAGE_HEADER_BYTES).find(content)
            if skipped >= 0:
                self._offsets[hash(content)] = start + skipped
                self._position = max(self._position, start + skipped + len(content))
                return start + skipped
        return None
