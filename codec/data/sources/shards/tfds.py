"""Prepared TensorFlow Datasets as recordings.

TFDS cannot construct its Audio feature without TensorFlow, so this reads the dataset's description and records itself.
"""

import glob
import hashlib
import io
import json
import os
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Generator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import soundfile

from codec.audio.decoders import BLOCK
from codec.data import index_cache
from codec.data.corpus import Corpus, Recording
from codec.data.sources.lists import headings
from codec.data.sources.lists.entries import warn
from codec.data.sources.request import Request
from codec.data.sources.shards import allowance, records, splits
from codec.data.sources.walking import holds_audio
from codec.errors import CodecError, LaterVersion

PREPARED_NAME, PREPARED_VERSION = "encodec_jax_audio", "1.2.0"
_READABLE_VERSIONS = ("1.0.0", "1.1.0", PREPARED_VERSION)
_FULL_SCALES = (2**15, 2**23, 2**31)
_FLOAT_PEAK = 16
"""A float feature that goes beyond this holds raw PCM values, as TFDS stores a WAV file in one."""


@dataclass(frozen=True)
class Feature:
    """How a record holds its audio."""

    key: str
    dtype: str
    encoding: str
    """none (a list of numbers), bytes, zlib, or file."""
    channels: int = 1
    sample_rate: int = 0
    """Zero if each record has its own, and its own channel count."""
    full_scale: float = 1
    text_key: str | None = None
    """The feature that holds the transcript, if there is one."""

    def decode(self, record: Any, path: str) -> tuple[np.ndarray, int]:
        """[samples, channels] as stored, and their rate."""
        try:
            stored = record[self.key]
            if self.encoding == "file":
                return soundfile.read(io.BytesIO(stored.bytes_list.value[0]), dtype="float32", always_2d=True)
            if self.encoding == "none":
                values = np.array((stored.float_list if "float" in self.dtype else stored.int64_list).value)
            else:
                data = stored.bytes_list.value[0]
                values = np.frombuffer(_unpacked(data) if self.encoding == "zlib" else data, self.dtype)
            if self.sample_rate:
                return values.reshape(-1, self.channels), self.sample_rate
            return values.reshape(-1, _number(record, "channels")), _number(record, "sample_rate")
        except (ValueError, IndexError, zlib.error, soundfile.LibsndfileError) as error:
            raise CodecError(f"{path} has a record whose audio cannot be read: {error}") from None


@dataclass(frozen=True, slots=True)
class DatasetRecording(Recording):
    """A recording that is stored as one or more records of a dataset."""

    feature: Feature
    parts: tuple[tuple[str, int, int], ...]
    """The shard, place and length of each consecutive record."""

    def blocks(self, start: int = 0, size: int = BLOCK) -> Generator[np.ndarray, None, None]:
        for shard, place, frames in self.parts:
            if start < frames:
                audio = self.feature.decode(records.read(shard, place), shard)[0]
                for offset in range(max(0, start), frames, size):
                    yield (audio[offset : offset + size] / np.float32(self.feature.full_scale)).astype(np.float32)
            start -= frames

    @property
    def location(self) -> str:
        return f"{os.path.abspath(self.path)}#{self.name}"

    def checksum(self) -> str:
        digest = hashlib.sha256(str(self.sample_rate).encode())
        for block in self.blocks():
            digest.update(block.tobytes())
        return digest.hexdigest()[:32]


@dataclass(frozen=True, slots=True)
class PreparedSegment(DatasetRecording):
    """A segment that `codec prepare` stored. It remembers where it was cut from, for the validation split."""

    noun: ClassVar[str] = "segment"
    cut_from: tuple[str, float]
    """The identity of that recording, and the seconds into it."""

    @property
    def whole_identity(self) -> str:
        return self.cut_from[0]

    @property
    def offset(self) -> float:
        return self.cut_from[1]


class _ScannedRecord(NamedTuple):
    """What indexing learns of one record. The index cache stores it as a list in this order."""

    place: int
    file: str
    sample_rate: int
    frames: int
    identity: str
    peak: float
    text: str | None
    whole_identity: str
    offset: float
    columns_json: str = ""


def _unpacked(data: bytes) -> bytes:
    unpacker, limit = zlib.decompressobj(), allowance.FREE_BYTES + allowance.MAX_EXPANSION * len(data)
    content = unpacker.decompress(data, limit)
    if not unpacker.eof:
        raise ValueError(f"it is cut short, or unpacks to over {limit:,} bytes, the limit for its size.")
    return content


def versions_in(folder: Path) -> list[Path]:
    """The dataset folders at or below `folder`, which TFDS lays out as NAME[/CONFIG]/VERSION."""
    found = [path.parent for depth in range(4) for path in folder.glob("*/" * depth + "features.json")]
    found = [
        path for path in found if (path / "dataset_info.json").is_file() and not path.name.startswith("incomplete")
    ]
    return sorted(found, key=lambda path: [int(number) for number in re.findall(r"\d+", path.name)])


def recognises(path: Path) -> bool:
    if str(path).startswith("tfds:") or (not path.exists() and "@" in path.name):
        return True
    is_dataset = all((path / name).is_file() for name in ("features.json", "dataset_info.json"))
    return is_dataset or (path.is_dir() and not holds_audio(path) and bool(versions_in(path)))


def index(path: Path, request: Request) -> Corpus:
    """The recordings of a dataset. `path` is `tfds:NAME` or a folder, then optionally `@SPLIT`."""
    name, split = str(path), ""
    if "@" in name and not path.exists():
        name, _, split = name.rpartition("@")
    folder = _locate(name)
    if holds_audio(folder):
        warn(f"{folder} is read as a TFDS dataset, and the audio files in it are passed over.")
    try:
        info, features = (json.loads((folder / file).read_bytes()) for file in ("dataset_info.json", "features.json"))
        feature = _feature_of(info, features, folder)
        shards = _shards(folder, info, name, split, request.ask_split)
    except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError, AttributeError) as error:
        raise CodecError(f"Cannot read the description of the dataset in {folder}: {error!r}.") from None
    scan = partial(_scan, feature, lambda: request.progress(0, 0))
    by_file: dict[str, list[tuple[str, _ScannedRecord]]] = defaultdict(list)
    left_out = []
    for shard, found in zip(shards, index_cache.probe_all(folder / split, shards, scan, request.progress), strict=True):
        if isinstance(found, str):
            left_out.append(found)
            continue
        for record in (_ScannedRecord(*fields) for fields in found):
            by_file[record.file].append((shard, record))

    peak = max((record.peak for parts in by_file.values() for _, record in parts), default=0)
    if feature.encoding != "file" and ("int" in feature.dtype or peak > _FLOAT_PEAK):
        # The dtype does not give the scale: LibriTTS keeps 16-bit samples in int64.
        feature = replace(feature, full_scale=next((scale for scale in _FULL_SCALES if peak <= scale), peak))
    recordings = [_joined(parts, feature) for parts in by_file.values()]
    left_out += [f"{item.name} in {folder} holds no samples." for item in recordings if not item.frames]
    return Corpus([item for item in recordings if item.frames], left_out)


def _joined(parts: list[tuple[str, _ScannedRecord]], feature: Feature) -> Recording:
    """One file's consecutive records, each with its shard, as a recording."""
    first_shard, first = parts[0]
    _, last = parts[-1]
    is_segment = first.whole_identity not in ("", first.identity)
    kind = partial(PreparedSegment, cut_from=(first.whole_identity, first.offset)) if is_segment else DatasetRecording
    return kind(
        text=first.text,
        columns_json=first.columns_json,
        name=first.file,
        path=first_shard,
        sample_rate=last.sample_rate,
        frames=sum(record.frames for _, record in parts),
        identity=first.identity,
        feature=feature,
        parts=tuple((shard, record.place, record.frames) for shard, record in parts),
    )


def _locate(name: str) -> Path:
    """The folder of the newest version of the dataset that `name` means."""
    if name.startswith("tfds:"):
        home = Path(os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets").expanduser()
        folder = home / name.removeprefix("tfds:").replace(":", "/")
        advice = f"is not prepared in {home} (TFDS_DATA_DIR). Prepare it with `tfds build`, which needs TensorFlow"
    else:
        folder, advice = Path(name).expanduser(), "is not a TFDS dataset's folder"
    versions = versions_in(folder)
    if not versions:
        raise CodecError(f"{name} {advice}.")
    configs = sorted({str(path.parent.relative_to(folder.parent)) for path in versions})
    if len(configs) > 1:
        raise CodecError(f"{name} holds several datasets: {', '.join(configs)}. Name one.")
    return versions[-1]


def _feature_of(info: dict[str, Any], features: dict[str, Any], folder: Path) -> Feature:
    if info["name"] == PREPARED_NAME:
        if info["version"] not in _READABLE_VERSIONS:
            raise LaterVersion(folder, info["version"], PREPARED_VERSION)
        return Feature("audio", "int16", "bytes", text_key="text")
    by_key = features.get("featuresDict", {}).get("features", {})
    audio = {key: value["audio"] for key, value in by_key.items() if "audio" in value}
    text_key = next((key for key in headings.TEXT if "text" in by_key.get(key, {})), None)
    keys = list(audio) if len(audio) == 1 else [key for key in ("audio", "speech") if key in audio]
    if not keys:
        raise CodecError(
            f"The dataset in {folder} needs one Audio feature, or one called audio or speech; it has {list(audio)}."
        )
    described = audio[keys[0]]
    channels = [*map(int, described["shape"]["dimensions"]), 1][1]
    if not int(described.get("sampleRate", 0)) or channels not in (1, 2):
        raise CodecError(f"The Audio feature in {folder} must state its sample rate, and have one or two channels.")
    encoding = "file" if described.get("lazyDecode") else described.get("encoding", "none").lower()
    return Feature(keys[0], described["dtype"], encoding, channels, int(described["sampleRate"]), text_key=text_key)


def _shards(folder: Path, info: dict[str, Any], source: str, wanted: str, ask: bool) -> list[str]:
    """The shard files of the `wanted` split; by default of the training splits."""
    if (kind := info.get("fileFormat", "tfrecord")) not in ("tfrecord", "array_record"):
        raise CodecError(f"The dataset in {folder} is in {kind} files. Prepare it as array_record or tfrecord.")
    counts = {split["name"]: len(split["shardLengths"]) for split in info["splits"]}
    if wanted not in ("", "all", *counts):
        raise CodecError(f"The dataset in {folder} has no split {wanted}. Choose from {', '.join(counts)} or all.")
    if ask and not wanted and len(counts) > 1:
        raise CodecError(f"{source} has several splits. Add @SPLIT to it, with one of {', '.join(counts)} or all.")
    training = [name for name in counts if name.startswith("train")] if not wanted else []
    chosen = [wanted] if wanted in counts else training or splits.chosen(source, list(counts), wanted, ask)
    shards = []
    for name in chosen:
        found = sorted(map(str, folder.glob(glob.escape(f"{info['name']}-{name}.{kind}-") + "*[0-9]")))
        if len(found) != counts[name]:
            raise CodecError(f"The split {name} in {folder} should have {counts[name]} shards, not {len(found)}.")
        shards += found
    return shards


def _scan(feature: Feature, record_done: Callable[[], None], shard: str) -> list[list[Any]]:
    """Read every record of a shard. Returns the fields of a `_ScannedRecord` for each."""
    rows = []
    for number, place in enumerate(records.places(shard)):
        record = records.read(shard, place)
        audio, rate = feature.decode(record, shard)
        file = f"{os.path.basename(shard)}/{number}" if feature.sample_rate else _file_of(record, shard)
        peak = max(-float(audio.min(initial=0)), float(audio.max(initial=0)))
        # A prepared dataset passes on the identity of the file that each record came from.
        identity, whole, offset, columns = "", "", 0.0, ""
        text = _string(record, feature.text_key) if feature.text_key else None
        if not feature.sample_rate:
            identity, whole, columns = (_string(record, key) for key in ("identity", "whole_identity", "columns"))
            offset = sum(record["offset_microseconds"].int64_list.value) / 1e6
            text = text if any(record["has_text"].int64_list.value) else None
        identity = identity or hashlib.sha256(audio.tobytes()).hexdigest()[:24]
        peak = peak if np.isfinite(peak) else 0
        rows.append([place, file, rate, len(audio), identity, peak, text, whole, offset, columns])
        record_done()
    return rows


def _file_of(record: Any, shard: str) -> str:
    """The name of the file that a record came from. `codec tokenize` makes it a path, which must stay in its folder."""
    name = os.fsdecode(b"".join(record["file"].bytes_list.value))
    if not name or os.path.isabs(name) or ".." in Path(name).parts:
        raise CodecError(f"{shard} has a record with the impossible file name {name!r}.")
    return name


def _string(record: Any, key: str) -> str:
    """A text feature, which is empty if the record lacks it."""
    return b"".join(record[key].bytes_list.value).decode(errors="replace")


def _number(record: Any, key: str) -> int:
    return record[key].int64_list.value[0]
