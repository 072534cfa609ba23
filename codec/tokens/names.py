"""Turning the names of recordings into paths. A manifest or a tar file can name a recording anything at all."""

import hashlib
import os

_MAX_NAME_BYTES, _MAX_PATH_BYTES = 255, 1000


def as_bytes(text: str) -> bytes:
    """Encode any text, also a file name that is not UTF-8, so that the bytes sort as the text does."""
    return text.encode("utf-8", "surrogatepass")


def path_for(name: str, suffix: str) -> str:
    """Return `name` with `suffix`, or a hash with it if that is no path that stays inside a folder."""
    *folders, last = parts = (name + suffix).split("/")
    try:
        sizes = [len(os.fsencode(part)) for part in parts]
    except UnicodeEncodeError:
        return hashed_path(name, suffix)
    too_long = max(sizes) > _MAX_NAME_BYTES or sum(sizes) + len(sizes) > _MAX_PATH_BYTES
    # A folder called a.npy would stand in the way of the file of a recording called a.
    odd_folder = any(part in ("", ".", "..") or part.casefold().endswith(suffix) for part in folders)
    odd_letter = any(letter in name for letter in ('\0\\:*?"<>|' if os.name == "nt" else "\0"))
    return hashed_path(name, suffix) if too_long or odd_folder or odd_letter or last == suffix else name + suffix


def hashed_path(name: str, suffix: str) -> str:
    return hashlib.sha256(as_bytes(name)).hexdigest()[:24] + suffix
