"""Prepared TensorFlow Datasets as recordings.

TFDS cannot construct its Audio feature without TensorFlow, so this reads the dataset's description and records itself.
"""

import glob
import hashlib
import json
import os
import re
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from codec.data import index_cache
from codec.data.corpus import Corpus, Recording
from codec.data.sources.lists import headings
from codec.data.sources.lists.entries import warn
from codec.data.sources.request import Request
from codec.data.sources.shards import records, splits
from codec.data.sources.shards.records import DatasetRecording, Feature
from codec.data.sources.walking import holds_audio
from codec.errors import CodecError, LaterVersion

PREPARED_NAME, PREPARED_VERSION = "encodec_jax_audio", "1.2.0"
_READABLE_VERSIONS = ("1.0.0", "1.1.0", PREPARED_VERSION)
_DESCRIPTIONS = ("dataset_info.json", "features.json")
_FULL_SCALES = (2**15, 2**23, 2**31)
_FLOAT_PEAK = 16
"""A float feature that goes beyond this holds raw PCM values, as TFDS stores a WAV file in one."""


class _Record(NamedTuple):
    """What indexing learns of one record. Those with the same `file` make up a recording."""

    place: int
    file: str
    sample_rate: int
    frames: int
    peak: float
    identity: str
    cut_from: tuple[str, float]
    text: str | None
    columns_json: str


def recognises(path: Path) -> bool:
    if str(path).startswith("tfds:") or (not path.exists() and "@" in path.name):
        return True
    return _is_dataset(path) or (path.is_dir() and not holds_audio(path) and bool(_versions_in(path)))


def index(path: Path, request: Request) -> Corpus:
    """The recordings of a dataset. `path` is `tfds:NAME` or a folder, then optionally `@SPLIT`."""
    path, split = splits.named_in(path)
    folder = _locate(str(path))
    if holds_audio(folder):
        warn(f"{folder} is read as a TFDS dataset, and the audio files in it are passed over.")
    try:
        info, features = (json.loads((folder / file).read_bytes()) for file in _DESCRIPTIONS)
        feature = _feature_of(info, features, folder)
        shards = _shards(folder, info, str(path), split, request.ask_split)
    except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError, AttributeError) as error:
        raise CodecError(f"Cannot read the description of the dataset in {folder}: {error!r}.") from None
    by_file: dict[str, list[tuple[str, _Record]]] = defaultdict(list)
    left_out = []
    scans = index_cache.probe_all(folder / split, shards, partial(_scan, feature, request), request.progress)
    for shard, found in zip(shards, scans, strict=True):
        if isinstance(found, str):
            left_out.append(found)
        else:
            for record in map(_Record._make, found):
                by_file[record.file].append((shard, record))

    peak = max((record.peak for parts in by_file.values() for _, record in parts), default=0)
    if feature.encoding != "file" and ("int" in feature.dtype or peak > _FLOAT_PEAK):
        # The dtype does not give the scale: LibriTTS keeps 16-bit samples in int64.
        feature = feature._replace(full_scale=next((scale for scale in _FULL_SCALES if peak <= scale), peak))
    recordings = [_joined(parts, feature) for parts in by_file.values()]
    left_out += [f"{item.name} in {folder} holds no samples." for item in recordings if not item.frames]
    return Corpus([item for item in recordings if item.frames], left_out)


def _joined(parts: list[tuple[str, _Record]], feature: Feature) -> Recording:
    """One file's consecutive records, each with its shard, as a recording."""
    (path, first), frames = parts[0], sum(record.frames for _, record in parts)
    places = tuple((shard, record.place, record.frames) for shard, record in parts)
    return DatasetRecording(
        first.file, path, parts[-1][1].sample_rate, frames, first.identity, feature, places, (*first.cut_from,),
        text=first.text, columns_json=first.columns_json,
    )  # fmt: skip


def _is_dataset(folder: Path) -> bool:
    return all((folder / name).is_file() for name in _DESCRIPTIONS)


def _versions_in(folder: Path) -> list[Path]:
    """The dataset folders at or below `folder`, which TFDS lays out as NAME[/CONFIG]/VERSION. The newest is last."""
    found = [path.parent for depth in range(4) for path in folder.glob("*/" * depth + "features.json")]
    found = [path for path in found if _is_dataset(path) and not path.name.startswith("incomplete")]
    return sorted(found, key=lambda path: [int(number) for number in re.findall(r"\d+", path.name)])


def _locate(name: str) -> Path:
    """The folder of the newest version of the dataset that `name` means."""
    if name.startswith("tfds:"):
        home = Path(os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets").expanduser()
        folder = home / name.removeprefix("tfds:").replace(":", "/")
        advice = f"is not prepared in {home} (TFDS_DATA_DIR). Prepare it with `tfds build`, which needs TensorFlow"
    else:
        folder, advice = Path(name).expanduser(), "is not a TFDS dataset's folder"
    if not (versions := _versions_in(folder)):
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
    return Feature(keys[0], described["dtype"], encoding, text_key, channels, int(described["sampleRate"]))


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


def _scan(feature: Feature, request: Request, shard: str) -> list[_Record]:
    found = []
    for number, place in enumerate(records.places(shard)):
        record = records.read(shard, place)
        audio, rate = feature.decode(record, shard)
        peak = max(-float(audio.min(initial=0)), float(audio.max(initial=0)))
        file, identity, whole, offset, columns = f"{os.path.basename(shard)}/{number}", "", "", 0.0, ""
        text = _string(record, feature.text_key) if feature.text_key else None
        if not feature.sample_rate:  # A prepared dataset passes on what is known of each record's file.
            file = os.fsdecode(b"".join(record["file"].bytes_list.value))
            identity, whole, columns = (_string(record, key) for key in ("identity", "whole_identity", "columns"))
            offset = sum(record["offset_microseconds"].int64_list.value) / 1e6
            text = text if any(record["has_text"].int64_list.value) else None
        # `codec tokenize` makes the name a path, which must stay in its folder.
        if not file or os.path.isabs(file) or ".." in Path(file).parts:
            raise CodecError(f"{shard} has a record with the impossible file name {file!r}.")
        identity = identity or hashlib.sha256(audio.tobytes()).hexdigest()[:24]
        peak = peak if np.isfinite(peak) else 0
        found.append(_Record(place, file, rate, len(audio), peak, identity, (whole or identity, offset), text, columns))
        request.progress(0, 0)
    return found


def _string(record: Any, key: str) -> str:
    """A text feature, which is empty if the record lacks it."""
    return b"".join(record[key].bytes_list.value).decode(errors="replace")
