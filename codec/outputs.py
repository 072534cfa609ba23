"""The rule for every output: a command replaces only what it wrote, never its own input, and publishes whole files.

A command that makes one file or folder uses `published`. One that keeps a folder up to date, as training and
tokenizing do, asks `check_folder` before it writes there.
"""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from codec import files
from codec.errors import CodecError

_OUTPUT = "output"


def check_folder(folder: Path, writer: str, is_ours: Mapping[str, bool]) -> None:
    """Refuse to write in `folder` if one of the names that `writer` uses is there, and is not its own."""
    if folder.exists() and not folder.is_dir():
        raise CodecError(f"{folder} is a file, and {writer} needs a folder.")
    for name, ours in is_ours.items():
        if not ours and os.path.lexists(folder / name):
            raise CodecError(f"{folder / name} is not from {writer}, and would be overwritten. Choose another folder.")


def check_not_input(target: Path, inputs: Iterable[Path | int]) -> None:
    """`inputs` are paths or open descriptors. Links and other spellings of a path count as the same file."""
    for source in inputs:
        with suppress(OSError):
            if os.path.samestat(target.stat(), os.stat(source)):
                raise CodecError(f"{target} is this command's input, and would be lost. Choose another output.")


@contextmanager
def published(target: Path, *, folder: bool = False, force: bool | None = None) -> Iterator[Path]:
    """Yield a path at which to make a file or a folder. It moves to `target` if the block succeeds.

    A folder may take the place of an empty one. A file replaces another only with `force`, which is None for a command
    that has no such flag.
    """
    # An empty folder may be a mount point, so the draft goes inside it.
    home = target if folder and target.is_dir() else target.parent
    if not home.is_dir():
        raise CodecError(f"Cannot write {target}: the folder {home} does not exist.")
    _check_free(target, folder, force)
    with files.naming(target), files.workspace(home) as workspace:
        yield workspace / _OUTPUT
        _check_free(target, folder, force)  # Somebody may have taken the name since.
        files.publish(workspace / _OUTPUT, target)


def _check_free(target: Path, folder: bool, force: bool | None) -> None:
    if target.is_dir():
        if not folder:
            raise CodecError(f"{target} is a folder. Name the output file.")
        taken = not all(path.match(files.DRAFTS) for path in target.iterdir())
    else:
        taken = os.path.lexists(target) and not force
    if taken:
        advice = "Remove it or choose another name" if force is None else "Use -f (force) to overwrite it"
        raise CodecError(f"{target} exists already. {advice}.")
