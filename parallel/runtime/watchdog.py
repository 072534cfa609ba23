"""A thread that ends a job which has stopped moving, and says which process is to blame.

Processes tell each other where they are through files. JAX notices only dead processes, not stuck ones, and its own
store stops answering when process 0 does. Process 0 reads everybody's file and the others read only process 0's, so
the traffic grows in proportion to the job.
"""

import contextlib
import faulthandler
import json
import math
import os
import threading
import time
import uuid
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import NamedTuple, NoReturn

from parallel.runtime.host import name_processes
from parallel.runtime.signals import StopRequest

HEARTBEAT_SECONDS = 1.0
"""The least time between two changes of a file's name. Google Cloud Storage allows about one a second."""
SILENT_SECONDS = 4
"""Once something is wrong, a process whose heartbeat is older than this is taken for dead or stopped."""
MAX_SILENT_SECONDS = 60
"""Silence alone ends the job after this, or after the deadline if that is shorter. File systems stall at times."""


@dataclass(frozen=True)
class Status:
    """What a process writes to its file at every heartbeat."""

    phase: str
    deadline: float
    """Seconds that the phase may take."""
    step: int | None = None
    position: int = 0
    """How many phases the process has entered. All processes go through the same ones."""
    progress: int = 0
    """A count that rises while a phase of unknown length gets further. Process 0's also rises with any other's."""
    overdue: bool = False
    failed: bool = False
    """Whether the process has an error that another process's death may explain."""
    address: str | None = None
    """Where process 0 listens, if the launcher does not tell."""
    signal: int = 0
    """The signal that has asked the process to stop, or 0."""
    heartbeat: str = ""
    """A random text that changes with every write, to show that the process is alive."""
    reason: str | None = None
    """Why the job is ending."""

    def __str__(self) -> str:
        return self.phase if self.step is None else f"step {self.step}, {self.phase}"


class _Heard(NamedTuple):
    """Another process's latest status, and the time on this watchdog's clock at which it appeared."""

    status: Status
    at: float


def _blaming_seconds(index: int) -> float:
    """How long a process with an error waits to hear of another's death. The others hear of it through process 0."""
    return SILENT_SECONDS + (6 if index else 3) * HEARTBEAT_SECONDS


class Watchdog:
    """The watching thread of process `index` out of `count`. All of them keep their status files in `folder`."""

    def __init__(self, folder: Path, index: int, count: int, timeout_seconds: float) -> None:
        self._folder, self._index, self._timeout = folder, index, timeout_seconds
        self._peers = [0] if index else list(range(1, count))
        # Time is counted in heartbeats, so that a job which is suspended as a whole does not wake up overdue.
        self._clock = 0.0
        self._written_at = -math.inf
        self._current = Status("joining the other processes", timeout_seconds)
        self._progress, self._progressed_at, self._failed = 0, 0.0, False
        self._address: str | None = None
        self.stop_request = StopRequest()
        self._heard_signal = 0
        self._heard: dict[int, _Heard] = {}
        self._seen_changing: set[int] = set()
        """The processes whose file has been seen to change."""
        self._ending, self._stopped = threading.Lock(), threading.Event()
        if self._peers:
            folder.mkdir(parents=True, exist_ok=True)
        self._stale = {peer: self._read(peer) for peer in self._peers}
        """What was in the files before this watchdog started, which an earlier job may have left."""
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)
        self._thread.start()

    def enter(self, phase: str, step: int | None, seconds: float) -> None:
        """Record that this process starts `phase`, which may take `seconds`."""
        self._progressed_at = self._clock
        self._current = Status(phase, seconds, step, self._current.position + 1)

    def progress(self) -> None:
        """Record that the phase has got further. Its deadline starts again, here and in processes that wait for it."""
        self._progress, self._progressed_at = self._progress + 1, self._clock

    @property
    def status(self) -> Status:
        """The phase that this process is in."""
        return self._current

    @property
    def signal(self) -> int:
        """The signal that has asked this process or a watched one to stop, or 0."""
        return self.stop_request.signal or self._heard_signal

    def share_address(self, address: str | None) -> str:
        """Return the coordinator's address. Process 0 gives it, and the others give None and wait for it."""
        self._address = address
        while not address:
            if 0 in self._heard and (announced := self._heard[0].status.address):
                return announced
            time.sleep(0.05)
        return address

    def unseen(self, seconds: float) -> list[int]:
        """Return the watched processes whose heartbeats do not show in the folder within `seconds`."""
        deadline = time.monotonic() + seconds
        while True:
            missing = sorted(set(self._peers) - self._seen_changing)
            if not missing or time.monotonic() >= deadline:
                return missing
            time.sleep(0.05)

    def stop(self) -> None:
        """End the thread, and remove this process's file."""
        self._stopped.set()
        self._thread.join()
        self._wait_for_turn()
        with contextlib.suppress(OSError):
            (self._folder / str(self._index)).unlink()
            self._folder.rmdir()

    def blame_others(self) -> None:
        """End the job if another process has died or failed, which would explain an error in a collective here."""
        self._failed = True
        time.sleep(_blaming_seconds(self._index))
        if reason := self._describe_absent(SILENT_SECONDS):
            self.end(reason)

    def end(self, reason: str, stacks: bool = False) -> NoReturn:
        """Print `reason`, tell the others, and exit at once. With `stacks`, print every thread's stack first.

        A normal exit would wait minutes for processes that will never answer.
        """
        self._ending.acquire()
        self._write(reason)
        if stacks:
            faulthandler.dump_traceback(2)
        os.write(2, f"Error: {reason}\n".encode(errors="backslashreplace"))
        # JAX aborts every process when process 0 goes, so the others get a moment to say why.
        alive = [peer for peer in self._peers if peer in self._heard and not self._is_silent(peer, SILENT_SECONDS)]
        for _ in range(int(SILENT_SECONDS / HEARTBEAT_SECONDS)):
            if all(status is None or status.reason for status in map(self._read, alive)):
                break
            time.sleep(HEARTBEAT_SECONDS)
        time.sleep(HEARTBEAT_SECONDS if self._peers else 0)
        os._exit(1)

    def _watch(self) -> None:
        last = time.monotonic()
        while not self._stopped.is_set():
            with self._ending:
                self._write(None)
            for peer in self._peers:
                self._listen_to(peer)
            if reason := self._reason_to_end():
                self.end(reason, stacks=" behind: " in reason)
            self._stopped.wait(HEARTBEAT_SECONDS)
            now = time.monotonic()
            self._clock, last = self._clock + min(now - last, 4 * HEARTBEAT_SECONDS), now

    def _listen_to(self, peer: int) -> None:
        """Note another process's new status. Its progress restarts our deadline if we may be waiting for it."""
        status = self._read(peer)
        before = self._heard[peer].status if peer in self._heard else None
        if status is None or status in (self._stale[peer], before):
            return
        self._heard[peer] = _Heard(status, self._clock)
        self._heard_signal = self._heard_signal or status.signal
        if before is None:
            return
        self._seen_changing.add(peer)
        if status.progress != before.progress:
            if self._index or status.position < self._current.position:
                self._progressed_at = self._clock
            if self._index == 0:
                self._progress += 1

    def _reason_to_end(self) -> str | None:
        """Return why the job must end now, or None if it may go on."""
        others = [heard.status for heard in self._heard.values()]
        for status in others:
            if status.reason:
                return status.reason
        patience = max(self._timeout, 3 * HEARTBEAT_SECONDS)  # A living process may miss a beat of ours.
        absent = self._describe_absent(min(SILENT_SECONDS, patience))
        gone = any(self._is_silent(peer, min(patience, MAX_SILENT_SECONDS)) for peer in self._heard)
        overdue = self._seconds_overdue() > 0 or any(status.overdue for status in others)
        another_failed = any(status.failed for status in others)
        if absent and (gone or overdue or another_failed):
            return absent
        if (self._failed or another_failed) and self._seconds_overdue() < 2 * _blaming_seconds(index=1):
            return None  # A process is about to give its error, which says more than a deadline.
        if self._index:
            # Only process 0 sees everybody, so it gets time to give the reason.
            return self._describe_slowest() if self._seconds_overdue() > 2 * SILENT_SECONDS else None
        return self._describe_slowest() if overdue else None

    def _seconds_overdue(self) -> float:
        """Return the seconds since the present phase's deadline. The number is negative before it."""
        return self._clock - self._progressed_at - self._current.deadline

    def _is_silent(self, peer: int, seconds: float) -> bool:
        return self._clock - self._heard[peer].at > seconds

    def _describe_absent(self, seconds: float) -> str | None:
        """Name the processes that never joined, or have been silent for `seconds`. Return None if there are none."""
        if missing := [peer for peer in self._peers if peer not in self._heard]:
            return (
                f"{name_processes(missing)} never joined. Look at the output there, and at --out, which all must share."
            )
        silent = [peer for peer in self._peers if self._is_silent(peer, seconds)]
        lines = [
            f"process {peer} is behind: {self._heard[peer].status}, and silent (killed, stopped or cut off)"
            for peer in silent
        ]
        return "; ".join(lines) + "." if lines else None

    def _describe_slowest(self) -> str:
        """Name the processes that have entered the fewest phases, and the deadline that has passed."""
        statuses = {self._index: self._status(None)}
        for peer, heard in self._heard.items():
            statuses[peer] = heard.status
        passed = next((status for status in statuses.values() if status.overdue), self._current).deadline
        origin = "" if passed == self._timeout else f", which is {self._timeout:g} s"
        deadline = f"The deadline of {passed:g} s has passed (from mesh.timeout_seconds{origin})."
        least = min(status.position for status in statuses.values())
        behind = sorted(index for index, status in statuses.items() if status.position == least)
        if len(behind) == len(statuses) > 1:
            return f"all processes are stuck together, and none is behind: {statuses[behind[0]]}. {deadline}"
        return f"{name_processes(behind)} {'are' if behind[1:] else 'is'} behind: {statuses[behind[0]]}. {deadline}"

    def _status(self, reason: str | None) -> Status:
        return replace(
            self._current,
            progress=self._progress,
            overdue=self._seconds_overdue() > 0,
            failed=self._failed,
            address=self._address,
            signal=self.stop_request.signal,
            heartbeat=uuid.uuid4().hex,
            reason=reason,
        )

    def _write(self, reason: str | None) -> None:
        if not self._peers:
            return
        self._wait_for_turn()
        # A draft's name changes twice in a row, so none is used again.
        draft = self._folder / f"{self._index}.{uuid.uuid4().hex[:12]}"
        try:
            draft.write_text(json.dumps(asdict(self._status(reason))))
            draft.replace(self._folder / str(self._index))
        except OSError:  # If the disk is full, the others will report our silence.
            with contextlib.suppress(OSError):
                draft.unlink()
        self._written_at = time.monotonic()

    def _wait_for_turn(self) -> None:
        """Sleep until this process's file may change again."""
        time.sleep(max(0, self._written_at + HEARTBEAT_SECONDS - time.monotonic()))

    def _read(self, peer: int) -> Status | None:
        try:
            return Status(**json.loads((self._folder / str(peer)).read_text()))
        except (OSError, ValueError, TypeError):
            return None
