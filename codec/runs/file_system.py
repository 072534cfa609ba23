"""Trying, before any work depends on it, what a run needs of its file system."""

import shutil
from pathlib import Path

from codec import files
from codec.errors import CodecError


def check(place: Path, folder: Path | None = None) -> None:
    """Do what saving a checkpoint does: fill a folder, and rename it. Messages name `folder`, or else `place`."""
    before, after, folder = files.draft_in(place), files.draft_in(place), folder or place
    try:
        with files.naming(folder):
            (before / "inner").mkdir(parents=True)
            for content in (b"first", b"second"):
                files.write_bytes(before / "inner" / "file", content)
        try:
            before.rename(after)
        except OSError as error:
            raise CodecError(
                f"The file system of {folder} cannot rename a folder ({error.strerror}), which checkpoints need. With "
                "gcsfuse, use a bucket with a hierarchical namespace, or mount it with --rename-dir-limit=200000."
            ) from None
        if (after / "inner" / "file").read_bytes() != b"second":
            raise CodecError(f"The file system of {folder} gives a file's old content. Mount it without caching.")
    finally:
        for draft in (before, after):
            shutil.rmtree(draft, ignore_errors=True)
