"""Remembering what each file of a source holds, until the file changes.

A source's cache has a line for each file: a hash of its path, size and time, and the JSON of [result, damage reports].
Lines stay bytes until they are used, which takes a third of the memory.
"""

import hashlib
import json
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from codec import files
from codec.audio import damage
from codec.errors import CodecError

Progress = Callable[[int, int], None]
"""Is told the files done and the files in all (0 while they are being listed), from any thread, as work gets done."""

_VERSION = 9
"""Raise it when any probe's result changes, in its form or in its values."""
_THREADS, _FILES_A_TASK, _KEY_LENGTH = 8, 256, 20


def probe_all(source: Path, paths: Sequence[str], probe: Callable[[str], Any], progress: Progress) -> Iterator[Any]:
    """`probe`'s JSON result for each path, or the text of its failure. Failures are tried again next time.

    Results are stored as they come, so an index that is interrupted goes on where it was. Damage that `probe` met is
    stored too, and is warned of each time.
    """
    store = files.cache_folder() / "index" / _key(_VERSION, str(source.resolve())).decode()
    known: dict[bytes, bytes] = {}
    with suppress(OSError):  # Here and below: a cache that cannot be used only costs time.
        store.parent.mkdir(parents=True, exist_ok=True)
        known = {line[:_KEY_LENGTH]: line for line in store.read_bytes().splitlines() if line}
    results: list[bytes | str] = []
    stopped = False

    def look(path: str) -> bytes | str:
        try:
            status = os.stat(path)
            key = _key(path, status.st_size, status.st_mtime_ns)
            with suppress(KeyError, ValueError):
                json.loads(known[key][_KEY_LENGTH:])  # A kill may have cut the line short.
                return known[key]
            with damage.collected() as reports:
                return key + json.dumps([probe(path), reports]).encode()
        except CodecError as error:
            return str(error)
        except OSError as error:
            return f"{path} cannot be opened: {error.strerror}."
        finally:
            progress(len(results), len(paths))

    size = min(_FILES_A_TASK, len(paths) // (8 * _THREADS) + 1)
    groups = (paths[start : start + size] for start in range(0, len(paths), size))
    with ThreadPoolExecutor(_THREADS) as pool:
        try:
            for found in pool.map(lambda group: [look(path) for path in group if not stopped], groups):
                results += found
                if new := [line for line in _lines(found) if known.pop(line[:_KEY_LENGTH], None) != line]:
                    with suppress(OSError), store.open("ab") as file:
                        file.write(b"\n" + b"\n".join(new))
        finally:
            stopped = True
    if known:  # What is left is of files that have changed or gone.
        with suppress(OSError, CodecError):
            files.write_bytes(store, b"\n".join(_lines(results)))
    with damage.limited():
        for line in _lines(results):
            for name, message in json.loads(line[_KEY_LENGTH:])[1]:
                damage.report(name, message)
    return (result if isinstance(result, str) else json.loads(result[_KEY_LENGTH:])[0] for result in results)


def _key(*parts: object) -> bytes:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:_KEY_LENGTH].encode()


def _lines(results: list[bytes | str]) -> list[bytes]:
    return [result for result in results if isinstance(result, bytes)]
