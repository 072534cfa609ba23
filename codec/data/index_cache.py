"""Remembering what each file of a source holds, until the file changes."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from codec import files
from codec.audio import damage
from codec.errors import CodecError

Progress = Callable[[int, int], None]
"""Is told the files done and the files in all (0 while they are being listed), from any thread, as often as any work
gets done."""

Entry = bytes
"""The JSON of [[size, modification time], result, *damage reports], which takes a third of the memory of the lists."""

_VERSION = 8
_THREADS = 8
_FILES_A_TASK = 256


def probe_all(source: Path, paths: Sequence[str], probe: Callable[[str], Any], progress: Progress) -> Iterator[Any]:
    """`probe`'s JSON result for each path, or the text of its failure. Failures are tried again next time.

    Results are stored as they come, so an index that is interrupted goes on where it was. Damage that `probe` met is
    stored too, and is warned of each time.
    """
    key = hashlib.sha256(os.fsencode(f"{_VERSION} {source.resolve()}")).hexdigest()[:20]
    store = files.cache_folder() / "index" / f"{key}.jsonl"
    known = dict(_stored_entries(store))
    results: list[Entry | str] = []
    stopped = False

    def look(path: str) -> Entry | str:
        try:
            status = os.stat(path)
            stamp = [status.st_size, status.st_mtime_ns]
            if path in known and json.loads(known[path])[0] == stamp:
                return known[path]
            with damage.collected() as reports:
                return json.dumps([stamp, probe(path), *reports]).encode()
        except CodecError as error:
            return str(error)
        except OSError as error:
            return f"{path} cannot be opened: {error.strerror}."
        finally:
            progress(len(results), len(paths))

    def look_at(group: Sequence[str]) -> dict[str, Entry | str]:
        return {path: look(path) for path in group if not stopped}

    group_size = min(_FILES_A_TASK, len(paths) // (8 * _THREADS) + 1)
    groups = (paths[start : start + group_size] for start in range(0, len(paths), group_size))
    added = False
    with ThreadPoolExecutor(_THREADS) as pool:
        try:
            for found in pool.map(look_at, groups):
                results += found.values()
                if new := [(path, entry) for path, entry in _readable(found.items()) if entry is not known.get(path)]:
                    _store(store, new, append=True)
                    added = True
        finally:
            stopped = True
    if added or sum(isinstance(entry, Entry) for entry in results) != len(known):
        _store(store, _readable(zip(paths, results, strict=True)), append=False)
    with damage.limited():
        for _, entry in _readable(zip(paths, results, strict=True)):
            for name, message in json.loads(entry)[2:]:
                damage.report(name, message)
    return (entry if isinstance(entry, str) else json.loads(entry)[1] for entry in results)


def _readable(results: Iterable[tuple[str, Entry | str]]) -> Iterator[tuple[str, Entry]]:
    return ((path, entry) for path, entry in results if isinstance(entry, Entry))


def _stored_entries(store: Path) -> Iterator[tuple[str, Entry]]:
    """Each line is a path and its entry. One that a kill cut short is passed over."""
    with suppress(OSError), store.open("rb") as file:
        for line in file:
            with suppress(ValueError, KeyError, TypeError):
                row = json.loads(line)
                yield row["path"], json.dumps(row["entry"]).encode()


def _store(store: Path, entries: Iterable[tuple[str, Entry]], append: bool) -> None:
    rows = ({"path": path, "entry": json.loads(entry)} for path, entry in entries)
    # A cache that cannot be written only costs time.
    with suppress(OSError, CodecError):
        store.parent.mkdir(parents=True, exist_ok=True)
        if append:
            with store.open("a") as file:
                file.writelines("\n" + json.dumps(row) for row in rows)
        else:
            files.write_rows(store, rows)
