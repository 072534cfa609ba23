"""Reading a checkpoint of version 1: an Orbax checkpoint with a folder for each leaf, and a checksum for each."""

import errno
import logging
import os
import sys
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import numpy as np
from orbax.checkpoint import v1 as ocp

from parallel.runtime import host

_RENAMED = {"average.centroids": "average.codebook.centroids"}
"""The leaves whose name in the format is not their path in the state."""
_MACHINE_ERRORS = (
    errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN, errno.EIO, errno.EACCES, errno.EPERM, errno.ESTALE,
    errno.ETIMEDOUT, errno.ENOTCONN, errno.EINTR,
)  # fmt: skip
"""They say nothing about a checkpoint's content."""


def read(path: Path) -> dict[str, Any]:
    """The leaves by name. Raises ValueError for damage, and OSError or MemoryError for a machine's passing trouble.

    Orbax reports both alike, so a failure is examined.
    """
    for _ in range(2):
        try:
            with _orbax():
                header: Any = ocp.metadata(path).custom_metadata
                checksums = dict(header["checksums"])
                stored: Any = ocp.load(path)
            break
        except Exception as error:  # Damage shows as many kinds of exception.
            failure = error
    else:
        _raise_machine_trouble(failure)
        _read_every_byte(path)
        raise ValueError(_reason(failure))
    for name in checksums.keys() | stored.keys():
        if name not in stored or zlib.crc32(np.ascontiguousarray(stored[name]).data) != checksums.get(name):
            raise ValueError(f"the checksum of {name} is wrong")
    return {_RENAMED.get(name, name): leaf for name, leaf in stored.items()}


def _raise_machine_trouble(error: BaseException | None) -> None:
    """TensorStore passes the system's errors on only as text."""
    while error is not None:
        if isinstance(error, MemoryError):
            raise error
        for text in (*map(os.strerror, _MACHINE_ERRORS), "can't start new thread"):
            if text in str(error):
                raise OSError(text)
        error = error.__cause__ or error.__context__


def _read_every_byte(path: Path) -> None:
    """Raises OSError if the system cannot give them."""

    def fail(error: OSError) -> None:
        raise error

    for folder, _, names in os.walk(path, onerror=fail):
        for name in names:
            Path(folder, name).read_bytes()


@contextmanager
def _orbax() -> Iterator[None]:
    context = ocp.Context()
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
            yield
    except Exception:
        time.sleep(0.5)  # for the reads still under way, each of which complains as it ends
        raise
    finally:
        logging.disable(level)
        sys.unraisablehook = hook


def _use_process_id() -> None:
    """On a TPU pod a process has two numbers. Orbax's two layers each go by another, unless this flag of its is set."""
    from absl import flags

    flags.FLAGS["experimental_orbax_use_distributed_process_id"].value = True
    flags.FLAGS.mark_as_parsed()


def _reason(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    return str(error).partition(" [")[0][:200] or repr(error)
