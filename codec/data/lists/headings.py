"""What tables and JSON call the parts of an entry. Of several names that are there, the first counts."""

from collections.abc import Collection


def _in_seconds(*names: str) -> tuple[str, ...]:
    return tuple(name + unit for name in names for unit in ("", "_s", "_sec", "_secs", "_seconds"))


PATH = (
    "path", "audio_filepath", "file", "filename", "file_name", "filepath", "audio", "wav", "audio_file", "audio_path",
)  # fmt: skip
TEXT = (
    "text", "transcript", "transcription", "sentence", "raw_transcription", "text_original", "raw_text",
    "normalized_text", "text_normalized", "txt", "caption",
)  # fmt: skip
_OFFSET, _ONSET = _in_seconds("offset"), _in_seconds("onset")
START = (*_OFFSET, *_in_seconds("start", "start_time", "begin", "begin_time"), *_ONSET)
END = _in_seconds("end", "end_time", "stop", "stop_time")
DURATION = _in_seconds("duration")


def times_among(present: Collection[str]) -> tuple[tuple[str, ...], ...]:
    """The names for a start, an end and a duration, in a list with the headings `present`.

    An offset is a start in speech manifests. In lists of sound events it follows an onset, and is the end.
    """
    if any(name in present for name in _ONSET):
        return _ONSET, (*_OFFSET, *END), DURATION
    return START, END, DURATION
