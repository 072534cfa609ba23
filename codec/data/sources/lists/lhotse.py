"""Lhotse's manifests of recordings, supervisions and cuts."""

import itertools
import sys
from collections.abc import Iterator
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


def index(path: Path, request: Request) -> Corpus:
    return to_corpus(path, _entries(path), roots_of(path), request.progress)


def _entries(path: Path) -> Iterator[Entry | str]:
    content = content_of(path)
    recordings = _recordings_beside(path) if content == "supervisions" else {}
    fields: Any
    for number, fields in json_values(path):
        try:
            if content == "cuts":
                yield _cut(number, fields)
            elif content == "recordings":
                file, channel = _file_and_channel(fields, fields.get("channel_ids"))
                yield Entry(number, file, name=str(fields["id"]), channel=channel)
            elif recording := recordings.get(str(fields["recording_id"])):
                yield _part(number, fields, recording, [fields], is_whole=True)
            else:
                raise CodecError(f"is of {fields['recording_id']}, which the manifest of recordings does not list.")
        except CodecError as error:
            yield f"Entry {number} of {path} {error}"
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
            yield f"Entry {number} of {path} is damaged, or is not as Lhotse writes it ({error!r})."


def _recordings_beside(supervisions: Path) -> dict[str, Fields]:
    """By id, those of the manifest whose name has `recordings` in the place of `supervisions`, gzipped or not."""
    name = supervisions.name.lower().replace("supervision", "recording").removesuffix(".gz")
    path = child(supervisions.parent, name, f"{name}.gz")
    if path is None or path == supervisions:
        raise CodecError(
            f"{supervisions} holds supervisions, which name no files. Put the manifest of recordings beside it, "
            "with `recordings` in its name where this has `supervisions`, or give a manifest of cuts."
        )
    return {str(fields.get("id")): fields for _, fields in json_values(path) if isinstance(fields, dict)}


def _cut(number: int, cut: Fields) -> Entry:
    if cut["type"] not in _PLAIN_CUTS:
        raise CodecError(f"is a {cut['type']}, whose audio only Lhotse can make. {_SAVE_AUDIO}")
    if "recording" not in cut:
        raise CodecError("has no recording. Cuts that hold only features, and those of Shar archives, cannot be read.")
    channels = _as_set(cut["channel"])
    heard = [item for item in cut["supervisions"] if channels & _as_set(item.get("channel", cut["channel"]))]
    is_whole = all(
        item["start"] >= -_SLACK_SECONDS and item["start"] + item["duration"] <= cut["duration"] + _SLACK_SECONDS
        for item in heard
        if item.get("text") is not None
    )
    return _part(number, cut, cut["recording"], heard, is_whole)


def _part(number: int, part: Fields, recording: Fields, supervisions: list[Fields], is_whole: bool) -> Entry:
    """The entry of a cut or a supervision. Its other columns are what all its `supervisions` agree on.

    Its transcript is their texts in the order of time, if it holds each of those whole.
    """
    file, channel = _file_and_channel(recording, part["channel"])
    in_order = sorted(supervisions, key=lambda item: item["start"])
    texts = [item["text"] for item in in_order if item.get("text") is not None]
    text = " ".join(texts) if texts and is_whole else None
    said = [{key: item.get(key) for key in _DESCRIPTIONS} | (item.get("custom") or {}) for item in supervisions]
    first, *others = said or [{}]
    agreed = {key: value for key, value in first.items() if all(other.get(key) == value for other in others)}
    start, seconds = float(part["start"]), float(part["duration"])
    return Entry(number, file, text, start, seconds, str(part["id"]), channel, sys.intern(columns_json(agreed)))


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
    if (kind := source["type"]) != "file":
        raise CodecError(f"has a {kind} source, but only files are read, and commands are never run. {_SAVE_AUDIO}")
    if not isinstance(file := source["source"], str) or "\0" in file:
        raise TypeError("its source is no path")
    if len(wanted) == len(source["channels"]):
        return file, None
    if len(wanted) > 1:
        raise CodecError(f"takes {len(wanted)} of a file's {len(source['channels'])} channels. {_SAVE_AUDIO}")
    return file, source["channels"].index(*wanted)


def _as_set(channels: int | list[int]) -> set[int]:
    return {channels} if isinstance(channels, int) else set(channels)
