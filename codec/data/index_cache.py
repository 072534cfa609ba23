"""Remembering what each file of a source holds, until the file changes."""

import contextlib
import hashlib
import json
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from codec import files
from codec.errors import CodecError

_VERSION = 2
_THREADS = 8
_FILES_A_TASK = 256


def probe_all(source: Path, paths: Sequence[str], probe: Callable[[str], Any]) -> list[Any]:
    """`probe`'s JSON result for each path, or the text of its failure. Failures are tried again next time."""
    key = hashlib.sha256(os.fsencode(f"{_VERSION} {source.resolve()}")).hexdigest()[:20]
    store = files.cache_folder() / "index" / f"{key}.json"
    try:
        known = dict(json.loads(store.read_bytes()))
    except (OSError, ValueError, TypeError):
        known = {}

    def look(path: str) -> list[Any] | str:
        try:
            status = os.stat(path)
            stamp = [status.st_size, status.st_mtime_ns]
            return entry if (entry := known.get(path)) and entry[0] == stamp else [stamp, probe(path)]
        except CodecError as error:
            return str(error)
        except OSError as error:
            return f"{path} cannot be opened: {error.strerror}."

    size = min(_FILES_A_TASK, len(paths) // _THREADS + 1)
    with ThreadPoolExecutor(_THREADS) as pool:
        tasks = pool.map(lambda start: [look(path) for path in paths[start : start + size]], range(0, len(paths), size))
        entries = [entry for task in tasks for entry in task]
    if (good := {path: entry for path, entry in zip(paths, entries, strict=True) if isinstance(entry, list)}) != known:
        # A cache that cannot be written only costs time.
        with contextlib.suppress(OSError):
            store.parent.mkdir(parents=True, exist_ok=True)
            files.write_text(store, json.dumps(good))
    return [entry if isinstance(entry, str) else entry[1] for entry in entries]
