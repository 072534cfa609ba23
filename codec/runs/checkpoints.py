"""Checkpoints: a pytree's leaves by name, written by Orbax from one host, so that any layout can read them.

Orbax loads a flipped bit without complaint and keeps a truncated checkpoint as its latest, so each checkpoint
carries checksums, and reading falls back to the one before.
"""

import errno
import logging
import os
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

from codec import files
from codec.errors import CodecError, LaterVersion
from codec.runs.folder import steps_in
from parallel.runtime import host

VERSION = 1
_STORED_NAMES = {"average.codebook.centroids": "average.centroids"}
"""The leaves whose name in the format is not their path in the state."""
_MACHINE_ERRORS = (
    errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN, errno.EIO, errno.EACCES, errno.EPERM, errno.ESTALE,
    errno.ETIMEDOUT, errno.ENOTCONN, errno.EINTR,
)  # fmt: skip
"""They say nothing about a checkpoint's content."""


def named_leaves(tree: Any) -> dict[str, Any]:
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in jax.tree.leaves_with_path(tree)
    }


class Damaged(CodecError):
    """The checkpoint could be read, and its content failed the checks."""


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()

    def save(self, step: int, state: Any, keep: int) -> None:
        """Returns when the checkpoint is whole. Only then are older ones removed."""
        leaves = {_STORED_NAMES.get(name, name): leaf for name, leaf in named_leaves(state).items()}
        header = {"version": VERSION, "checksums": {name: _checksum(leaf) for name, leaf in leaves.items()}}
        try:
            with (
                _orbax() as context,
                ocp.training.Checkpointer(self.folder, context=context, cleanup_tmp_directories=True) as checkpointer,
            ):
                checkpointer.save(step, leaves, force=True, custom_metadata=header)
            files.sync(self.folder / str(step))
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

    def read_newest(
        self, like: Any, warn: Callable[[str], None] = lambda _: None, up_to: int | None = None
    ) -> tuple[int, Any] | None:
        """The newest whole checkpoint's step, and its state in the structure and dtypes of `like`."""
        steps = [step for step in steps_in(self.folder) if up_to is None or step <= up_to]
        for step in reversed(steps):
            try:
                stored = self.read(step)
            except Damaged as damage:
                warn(str(damage))
                continue
            leaves = []
            for name, leaf in named_leaves(like).items():
                if name.startswith("balancer."):  # A loss that is added on resuming has no running norm yet.
                    stored.setdefault(name, np.zeros(leaf.shape))
                if name not in stored or np.shape(stored[name]) != leaf.shape:
                    raise CodecError(
                        f"Checkpoint {self.folder / str(step)} does not fit the run's config.yaml: see {name}."
                    )
                leaves.append(np.asarray(stored[name], leaf.dtype))
            return step, jax.tree.unflatten(jax.tree.structure(like), leaves)
        if steps:
            raise Damaged(f"Every checkpoint in {self.folder} is damaged. Start a new run from its model with --init.")
        return None

    def set_aside_after(self, step: int) -> list[int]:
        """Rename the damaged checkpoints after `step`, since those steps will be saved again. Returns their steps."""
        damaged = [number for number in steps_in(self.folder) if number > step]
        for later in damaged:
            shutil.rmtree(aside := self.folder / f"damaged-step-{later}.old", ignore_errors=True)
            (self.folder / str(later)).rename(aside)
        return damaged

    def read(self, step: int) -> dict[str, Any]:
        """The leaves by name. Orbax reports damage and a machine's passing trouble alike, so a failure is examined."""
        path = self.folder / str(step)
        for _ in range(2):
            try:
                paths = {stored: name for name, stored in _STORED_NAMES.items()}
                return {paths.get(name, name): leaf for name, leaf in _load(path).items()}
            except (Damaged, LaterVersion):
                raise
            except Exception as error:  # Damage shows as many kinds of exception.
                failure = error
        if trouble := _machine_trouble(failure) or _unreadable_file(path):
            raise CodecError(
                f"Could not read the checkpoint {path}: {trouble}. It may well be whole, so it stays as it is. Run "
                "the command again once that is mended."
            )
        raise Damaged(f"The checkpoint {path} is damaged: {_reason(failure)}.")


def _load(path: Path) -> dict[str, Any]:
    with _orbax():
        header: Any = ocp.metadata(path).custom_metadata
        version, checksums = header["version"], dict(header["checksums"])
        stored: Any = ocp.load(path) if version == VERSION else None
    if stored is None:
        raise LaterVersion(path, version, VERSION)
    for name in checksums.keys() | stored.keys():
        if name not in stored or _checksum(stored[name]) != checksums.get(name):
            raise Damaged(f"The checkpoint {path} is damaged: the checksum of {name} is wrong.")
    return stored


def _machine_trouble(error: BaseException | None) -> str | None:
    """TensorStore passes the system's errors on only as text."""
    while error is not None:
        if isinstance(error, MemoryError):
            return "out of memory"
        for text in (*map(os.strerror, _MACHINE_ERRORS), "can't start new thread"):
            if text in str(error):
                return text
        error = error.__cause__ or error.__context__
    return None


def _unreadable_file(path: Path) -> str | None:
    """Why the system cannot give every byte of the checkpoint, if it cannot."""

    def fail(error: OSError) -> None:
        raise error

    try:
        for folder, _, names in os.walk(path, onerror=fail):
            for name in names:
                Path(folder, name).read_bytes()
    except OSError as error:
        return _machine_trouble(error)
    return None


@contextmanager
def _orbax() -> Iterator[Any]:
    context = ocp.Context()
    # With OCDBT, a path such as "run [2]" is taken for a glob, and the checkpoint is silently unreadable.
    context.array.saving.use_ocdbt = False
    context.multiprocessing.primary_host = host.process_id()
    context.multiprocessing.active_processes = {host.process_id()}
    if jax.process_index() != host.process_id():
        _use_process_id()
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


def _use_process_id() -> None:
    """On a TPU pod a process has two numbers. Orbax's two layers each go by another, unless this flag of its is set."""
    from absl import flags

    flags.FLAGS["experimental_orbax_use_distributed_process_id"].value = True
    flags.FLAGS.mark_as_parsed()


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
