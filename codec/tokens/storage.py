"""The two ways in which a token folder stores rows and codes: as arrays, or in parquet shards."""

from collections.abc import Iterable, Iterator, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, Protocol

from codec.tokens.header import NPY, Coded, Row
from codec.tokens.table import Table


class Store(Protocol):
    """The writing side. All processes call `save`, and only the first calls the other methods."""

    def load(self, table: Table) -> None:
        """Put the folder's rows into the table, those that a killed job has saved included."""

    def parts(self, seconds: Sequence[float], corpus_seconds: float, corpus_size: int) -> Iterator[int]:
        """Yield the sizes of the consecutive parts that recordings of these lengths make. No part is shared."""

    def place(self, table: Table, name: str, earlier: Row | None, part: int) -> Row:
        """Return the keys that say where a recording's codes go. `earlier` is its row, if it had one."""

    def save(self, coded: Iterable[Coded], workspace: Path, process: int) -> None:
        """Store the recordings as they come. Unfinished files go in `workspace`."""

    def load_saved(self, table: Table) -> None:
        """Put the rows that the processes of this job have saved into the table."""

    def write(self, table: Table) -> None:
        """Make the folder list what the table lists, in an order that loses no row if the process is killed."""


class Reader(Protocol):
    """The reading side. It can be pickled, and used from several threads."""

    def __len__(self) -> int: ...

    def read(self, number: int) -> Coded:
        """Return one recording. Its codes may be a memory map."""

    def rows(self) -> Iterator[Row]:
        """Yield every row in order, without reading any codes."""


def module_for(layout: str) -> Any:
    """The layout's module, with its `Store` and `Reader`. A folder of arrays is spared importing pyarrow."""
    return import_module("codec.tokens.npy" if layout == NPY else "codec.tokens.parquet")
