"""What tables and JSON call the parts of an entry. Of several names that are there, the first counts."""


def _in_seconds(*names: str) -> tuple[str, ...]:
    return tuple(name + unit for name in names for unit in ("", "_s", "_sec", "_secs", "_seconds"))


PATH = ("path", "audio_filepath", "file", "filename", "file_name", "filepath", "audio", "wav")
TEXT = ("text", "transcript", "transcription", "sentence")
START = _in_seconds("offset", "start", "start_time", "begin", "begin_time")
END = _in_seconds("end", "end_time", "stop", "stop_time")
DURATION = _in_seconds("duration")
