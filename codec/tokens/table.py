"""The rows of a token folder while it is being written. They lie in a temporary database, as there may be millions."""

import json
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager

from codec.errors import CodecError
from codec.tokens.header import Row
from codec.tokens.names import as_bytes
from codec.tokens.places import Places

_SCHEMA = """
CREATE TABLE rows (
    name BLOB PRIMARY KEY,
    location BLOB,
    identity TEXT,
    content TEXT,
    listed INTEGER DEFAULT 0,      -- It belongs in the index, and not among the removed rows.
    was_listed INTEGER DEFAULT 0,  -- It was in the index when the command began.
    claimed INTEGER DEFAULT 0      -- A recording of the source has been tied to it.
);
CREATE INDEX by_location ON rows (location);
CREATE INDEX by_identity ON rows (identity, claimed);
CREATE TABLE present (location BLOB PRIMARY KEY) WITHOUT ROWID;
CREATE TABLE reserved (key BLOB PRIMARY KEY) WITHOUT ROWID;
"""


class Table:
    """Rows by name. Each is either listed or removed, and is claimed by at most one recording of the source."""

    def __init__(self, database: sqlite3.Connection, alive: Callable[[], None]) -> None:
        self._database, self._alive, self.places = database, alive, Places()

    def put(self, row: Row, listed: bool) -> None:
        """Add the row, or replace the one of its name."""
        row = self.places.upgraded(row)
        location = self.places.location(row)
        self._run(
            "INSERT INTO rows (name, location, identity, content, listed) VALUES (?, ?, ?, ?, ?) "
            "ON CONFLICT (name) DO UPDATE "
            "SET (location, identity, content, listed) = (excluded.location, excluded.identity, excluded.content, "
            "excluded.listed)",
            (as_bytes(row["name"]), location and as_bytes(location), row.get("identity"), json.dumps(row), listed),
        )

    def get(self, name: str) -> Row | None:
        return next(self._select("name = ?", as_bytes(name)), None)

    def is_listed(self, name: str) -> bool:
        return self._count("name = ? AND listed", as_bytes(name)) > 0

    def rows(self, listed: bool) -> Iterator[Row]:
        """Yield the listed or the removed rows, by name."""
        return self._select("listed = ? ORDER BY name", listed)

    def without_location(self) -> Iterator[Row]:
        return self._select("location IS NULL")

    def remember_listed(self) -> None:
        """Note which rows are listed now, for `count_removed`."""
        self._run("UPDATE rows SET was_listed = listed")

    def count_listed(self) -> int:
        return self._count("listed")

    def count_removed(self) -> int:
        return self._count("was_listed AND NOT listed")

    def mark_present(self, locations: Iterable[str]) -> None:
        """Note where the source has recordings."""
        for location in locations:
            self._run("INSERT OR IGNORE INTO present VALUES (?)", (as_bytes(location),))

    def claim(self, name: str, listed: bool) -> None:
        self._run("UPDATE rows SET claimed = 1, listed = ? WHERE name = ?", (listed, as_bytes(name)))

    def unclaimed(self, name: str) -> Row | None:
        return next(self._select("name = ? AND NOT claimed", as_bytes(name)), None)

    def unclaimed_at(self, location: str) -> list[Row]:
        return list(self._select("location = ? AND NOT claimed ORDER BY listed DESC", as_bytes(location)))

    def unclaimed_elsewhere(self, identity: str, name: str) -> Iterator[Row]:
        """Yield the rows with this identity at places where the source has nothing, the one called `name` first."""
        elsewhere = "claimed = 0 AND NOT EXISTS (SELECT 1 FROM present WHERE present.location = rows.location)"
        yield from self._select(f"name = ? AND +identity = ? AND {elsewhere}", as_bytes(name), identity)
        yield from self._select(f"identity = ? AND {elsewhere}", identity)

    def unclaimed_listed(self) -> Iterator[Row]:
        return self._select("listed AND NOT claimed")

    def unlist(self, name: str) -> None:
        self._run("UPDATE rows SET listed = 0 WHERE name = ?", (as_bytes(name),))

    def reserve(self, kind: str, text: str) -> bool:
        """Take `text` in the set called `kind`, and return whether it was free."""
        return self._run("INSERT OR IGNORE INTO reserved VALUES (?)", (as_bytes(f"{kind} {text}"),)).rowcount > 0

    def _run(self, statement: str, values: tuple[object, ...] = ()) -> sqlite3.Cursor:
        self._alive()
        return self._database.execute(statement, values)

    def _select(self, condition: str, *values: object) -> Iterator[Row]:
        for (content,) in self._run(f"SELECT content FROM rows WHERE {condition}", values):
            yield json.loads(content)

    def _count(self, condition: str, *values: object) -> int:
        return self._run(f"SELECT count(*) FROM rows WHERE {condition}", values).fetchone()[0]


@contextmanager
def temporary_table(alive: Callable[[], None]) -> Iterator[Table]:
    """Yield an empty table. SQLite keeps 2 MB of it in memory, and the rest in a file that goes with the process.

    `alive` is called whenever the table is used, which shows a watchdog that the work gets further.
    """
    try:
        with closing(sqlite3.connect("")) as database:
            database.executescript(_SCHEMA)
            yield Table(database, alive)
    except sqlite3.OperationalError as error:
        raise CodecError(
            f"Could not keep the token index in a temporary file: {error}. Set TMPDIR to a folder with 2 GB free for "
            "each million recordings."
        ) from None
