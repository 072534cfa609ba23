"""Finding the files that a list names."""

import os
import unicodedata
from collections.abc import Sequence
from pathlib import Path

_NAMES_TRIED = 200


def roots_of(path: Path) -> list[str]:
    """The folders that the relative paths in a list may start from, the likeliest first.

    Recipes write them from their own folder, which is one or two above the list's.
    """
    folder = Path(os.path.abspath(path)).parent
    return [str(folder), os.getcwd(), str(folder.parent), str(folder.parent.parent)]


def locate_all(names: Sequence[str], roots: Sequence[str]) -> dict[str, str]:
    """The absolute path for each name. All start from one of the `roots`: the first that has the most of them."""
    sample = names[:: 1 + len(names) // _NAMES_TRIED]
    root = max(roots, key=lambda root: sum(os.path.exists(locate(root, name)) for name in sample))
    return {name: locate(root, name) for name in names}


def locate(root: str, name: str) -> str:
    """The path as written or, if that is not there, as Windows or macOS would have meant it."""
    try:
        raw = name.encode("utf-8", "surrogateescape")
    except UnicodeEncodeError:  # JSON can spell half of a surrogate pair.
        raw = name.encode("utf-8", "replace")
    spellings = [os.fsdecode(raw), slashed := os.fsdecode(raw).replace("\\", "/")]
    if not name.isascii():
        spellings.append(os.fsdecode(raw.replace(b"\\", b"/").decode("cp1252", "replace").encode()))
        spellings += [unicodedata.normalize("NFC", slashed), unicodedata.normalize("NFD", slashed)]
    paths = [os.path.normpath(os.path.join(root, os.path.expanduser(item))) for item in dict.fromkeys(spellings)]
    return paths[0] if len(paths) == 1 else next(filter(os.path.exists, paths), paths[0])


def child(folder: Path, *names: str) -> Path | None:
    """What `folder` holds under the first of these lower-case names that is there, in any letter case."""
    try:
        found = {name.lower(): name for name in sorted(os.listdir(folder)) if name.lower() in names}
    except OSError:
        return None
    return next((folder / found[name] for name in names if name in found), None)
