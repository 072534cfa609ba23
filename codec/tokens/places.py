"""Where a row's audio lies. People upload token folders, so a row holds only a relative path and hashes of folders.

The folders behind the hashes are noted among the user's own files, outside the token folder.
"""

import hashlib
import json
import os
import re
import warnings
from collections.abc import Iterable
from pathlib import Path

from codec import files, terminal
from codec.errors import CodecError, CodecWarning
from codec.tokens.header import Row
from codec.tokens.names import as_bytes

KEYS = ("source", "root", "path", "location")
"""The keys of a row that `relative` sets."""
_FOLDERS_IN_TEXT = re.compile(r"""(?<![^\s'"(])(?:\.\.|~)?/(?:(?:(?!: )[^/])*[^/\s]/)+""")


def key_of(path: str) -> str:
    return hashlib.sha256(as_bytes(path)).hexdigest()[:16]


def relative(row: Row) -> Row:
    """Return a row with an absolute `source`, `path` and `location` in the form in which it is stored."""
    root = _root_of(row["path"], _folder_of(row["source"]))
    paths = {key: row[key].removeprefix(root) for key in ("path", "location") if key in row}
    return row | {"source": key_of(row["source"]), "root": key_of(root)} | paths


def without_folders(reason: str, source: str) -> str:
    """Return a line about a file with paths as rows have them: from the source's folder, or else only the last part."""
    if folder := _folder_of(source):
        for spelling in (folder, os.path.join(os.path.relpath(folder), "")):
            reason = re.sub(rf"""(?<![^\s'"(]){re.escape(terminal.line(spelling))}""", "", reason)
    return _FOLDERS_IN_TEXT.sub("", reason)


class Places:
    """The folders that this user has tokenized."""

    def __init__(self) -> None:
        self._roots: dict[str, dict[str, str]] = {}
        """The folders by their key, for each source's key."""
        self._unsaved: set[str] = set()

    def path(self, row: Row) -> str | None:
        """Return the row's audio file, which stays relative if its folder is unknown. Version 1 does not say."""
        return os.path.join(self._root(row) or "", row["path"]) if "path" in row else None

    def absolute(self, row: Row, key: str = "path") -> str:
        """Return the `path` or the `location`, or if its folder is unknown, one at which there is no file."""
        return os.path.join(
            self._root(row) or os.path.join(os.devnull, row["root"]), row[key if key in row else "path"]
        )

    def location(self, row: Row) -> str | None:
        """Return where the row's recording was last seen."""
        return self.absolute(row, "location") if "path" in row else None

    def note(self, source: str, paths: Iterable[str]) -> None:
        """Learn the folders of these files of the source."""
        roots = self._roots_of(source_key := key_of(source))
        folder = _folder_of(source)
        for root in {_root_of(path, folder) for path in paths}:
            if key_of(root) not in roots:
                roots[key_of(root)] = root
                self._unsaved.add(source_key)

    def upgraded(self, row: Row) -> Row:
        """Return a row of any version in today's form. Version 2 stored absolute paths."""
        if "root" in row or "path" not in row:
            return row
        self.note(row["source"], [row["path"]])
        return relative(row)

    def save(self) -> None:
        try:
            for source in self._unsaved:
                (path := _note_path(source)).parent.mkdir(parents=True, exist_ok=True)
                files.write_text(path, json.dumps(self._roots[source]))
        except (OSError, CodecError) as error:
            warnings.warn(
                f"where the audio lies could not be noted, so `item.path` will be relative: {error} Set XDG_STATE_HOME "
                "to a folder that can be written, and run the command again.",
                CodecWarning,
                stacklevel=2,
            )

    def _root(self, row: Row) -> str | None:
        return self._roots_of(row["source"]).get(row["root"]) if "root" in row else None

    def _roots_of(self, source: str) -> dict[str, str]:
        if source not in self._roots:
            is_readable = source.isalnum() and os.access(_note_path(source), os.R_OK)
            self._roots[source] = files.read_object(_note_path(source)) if is_readable else {}
        return self._roots[source]


def _note_path(source: str) -> Path:
    state = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state").expanduser()
    return state / "encodec-jax" / "sources" / f"{source}.json"


def _root_of(path: str, folder: str | None) -> str:
    """Return the source's folder, or for a file outside it the file's own, since the way there could name anything."""
    return folder if folder and path.startswith(folder) else os.path.join(os.path.dirname(path), "")


def _folder_of(source: str) -> str | None:
    """Return the source, or the folder of a source that is no folder, with a separator. The top one does not count."""
    folder = source if os.path.isdir(source) else os.path.dirname(source)
    return os.path.join(folder, "") if os.path.basename(folder) else None
