"""`codec.Tokens`: a token folder as a sequence."""

import operator
import os
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, SupportsIndex

import numpy as np

from codec.bitstream.encoded import Encoded
from codec.errors import CodecError, CodecWarning
from codec.tokens.header import Coded, Row, missing_shards, read_header
from codec.tokens.places import Places
from codec.tokens.storage import Reader, module_for


@dataclass(frozen=True, eq=False, kw_only=True)
class TokenizedRecording(Encoded):
    """One recording of a token folder. `model.decode` takes it as it is."""

    name: str
    """No other recording in the folder has this name."""
    text: str | None
    """Its transcript, if its source had one."""
    columns: dict[str, Any]
    """What else its source said about it, such as its speaker."""
    path: str | None
    """The file that held its audio: absolute for the user who tokenized it, and relative for others."""
    start: float | None
    """The second of the whole recording at which it begins, if it is a segment."""
    duration: float | None
    """The seconds that it takes of the whole recording, if it is a segment."""


class Tokens:
    """The recordings in a folder from `codec tokenize`, in either format, read when they are asked for.

    `tokens[i].codes` is int32 [codebooks, frames]. It can be pickled and used from several threads, so it is a Grain
    source as it is.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder).expanduser().absolute()
        self.header = header = read_header(Path(folder).expanduser())
        self.fingerprint: str = header["model"]
        """That of the model which made the tokens. `codec.load(run, step=fingerprint)` finds it in a run."""
        self.codebooks: int = header["codebooks"]
        self.codebook_size: int = header["codebook_size"]
        self.sample_rate: int = header["sample_rate"]
        self.frame_rate: float = header["sample_rate"] / header["hop"]
        if missing := missing_shards(self.folder, header):
            raise CodecError(f"{folder} lacks {missing}. Restore what is missing, or run `codec tokenize` again.")
        self._reader: Reader = module_for(header["layout"]).Reader(self.folder)
        self._places = Places()
        if not header["finished"]:
            message = f"{folder} lacks recordings, since `codec tokenize` has not finished. The same command resumes."
            warnings.warn(message, CodecWarning, stacklevel=2)

    def __len__(self) -> int:
        return len(self._reader)

    def __getitem__(self, index: SupportsIndex) -> TokenizedRecording:
        number = operator.index(index)
        if not -len(self) <= number < len(self):
            raise IndexError(f"{self.folder} has {len(self)} recordings, so there is none at {number}.")
        row, codes = self.read(number % len(self))
        scales = None if row.get("scales") is None else np.array(row["scales"], np.float32)
        described: Row = {key: row.get(key) for key in ("text", "start", "duration")}
        described |= {"columns": row.get("columns") or {}, "path": self._places.path(row)}
        return TokenizedRecording(np.array(codes, np.int32), row["length"], scales, name=row["name"], **described)

    def __iter__(self) -> Iterator[TokenizedRecording]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        # Grain compares this when it restores a checkpoint, so it holds nothing that differs between processes.
        return f"<codec.Tokens: {len(self)} recordings from the model {self.fingerprint}>"

    # The rest is shared with the package's other modules. It is not in the docs, and may change in any release.

    def read(self, number: int) -> Coded:
        """Return a recording's row and its codes as they are stored, which may be a memory map."""
        row, codes = self._reader.read(number)
        if codes.shape != (self.codebooks, row["frames"]) or codes.dtype.kind not in "iu":
            raise CodecError(
                f"The codes of {row['name']} in {self.folder} should be integers {[self.codebooks, row['frames']]}, "
                f"and are {codes.dtype} {list(codes.shape)}. Remove their file, and run `codec tokenize` again."
            )
        return self._checked(row), codes

    def rows(self) -> Iterator[Row]:
        """Yield every recording's row, without reading any codes."""
        return map(self._checked, self._reader.rows())

    def _checked(self, row: Row) -> Row:
        if not 0 <= row["length"] <= row["frames"] * self.header["hop"]:
            raise CodecError(
                f"{row['name']} in {self.folder} is damaged: its length is {row['length']} samples, which its "
                f"{row['frames']} frames cannot hold. Correct or remove its row or shard, and tokenize again."
            )
        return row
