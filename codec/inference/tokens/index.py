"""The index of a token folder, which has one row for each recording however its corpus grows or moves."""

import hashlib
import itertools
import os
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from codec import files
from codec.bitstream.encoded import Encoded
from codec.data.corpus import Recording
from codec.inference.tokens.folder import CODES, INDEX, REMOVED

Row = dict[str, Any]

_MAX_NAME_BYTES, _MAX_PATH_BYTES = 255, 1024


def stamp(path: str) -> list[int] | None:
    """Changes when a file does. None if the file has gone."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return [status.st_size, int(status.st_mtime)]


def whereabouts(item: Recording) -> Row:
    """The keys of a row that say where its recording is. A dataset's shard holds several, so it needs `location`."""
    path = os.path.abspath(item.path)
    place = {"path": path} | ({} if item.location == path else {"location": item.location})
    return place | {"identity": item.identity, "source_stamp": stamp(path)}


class Index:
    """A row's name and array never change hands. The rows of recordings that have gone move to `removed.jsonl`."""

    def __init__(self, folder: Path, source: str) -> None:
        self._folder, self._source = folder, source
        removed, current = (
            {row["name"]: row for row in files.read_rows(folder / name, ["name", "codes", "frames"])}
            for name in (REMOVED, INDEX)
        )
        self.rows = {name: row for name, row in (removed | current).items() if _has_array(folder, row)}
        self._listed = current.keys() & self.rows.keys()
        self._listed_before = set(self._listed)
        self._names = set(self.rows)
        self._arrays = {row["codes"].casefold() for row in self.rows.values()}
        self._changed: dict[str, Row] = {}
        """The rows whose recordings have other content now, by location."""

    def __len__(self) -> int:
        return len(self._listed)

    @property
    def removed(self) -> int:
        """Rows that this command has taken out."""
        return len(self._listed_before - self._listed)

    def update(self, recordings: Sequence[Recording]) -> list[Recording]:
        """Tie the source's recordings to their rows, and take out those that no longer hold. Returns what to code."""
        by_location = {_location(row): row for row in self.rows.values() if "path" in row}
        present, elsewhere = {item.location for item in recordings}, defaultdict[str, dict[str, Row]](dict)
        for location, known in by_location.items():
            if location not in present:
                elsewhere[known["identity"]][known["name"]] = known
        found, related, todo = set(), set(), []
        for item in recordings:
            row = by_location.get(item.location) or _moved(item, elsewhere[item.identity])
            if row is not None:
                related.add(row["source"])
            if row is not None and _is_unchanged(item, row):
                if _location(row) != item.location:
                    row["source"] = self._source
                row |= whereabouts(item)
                found.add(row["name"])
                continue
            todo.append(item)
            if row is not None:
                self._changed[item.location] = row
        others = {name for name in self._listed - found if self._belongs_elsewhere(self.rows[name], related)}
        self._listed = found | others
        self.write()
        return todo

    def add(self, item: Recording, encoded: Encoded, origin: Row, dtype: type) -> None:
        """`origin` is the recording's `whereabouts` and `checksum`, from before it was read."""
        row = self._changed.get(item.location) or self._new_row(item)
        (self._folder / row["codes"]).parent.mkdir(parents=True, exist_ok=True)
        with files.new_file(self._folder / row["codes"], drafts=self._folder) as file:
            np.save(file, np.ascontiguousarray(encoded.codes, dtype))
        scales = None if encoded.scales is None else encoded.scales.tolist()
        row |= {"frames": encoded.codes.shape[1], "length": encoded.length, "scales": scales}
        row |= {"source": self._source, **origin}
        files.append_row(self._folder / INDEX, row)
        self.rows[row["name"]] = row
        self._listed.add(row["name"])

    def write(self) -> None:
        """Write the index, in an order that leaves every row in at least one of the two files."""
        removed = sorted(self.rows.keys() - self._listed)
        if removed:
            earlier = [row for row in files.read_rows(self._folder / REMOVED) if row["name"] in self._listed]
            files.write_rows(self._folder / REMOVED, [*earlier, *map(self.rows.__getitem__, removed)])
        files.write_rows(self._folder / INDEX, map(self.rows.__getitem__, sorted(self._listed)))
        if not removed:
            (self._folder / REMOVED).unlink(missing_ok=True)
        elif earlier:
            files.write_rows(self._folder / REMOVED, map(self.rows.__getitem__, removed))

    def _belongs_elsewhere(self, row: Row, related: set[str]) -> bool:
        """Whether a row that the source does not hold stays. It does if it came from another, as far as is known."""
        if "path" not in row:
            return True
        if row["source"] == self._source:
            return False
        overlaps = row["source"] in related or row["path"].startswith(os.path.join(self._source, ""))
        return not overlaps or stamp(row["path"]) == row["source_stamp"]

    def _new_row(self, item: Recording) -> Row:
        """If another recording has the name, as `1.wav` of another source may, the source's folder goes before it."""
        root = Path(item.path.removesuffix(item.name)).absolute().name
        longer = f"{root}/{item.name}" if root not in ("", "..") else item.name
        choices = itertools.chain([item.name, longer], (f"{longer}~{number}" for number in itertools.count(2)))
        name = next(choice for choice in choices if choice not in self._names)
        array = f"{CODES}/{name}.npy"
        too_long = len(os.fsencode(Path(array).name)) > _MAX_NAME_BYTES or len(os.fsencode(array)) > _MAX_PATH_BYTES
        # Some file systems take A.wav and a.wav for one file.
        if too_long or array.casefold() in self._arrays:
            array = f"{CODES}/{hashlib.sha256(os.fsencode(name)).hexdigest()[:24]}.npy"
        self._names.add(name)
        self._arrays.add(array.casefold())
        return {"name": name, "codes": array}


def _has_array(folder: Path, row: Row) -> bool:
    """Version 1 could list an array that a full disk had cut short."""
    try:
        return np.load(folder / row["codes"], mmap_mode="r").shape[-1] == row["frames"]
    except (FileNotFoundError, EOFError, ValueError):
        return False


def _location(row: Row) -> str:
    return row.get("location") or row["path"]


def _is_unchanged(item: Recording, row: Row) -> bool:
    if row["identity"] != item.identity:
        return False
    return _location(row) != item.location or row["source_stamp"] == stamp(item.path) or _same_content(item, row)


def _moved(item: Recording, rows: dict[str, Row]) -> Row | None:
    """Take from `rows`, which have its identity, the one that `item` was moved or copied from."""
    for row in itertools.chain([rows[item.name]] if item.name in rows else [], rows.values()):
        same_name = os.path.basename(_location(row)) == os.path.basename(item.location)
        # A row from version 1 has no checksum, so its identity must do.
        if (same_name or not os.path.exists(row["path"])) and ("checksum" not in row or _same_content(item, row)):
            return rows.pop(row["name"])
    return None


def _same_content(item: Recording, row: Row) -> bool:
    with suppress(OSError, ValueError):
        return row.get("checksum") == item.checksum()
    return False
