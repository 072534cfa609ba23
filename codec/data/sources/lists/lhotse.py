"""Lhotse's manifests of recordings, supervisions and cuts."""

import itertools
import re
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from codec.data.corpus import Corpus
from codec.data.sources.lists import json_list
from codec.data.sources.lists.entries import Entry, to_corpus
from codec.data.sources.lists.fields import columns_json
from codec.data.sources.lists.paths import child, roots_of
from codec.data.sources.lists.text import json_values
from codec.data.sources.request import Request
from codec.errors import CodecError

_PLAIN_CUTS = ("MonoCut", "MultiCut", "Cut")
_DESCRIPTIONS = ("speaker", "language", "gender")
_SAVE_AUDIO = "Write the audio to files with Lhotse's `CutSet.save_audios`, and give those cuts."
_SLACK_SECONDS = 0.01
"""How far a supervision may stick out of its cut, and still be its transcript."""

Fields = dict[str, Any]


def recognises(path: Path) -> bool:
    return json_list.recognises(path) and content_of(path) is not None


def content_of(path: Path) -> str | None:
    """Whether a JSON file holds "cuts", "recordings" or "supervisions". It is None if the file is not Lhotse's."""
    for _, fields in itertools.islice(json_values(path), 10):
        if not isinstance(fields, dict) or "id" not in fields:
            continue
        if str(fields.get("type")).endswith("Cut"):
            return "cuts"
        if {"sources", "sampling_rate"} <= fields.keys():
            return "recordings"
        if {"recording_id", "start", "duration", "channel"} <= fields.keys():
            return "supervisions"
    return None


def recordings_beside(supervisions: Path) -> Path | None:
    """The manifest whose name has `recordings` in the place of `supervisions`, gzipped or not."""
    name = re.sub("supervision", "recording", supervisions.name.lower()).removesuffix(".gz")
    found = child(supervisions.parent, name, f"{name}.gz")
    return None if found == supervisions else found


def index(path: Path, request: Request) -> Corpus:
    content = content_of(path)
    read: Callable[[int, Fields], Entry] = _cut if content == "cuts" else _recording
    if content == "supervisions":
        read = partial(_supervision, _recordings_for(path))
    return to_corpus(path, _entries(path, read), roots_of(path), request.progress)


def _entries(path: Path, read: Callable[[int, Fields], Entry]) -> Iterator[Entry | str]:
    fields: Any
    for number, fields in json_values(path):
        try:
            yield read(number, fields)
        except CodecError as error:
            yield f"Entry {number} of {path} {error}"
        except KeyError as error:
            yield f"Entry {number} of {path} lacks the key {error}."
        except (TypeError, ValueError, AttributeError, OverflowError):
            yield f"Entry {number} of {path} is damaged, or is not as Lhotse writes it."


def _recordings_for(supervisions: Path) -> dict[str, Fields]:
    path = recordings_beside(supervisions)
    if path is None:
        raise CodecError(
            f"{supervisions} holds supervisions, which name no files. Put the manifest of recordings beside it, "
            "with `recordings` in its name where this has `supervisions`, or give a manifest of cuts."
        )
    return {str(fields.get("id")): fields for _, fields in json_values(path) if isinstance(fields, dict)}


def _recording(number: int, recording: Fields) -> Entry:
    file, channel = _file_and_channel(recording, recording.get("channel_ids"))
    return Entry(number, file, name=str(recording["id"]), channel=channel)


def _supervision(recordings: dict[str, Fields], number: int, supervision: Fields) -> Entry:
    recording = recordings.get(str(supervision["recording_id"]))
    if recording is None:
        raise CodecError(f"is of {supervision['recording_id']}, which the manifest of recordings does not list.")
    return _part(number, supervision, recording, _text_of(supervision), [supervision])


def _cut(number: int, cut: Fields) -> Entry:
    if cut["type"] not in _PLAIN_CUTS:
        raise CodecError(f"is a {cut['type']}, whose audio only Lhotse can make. {_SAVE_AUDIO}")
    if "recording" not in cut:
        raise CodecError("has no recording. Cuts that hold only features, and those of Shar archives, cannot be read.")
    return _part(number, cut, cut["recording"], _transcript(cut), _heard_in(cut))


def _part(number: int, part: Fields, recording: Fields, text: str | None, supervisions: list[Fields]) -> Entry:
    """Its other columns are what all its supervisions agree on."""
    file, channel = _file_and_channel(recording, part["channel"])
    said = [{key: item.get(key) for key in _DESCRIPTIONS} | (item.get("custom") or {}) for item in supervisions]
    first, *others = said or [{}]
    agreed = {key: value for key, value in first.items() if all(other.get(key) == value for other in others)}
    start, seconds = float(part["start"]), float(part["duration"])
    return Entry(number, file, text, start, seconds, str(part["id"]), channel, sys.intern(columns_json(agreed)))


def _heard_in(cut: Fields) -> list[Fields]:
    """The supervisions of a cut's own channels."""
    channels = _as_set(cut["channel"])
    return [item for item in cut["supervisions"] if channels & _as_set(item.get("channel", cut["channel"]))]


def _transcript(cut: Fields) -> str | None:
    """The texts of a cut's supervisions in the order of time. A cut that holds only part of one has no transcript."""
    texts = []
    for item in sorted(_heard_in(cut), key=lambda item: item["start"]):
        if (text := _text_of(item)) is None:
            continue
        if item["start"] < -_SLACK_SECONDS or item["start"] + item["duration"] > cut["duration"] + _SLACK_SECONDS:
            return None
        texts.append(text)
    return " ".join(texts) if texts else None


def _text_of(supervision: Fields) -> str | None:
    text = supervision.get("text")
    if text is not None and not isinstance(text, str):
        raise TypeError
    return text


def _file_and_channel(recording: Fields, channels: int | list[int] | None) -> tuple[str, int | None]:
    """The file that has these channels of a recording, and the channel within it, or None if all are wanted."""
    if transforms := recording.get("transforms"):
        names = ", ".join(str(transform["name"]) for transform in transforms)
        raise CodecError(f"has transforms ({names}), which only Lhotse can apply. {_SAVE_AUDIO}")
    sources = recording["sources"]
    wanted = {item for source in sources for item in source["channels"]} if channels is None else _as_set(channels)
    sources = [source for source in sources if wanted.intersection(source["channels"])]
    if len(sources) > 1:
        raise CodecError(f"has its channels in {len(sources)} files. Give cuts of one channel each.")
    if not sources or not wanted.issubset(sources[0]["channels"]):
        raise CodecError(f"asks for the channels {sorted(wanted)}, which its recording does not have.")
    (source,) = sources
    if source["type"] == "command":
        raise CodecError(f"is a command, and commands are never run. {_SAVE_AUDIO}")
    if source["type"] != "file":
        raise CodecError(f"has a source of the type {source['type']}, and only files are read. {_SAVE_AUDIO}")
    file = source["source"]
    if not isinstance(file, str) or "\0" in file:
        raise TypeError
    if len(wanted) == len(source["channels"]):
        return file, None
    if len(wanted) > 1:
        raise CodecError(f"takes {len(wanted)} of a file's {len(source['channels'])} channels. {_SAVE_AUDIO}")
    return file, source["channels"].index(*wanted)


def _as_set(channels: int | list[int]) -> set[int]:
    return {channels} if isinstance(channels, int) else set(channels)
