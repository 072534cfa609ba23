"""What tables and JSON call the parts of an entry. Of several names that are there, the first counts."""

import re
from collections.abc import Iterable
from typing import NamedTuple

PATH = (
    "path", "audio_filepath", "file", "filename", "file_name", "filepath", "audio", "wav", "audio_file", "audio_path",
)  # fmt: skip
TEXT = (
    "text", "transcript", "transcription", "sentence", "raw_transcription", "text_original", "raw_text",
    "normalized_text", "text_normalized", "txt", "caption",
)  # fmt: skip
_STARTS = ("offset", "start", "begin", "onset", "from", "t0", "tmin")
_ENDS = ("end", "stop", "to", "t1", "tmax")
_LENGTHS = ("duration", "dur", "length", "len")
_TIME = re.compile(
    rf"(?:segment|seg|clip|utterance|utt|audio|time|t)?(?P<role>{'|'.join(_STARTS + _ENDS + _LENGTHS)})"
    r"(?:time|timestamp|at)?(?:in)?(?:s|secs?|seconds?|(?P<ms>ms|msecs?|millis|milliseconds?)|(?P<samples>samples?))?"
)


class Time(NamedTuple):
    """A column of times."""

    heading: str
    role: str
    """The word in its heading that says which time it is."""
    per_second: int | None
    """How many of its units make a second, or None if it counts samples."""


class Times(NamedTuple):
    """The columns of a list that say which part of a file a row means."""

    start: Time | None
    end: Time | None
    duration: Time | None
    unclear: tuple[str, ...] = ()
    """Without a start: headings such as `start_frame` and `end_frame`, whose unit or meaning is unknown."""


def spelled(heading: str) -> str:
    """A heading in one spelling, so that `Start Time (s)` is `start_time_s`."""
    return re.sub(r"[\W_]+", "_", heading.lower()).strip("_")


def is_known(heading: str) -> bool:
    """Whether a line with this cell may be a header."""
    name = spelled(heading)
    return name in (*PATH, *TEXT, "speaker", "id") or _TIME.fullmatch(name.replace("_", "")) is not None


def times_among(headings: Iterable[str]) -> Times:
    """The columns of times in a list with these headings."""
    names = {heading: spelled(heading).replace("_", "") for heading in sorted(headings, key=len)}
    by_role: dict[str, Time] = {}
    for heading, name in names.items():
        if match := _TIME.fullmatch(name):
            per_second = None if match["samples"] else 1000 if match["ms"] else 1
            by_role.setdefault(match["role"], Time(heading, match["role"], per_second))
    # An offset is a start in speech manifests. In lists of sound events it follows an onset, and is the end.
    starts, ends = (("onset",), ("offset", *_ENDS)) if "onset" in by_role else (_STARTS, _ENDS)
    start, end, duration = (
        next((by_role[role] for role in roles if role in by_role), None) for roles in (starts, ends, _LENGTHS)
    )
    stop = end or duration
    if start and stop and (start.per_second is None) != (stop.per_second is None):
        return Times(None, None, duration, (start.heading, stop.heading))
    # A start alone may as well be the time of day at which the file was recorded, and `from` alone a place.
    if start and (end or start.role == "offset" or (duration and start.role != "from")):
        return Times(start, end, duration)
    for heading, name in names.items():
        for word in (word for word in _STARTS if word in name and word != name):
            counterparts = {name.replace(word, other) for other in _ENDS + _LENGTHS}
            if other := next((other for other in names if names[other] in counterparts), None):
                return Times(None, None, duration, (heading, other))
    return Times(None, None, duration)
