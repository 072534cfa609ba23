"""Starting the processes of a command that a launcher may run."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from codec import outputs
from codec.cli import runtime
from codec.errors import CodecError
from codec.nn.kernels import platforms
from codec.runs.folder import COMPILED
from parallel import ParallelError
from parallel.runtime import cluster
from parallel.runtime.job import Job, running


@contextmanager
def job(folder: Path, timeout_seconds: float, flags: tuple[str | None, int | None, int | None] | None) -> Iterator[Job]:
    """Make a command's process-wide settings, and join the launcher's other processes, if there are any.

    `flags` are the coordinator, the number of processes and this one's index; None for no cluster at all.
    Several processes share their compiled programs in `folder`. Reading a model starts JAX, which has
    to wait until the processes have joined: do it inside the block.
    """
    platforms.forced()  # A wrong value is refused before the others depend on this process.
    outputs.check_folder(folder, "--out", {})
    try:
        others = flags and cluster.detect(*flags)
        runtime.cache_compilations((folder / COMPILED).absolute() if others else None)
        runtime.keep_freed_memory()
        runtime.allow_the_cpu_too()
        runtime.allow_slow_collectives()
        with running(others, folder, timeout_seconds, explained=(CodecError, OSError)) as joined:
            joined.doing("reading the model and planning", long=True)
            yield joined
    except ParallelError as error:
        raise CodecError(str(error)) from None
