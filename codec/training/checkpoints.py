"""Checkpoints: a pytree's leaves by name, written by Orbax from one host, so that any layout can read them.

Orbax loads a flipped bit without complaint and keeps a truncated checkpoint as its latest, so each checkpoint
carries checksums, and reading falls back to the one before.
"""

import logging
import shutil
import sys
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import numpy as np
from orbax.checkpoint import v1 as ocp

from codec.errors import CodecError

VERSION = 1


def named_leaves(tree: Any) -> dict[str, Any]:
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in jax.tree.leaves_with_path(tree)
    }


def steps_in(folder: Path) -> list[int]:
    return sorted(int(path.name) for path in folder.glob("*") if path.name.isdecimal())


class _Damaged(Exception):
    pass


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()

    def save(self, step: int, state: Any, keep: int) -> None:
        """Returns when the checkpoint is whole. Only then are older ones removed."""
        leaves = named_leaves(state)
        header = {"version": VERSION, "checksums": {name: _checksum(leaf) for name, leaf in leaves.items()}}
        try:
            with (
                _orbax() as context,
                ocp.training.Checkpointer(self.folder, context=context, cleanup_tmp_directories=True) as checkpointer,
            ):
                checkpointer.save(step, leaves, force=True, custom_metadata=header)
        except Exception as error:  # Orbax passes on whatever its storage layers raise.
            for draft in self.folder.glob(f"{step}.orbax-checkpoint-tmp*"):
                shutil.rmtree(draft, ignore_errors=True)
            raise CodecError(
                f"Could not save step {step} in {self.folder}: {_reason(error)}. Earlier checkpoints are intact, and "
                "the same command goes on from the newest."
            ) from None
        for old in steps_in(self.folder)[:-keep]:
            # A kill halfway through removing it must not leave something that looks like a checkpoint.
            shutil.rmtree((self.folder / str(old)).rename(self.folder / f"{old}.orbax-checkpoint-tmp"))

    def read_newest(self, like: Any, warn: Callable[[str], None] = lambda _: None) -> tuple[int, Any] | None:
        """The newest whole checkpoint's step, and its state in the structure and dtypes of `like`."""
        steps = steps_in(self.folder)
        for step in reversed(steps):
            try:
                stored = self._read(step)
            except _Damaged as damage:
                warn(f"checkpoint {self.folder / str(step)} is damaged: {damage}.")
                continue
            leaves = []
            for name, leaf in named_leaves(like).items():
                if name not in stored or np.shape(stored[name]) != leaf.shape:
                    raise CodecError(
                        f"Checkpoint {self.folder / str(step)} does not fit the run's config.yaml: see {name}."
                    )
                leaves.append(np.asarray(stored[name], leaf.dtype))
            return step, jax.tree.unflatten(jax.tree.structure(like), leaves)
        if steps:
            raise CodecError(
                f"Every checkpoint in {self.folder} is damaged. Start a new run from its model with --init."
            )
        return None

    def set_aside_after(self, step: int) -> None:
        """Rename the damaged checkpoints beyond the one resumed from, since those steps will be saved again."""
        for later in (number for number in steps_in(self.folder) if number > step):
            shutil.rmtree(aside := self.folder / f"damaged-step-{later}.old", ignore_errors=True)
            (self.folder / str(later)).rename(aside)

    def _read(self, step: int) -> dict[str, Any]:
        try:
            with _orbax():
                header: Any = ocp.metadata(self.folder / str(step)).custom_metadata
                version, checksums = header["version"], dict(header["checksums"])
                stored: Any = ocp.load(self.folder / str(step)) if version == VERSION else None
        except Exception as error:  # Damage shows as many kinds of exception.
            raise _Damaged(_reason(error)) from None
        if stored is None:
            raise CodecError(f"{self.folder / str(step)} has format version {version}; this release reads {VERSION}.")
        for name in checksums.keys() | stored.keys():
            if name not in stored or _checksum(stored[name]) != checksums.get(name):
                raise _Damaged(f"the checksum of {name} is wrong")
        return stored


@contextmanager
def _orbax() -> Iterator[Any]:
    context = ocp.Context()
    # With OCDBT, a path such as "run [2]" is taken for a glob, and the checkpoint is silently unreadable.
    context.array.saving.use_ocdbt = False
    context.multiprocessing.primary_host = jax.process_index()
    context.multiprocessing.active_processes = {jax.process_index()}
    # Orbax warns about the absence of OCDBT files, and logs a traceback for each failure that we report ourselves.
    level, hook = logging.root.manager.disable, sys.unraisablehook
    logging.disable(logging.CRITICAL)
    sys.unraisablehook = lambda _: None
    try:
        with context:
            yield context
    except Exception:
        time.sleep(0.5)  # for the reads and writes still under way, each of which complains as it ends
        raise
    finally:
        logging.disable(level)
        sys.unraisablehook = hook


def _checksum(leaf: Any) -> int:
    return zlib.crc32(np.ascontiguousarray(leaf).data)


def _reason(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    text = str(error)
    return (
        "the disk is full"
        if "No space left" in text or "quota" in text
        else text.partition(" [")[0][:200] or repr(error)
    )
