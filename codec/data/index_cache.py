"""Remembering what each file of a source holds, until the file changes."""

import hashlib
import json
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from codec import files
from codec.data import damage
from codec.errors import CodecError

Progress = Callable[[int, int], None]
"""Is told the files done and the files in all (0 while they are being listed), from any thread, as often as any work
gets done."""

_VERSION = 6
_THREADS = 8
_FILES_A_TASK = 256


def probe_all(source: Path, paths: Sequence[str], probe: Callable[[str], Any], progress: Progress) -> list[Any]:
    """`probe`'s JSON result for each path, or the text of its failure. Failures are tried again next time.

    Results are stored as they come, so an index that is interrupted goes on where it was. Damage that `probe` met is
    stored too, and is warned of each time.
    """
    key = hashlib.sha256(os.fsencode(f"{_VERSION} {source.resolve()}")).hexdigest()[:20]
    store = files.cache_folder() / "index" / f"{key}.jsonl"
    known = dict(_entries(store))
    results: list[Any] = []
    stopped = False

    def look(path: str) -> list[Any] | str:
        """The file's entry, [[size, modification time], result, *damage reports], or the text of its failure."""
        try:
            status = os.stat(path)
            stamp = [status.st_size, status.st_mtime_ns]
            entry = known.get(path)
            if entry and entry[0] == stamp:
                return entry
            with damage.collected() as reports:
                return [stamp, probe(path), *reports]
        except CodecError as error:
            return str(error)
        except OSError as error:
            return f"{path} cannot be opened: {error.strerror}."
        finally:
            progress(len(results), len(paths))

    def look_at(group: Sequence[str]) -> dict[str, list[Any] | str]:
        return {path: look(path) for path in group if not stopped}

    group_size = min(_FILES_A_TASK, len(paths) // (8 * _THREADS) + 1)
    groups = (paths[start : start + group_size] for start in range(0, len(paths), group_size))
    added = False
    with ThreadPoolExecutor(_THREADS) as pool:
        try:
            for found in pool.map(look_at, groups):
                results += found.values()
                new = {path: entry for path, entry in _readable(found).items() if entry is not known.get(path)}
                if new:
                    _store(store, new, append=True)
                    added = True
        finally:
            stopped = True
    current = _readable(dict(zip(paths, results, strict=True)))
    if added or current.keys() != known.keys():
        _store(store, current, append=False)
    with damage.limited():
        for entry in current.values():
            for name, message in entry[2:]:
                damage.report(name, message)
    return [entry if isinstance(entry, str) else entry[1] for entry in results]


def _readable(entries: dict[str, list[Any] | str]) -> dict[str, list[Any]]:
    return {path: entry for path, entry in entries.items() if isinstance(entry, list)}


def _entries(store: Path) -> Iterator[tuple[str, list[Any]]]:
    """Each line is an object of entries by path. One that a kill cut short is passed over."""
    with suppress(OSError), store.open("rb") as file:
        for line in file:
            with suppress(ValueError, AttributeError):
                yield from json.loads(line).items()


def _store(store: Path, entries: dict[str, list[Any]], append: bool) -> None:
    # A cache that cannot be written only costs time.
    with suppress(OSError, CodecError):
        store.parent.mkdir(parents=True, exist_ok=True)
        if append:
            with store.open("a") as file:
                file.write("\n" + json.dumps(entries))
        else:
            files.write_rows(store, [entries])
