"""One process's part in a job that either goes on or ends with a message."""

import hashlib
import os
import traceback
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from parallel.errors import ParallelError
from parallel.pytrees import PyTree
from parallel.runtime import devices, host
from parallel.runtime.cluster import Cluster, join, own_address
from parallel.runtime.lifeline import held_open
from parallel.runtime.signals import StopRequest
from parallel.runtime.watchdog import Status, Watchdog

_FOLDER_SECONDS = 10
_FRESH_MOUNTS = (
    "mount gcsfuse with --metadata-cache-ttl-secs=0 --metadata-cache-negative-ttl-secs=0, and NFS with actimeo=1"
)
_UNTIL_THE_WATCHDOG_ENDS_IT = 4e6
"""A timeout, in seconds, that never passes. Only the watchdog knows whether the others are still making progress."""


class Job:
    """A process's handle on the job, from `running`. Every process must make the same calls in the same order."""

    def __init__(self, watchdog: Watchdog, timeout_seconds: float) -> None:
        self._watchdog, self._timeout, self._long = watchdog, timeout_seconds, long_seconds(timeout_seconds)
        self.leads, self.alone = host.process_id() == 0, host.process_count() == 1

    def doing(self, phase: str, step: int | None = None, long: bool = False) -> None:
        """Start a phase and its deadline. A `long` phase, such as compiling, gets `long_seconds`."""
        self._watchdog.enter(phase, step, self._long if long else self._timeout)

    @property
    def status(self) -> Status:
        """The present phase. Any thread may read it."""
        return self._watchdog.status

    def progress(self) -> None:
        """Say, from any thread, that the present phase has got further. Its deadline then starts again."""
        self._watchdog.progress()

    def share(self, request: StopRequest) -> None:
        """From now on, tell process 0 of the signal that `request` holds, also while this process only waits."""
        self._watchdog.stop_request = request

    @property
    def signal(self) -> int:
        """The signal that this process has received or has heard of, or 0. Processes hear at different times."""
        return self._watchdog.signal

    def sync(self, step: int | None = None) -> None:
        """Wait for the others after a long phase, so that a slow process does not use up the next short deadline."""
        host.barrier(self._start_waiting(step))

    def agree(self, facts: Mapping[str, Any]) -> None:
        """Raise, on every process, if they do not all have the same facts."""
        host.agree(facts, self._start_waiting(None))

    def exchange(self, value: Any) -> list[Any]:
        """Give a JSON value to all processes, and return every process's value."""
        return host.exchange(value, self._start_waiting(None))

    def from_first(self, tree: PyTree | None, like: PyTree) -> PyTree:
        """Return process 0's NumPy arrays on every process. `like` gives the others the shapes and dtypes."""
        return host.from_first(tree, like, self._start_waiting(None))

    def _start_waiting(self, step: int | None) -> float:
        """Tell the watchdog that this process waits, and return the timeout for the wait itself."""
        # Longer than the phase that the others are in, whose own deadline gives the better message.
        self._watchdog.enter("waiting for the others", step, self._long + 30)
        return _UNTIL_THE_WATCHDOG_ENDS_IT


def long_seconds(timeout_seconds: float) -> float:
    """Return the deadline for starting, compiling, saving and validating."""
    return max(10 * timeout_seconds, 300)


def _status_folder_name(cluster: Cluster | None) -> str:
    """Return a name that all processes of this job share, so that two jobs in one folder do not hear each other."""
    identity = [cluster.coordinator if cluster else None]
    for variable in ("SLURM_JOB_ID", "SLURM_STEP_ID", "PMIX_NAMESPACE"):
        identity.append(os.environ.get(variable))
    return f".job-{hashlib.sha256(str(identity).encode()).hexdigest()[:12]}"


def _check_folder_is_shared(watchdog: Watchdog, folder: Path, timeout_seconds: float) -> None:
    for process, unseen in enumerate(host.exchange(watchdog.unseen(_FOLDER_SECONDS), timeout_seconds)):
        if unseen:
            raise ParallelError(
                f"process {process} does not share its run folder with {host.name_processes(unseen)}. "
                f"All need one folder, on a file system that they all see; here it is {folder.absolute()}. "
                f"Changes must show within {_FOLDER_SECONDS} s: {_FRESH_MOUNTS}."
            )


@contextmanager
def running(
    cluster: Cluster | None, folder: Path, timeout_seconds: float, explained: tuple[type, ...] = ()
) -> Iterator[Job]:
    """Join the cluster under a watchdog, and yield the `Job`. All processes must share `folder`.

    With several processes, an exception ends them all at once. Those in `explained` are shown without a traceback.
    """
    patience = 2 * long_seconds(timeout_seconds)
    if cluster and cluster.index is None:
        # On a TPU pod a process learns its number only by joining, and the watchdog needs that number.
        join(cluster, patience, joining_seconds=max(timeout_seconds, 300))
    index, count = (cluster.index, cluster.count) if cluster else (None, None)
    if index is None or count is None:
        index, count = host.process_id(), host.process_count()
    watchdog = Watchdog(folder / _status_folder_name(cluster), index, count, timeout_seconds)
    cleanup = ExitStack()
    cleanup.callback(watchdog.stop)
    try:
        if cluster and cluster.index is not None:
            if cluster.needs_address:
                address = watchdog.share_address(own_address(cluster) if index == 0 else None)
                cluster = replace(cluster, coordinator=address)
            join(cluster, patience)
        if count > 1 and index == 0:
            cleanup.enter_context(held_open(host.coordinator_port()))
        watchdog.enter("starting the devices", None, long_seconds(timeout_seconds))
        job = Job(watchdog, timeout_seconds)
        devices.start()
        _check_folder_is_shared(watchdog, folder, patience)
        yield job
        job.sync()
    except BaseException as error:
        if count == 1:
            raise
        if isinstance(error, KeyboardInterrupt):
            watchdog.end(f"process {index} was interrupted before its first step.")
        if isinstance(error, (ParallelError, *explained)):
            watchdog.end(str(error) if str(error).startswith("process") else f"process {index} failed: {error}")
        watchdog.blame_others()
        traceback.print_exc()
        watchdog.end(f"process {index} failed: {error!r}")
    finally:
        cleanup.close()
