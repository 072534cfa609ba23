"""Tying recordings to rows, so that a token folder has one row for each, however its corpus grows or moves."""

import itertools
import os
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from codec.data.corpus import Recording
from codec.data.segments import Segment
from codec.tokens import places
from codec.tokens.header import Row
from codec.tokens.table import Table

_OPTIONAL_KEYS = ("location", "start", "duration", "channel")
_DESCRIPTION_KEYS = ("text", "columns")


def stamp(path: str) -> list[int] | None:
    """Return a file's size and time, which change when it does, or None if it has gone."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return [status.st_size, int(status.st_mtime)]


def whereabouts(item: Recording) -> Row:
    """Return the keys of a row that say where its recording is. A file that holds several needs `location` too."""
    path = os.path.abspath(item.path)
    row: Row = {"path": path} | ({} if item.location == path else {"location": item.location})
    if isinstance(item, Segment):
        row |= {"start": item.start / item.sample_rate, "duration": item.seconds}
        row |= {} if item.channel is None else {"channel": item.channel}
    return row | {"identity": item.identity, "source_stamp": stamp(path)}


def description(item: Recording) -> Row:
    """Return the keys of a row that hold what the source says about its recording."""
    columns = item.columns
    return ({} if item.text is None else {"text": item.text}) | ({"columns": columns} if columns else {})


class Index:
    """The rows of `table`, seen from one source. Those of recordings that have gone are kept, but no longer listed."""

    def __init__(self, table: Table, source: str) -> None:
        self._table, self._places = table, table.places
        self._source, self._source_key = source, places.key_of(source)
        self._changed: dict[int, str] = {}
        """The names of the rows whose recordings have other content now, by the recording's number."""
        self._related: set[str] = set()
        """The sources of the rows that recordings were tied to. A corpus that has moved was one of them."""
        self.transcripts = Counter[str]()
        """How many rows kept their codes while their transcript was "added", "changed" or "removed"."""

    def update(self, recordings: Sequence[Recording]) -> list[int]:
        """Tie the recordings to their rows, and take out the rows that no longer hold. Return the numbers to code."""
        table, todo = self._table, []
        table.mark_present(item.location for item in recordings)
        for number, item in enumerate(recordings):
            row = self._in_place(item) or self._moved(item)
            unchanged = row is not None and self._is_unchanged(item, row)
            if row is not None:
                self._related.add(row["source"])
                table.claim(row["name"], listed=unchanged)
                if unchanged:
                    self._refresh(row, item)
                else:
                    self._changed[number] = row["name"]
            if not unchanged:
                todo.append(number)
        for row in table.unclaimed_listed():
            if not self._belongs_elsewhere(row):
                table.unlist(row["name"])
        return todo

    def name_for(self, number: int, item: Recording) -> tuple[str, Row | None]:
        """Return the name of a recording that is to be coded, and the row that it replaces, if there is one.

        If another recording has its name, as `1.wav` of another source may, the source's name goes before it.
        """
        table = self._table
        if number in self._changed:
            return self._changed[number], table.get(self._changed[number])
        is_file = item.path.endswith(item.name)
        root = Path(item.path.removesuffix(item.name)).absolute().name if is_file else Path(self._source).stem
        longer = f"{root}/{item.name}" if root not in ("", "..") else item.name
        for name in itertools.chain([item.name, longer], (f"{longer}~{count}" for count in itertools.count(2))):
            # A segment whose times were corrected is at another location, and is still the same utterance.
            row = table.unclaimed(name)
            if row is not None and self._is_of_this_corpus(row) and item.location != os.path.abspath(item.path):
                table.claim(name, listed=False)
                return name, row
            if table.get(name) is None and table.reserve("name", name):
                break
        return name, None

    def _is_of_this_corpus(self, row: Row) -> bool:
        """Return whether the row came from this source, where it is now or before it moved."""
        source = row.get("source")
        return source == self._source_key or (source in self._related and stamp(self._places.absolute(row)) is None)

    def _is_unchanged(self, item: Recording, row: Row) -> bool:
        if row["identity"] != item.identity:
            return False
        has_moved = self._places.location(row) != item.location
        return has_moved or row["source_stamp"] == stamp(item.path) or _same_content(item, row)

    def _in_place(self, item: Recording) -> Row | None:
        return next((row for row in self._table.unclaimed_at(item.location) if _may_be(item, row)), None)

    def _moved(self, item: Recording) -> Row | None:
        """Return the row of the recording that `item` was moved or copied from."""
        for row in self._table.unclaimed_elsewhere(item.identity, item.name):
            same_name = os.path.basename(self._places.absolute(row, "location")) == os.path.basename(item.location)
            has_left = same_name or not os.path.exists(self._places.absolute(row))
            # A row from version 1 has no checksum, so its identity must do.
            if has_left and _may_be(item, row) and ("checksum" not in row or _same_content(item, row)):
                return row
        return None

    def _refresh(self, row: Row, item: Recording) -> None:
        """Give the row its recording's present place and description. Another source's description is not erased."""
        dropped = (*_OPTIONAL_KEYS, *_DESCRIPTION_KEYS) if row["source"] == self._source_key else _OPTIONAL_KEYS
        fresh = {key: value for key, value in row.items() if key not in dropped} | description(item)
        fresh |= places.relative(whereabouts(item) | {"source": self._source})
        if self._places.location(row) == item.location:
            fresh |= {key: row[key] for key in places.KEYS if key in row}
        if fresh.get("text") != row.get("text"):
            self.transcripts["added" if "text" not in row else "changed" if "text" in fresh else "removed"] += 1
        if fresh != row:
            self._table.put(fresh, listed=True)

    def _belongs_elsewhere(self, row: Row) -> bool:
        """Return whether a row that the source does not hold stays, as it does if it came from another source."""
        if "path" not in row:
            return True
        if row["source"] == self._source_key:
            return False
        path = self._places.absolute(row)
        overlaps = row["source"] in self._related or path.startswith(os.path.join(self._source, ""))
        return not overlaps or stamp(path) == row["source_stamp"]


def _may_be(item: Recording, row: Row) -> bool:
    """Return whether the row can be the recording's. A segment's name is the id of an utterance, so it must match."""
    if not isinstance(item, Segment):
        return True
    own, stored = item.name.rpartition("/")[2], row["name"].rpartition("/")[2]
    return own in (stored, re.sub(r"~\d+$", "", stored))


def _same_content(item: Recording, row: Row) -> bool:
    with suppress(OSError, ValueError):
        return row.get("checksum") == item.checksum()
    return False
