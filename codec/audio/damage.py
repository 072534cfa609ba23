"""Warning of damaged audio files: once for a file, and for no more than a few files of a corpus."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from codec.errors import CodecWarning

FILES_NAMED = 10

_collected: ContextVar[list[list[str]] | None] = ContextVar("collected", default=None)
_lock = threading.Lock()
_reported: set[str] | None = None
"""The files that have been reported within `limited`. Clips are read on many threads, which share it."""


def report(name: str, message: str) -> None:
    """Warn that the file called `name` has a problem, which `message` describes."""
    if (collected := _collected.get()) is not None:
        collected.append([name, message])
        return
    with _lock:
        if _reported is not None:
            if name in _reported:
                return
            _reported.add(name)
            if len(_reported) > FILES_NAMED + 1:
                return
            if len(_reported) > FILES_NAMED:
                message = f"more than {FILES_NAMED} audio files have problems. The rest are counted, but not named."
    warnings.warn(message, CodecWarning, stacklevel=2)


@contextmanager
def collected() -> Iterator[list[list[str]]]:
    """Keep this thread's reports, as [name, message], instead of warning of them. An index stores them."""
    reports: list[list[str]] = []
    token = _collected.set(reports)
    try:
        yield reports
    finally:
        _collected.reset(token)


@contextmanager
def limited() -> Iterator[None]:
    """Within this, each file is reported once and only the first few are named. Their number is given at the end."""
    global _reported
    if _reported is not None:
        yield
        return
    _reported = reported = set()
    try:
        yield
    finally:
        _reported = None
        if len(reported) > FILES_NAMED:
            warnings.warn(f"{len(reported):,} audio files had problems in all.", CodecWarning, stacklevel=3)
