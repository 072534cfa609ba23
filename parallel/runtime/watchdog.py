"""A thread that ends a job which has stopped moving, and says which process is to blame.

Processes tell each other where they are through files. JAX notices only dead processes, not stuck ones, and its own
store stops answering when process 0 does. Process 0 reads everybody's file and the others read only process 0's, so
the traffic grows in proportion to the job.
"""

import contextlib
import faulthandler
import json
import os
import threading
import time
import uuid
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import NoReturn

from parallel.runtime.host import name_processes

BEAT_SECONDS = 0.5
SILENT_SECONDS = 4
"""Once something is wrong, a process whose beat is older than this is taken for dead or stopped."""
MAX_SILENT_SECONDS = 60
"""Silence alone ends the job after this, or after the deadline if that is shorter. File systems stall at times."""


@dataclass(frozen=True)
class Status:
    phase: str
    deadline: float
    """Seconds that the phase may take."""
    step: int | None = None
    position: int = 0
    """How many phases it has entered. All processes go through the same ones."""
    progress: int = 0
    """Rises while a phase of unknown length gets further. Process 0's rises with anybody's."""
    overdue: bool = False
    failed: bool = False
    """It has an error that another process's death may explain."""
    address: str | None = None
    """Where process 0 listens, if the launcher does not tell."""
    beat: str = ""
    verdict: str | None = None
    """Why the job is ending."""

    def __str__(self) -> str:
        return self.phase if self.step is None else f"step {self.step}, {self.phase}"


class Watchdog:
    def __init__(self, folder: Path, index: int, count: int, timeout_seconds: float) -> None:
        self._folder, self._index, self._timeout = folder, index, timeout_seconds
        self._peers = [0] if index else list(range(1, count))
        # Counted in beats, so that a job which is suspended as a whole does not wake up overdue.
        self._clock = 0.0
        self._current = Status("joining the other processes", timeout_seconds)
        self._progress, self._progressed_at, self._failed = 0, 0.0, False
        self._address: str | None = None
        self._heard: dict[int, tuple[Status, float]] = {}
        self._beating: set[int] = set()
        """Those whose file has been seen to change."""
        self._ending, self._stopped = threading.Lock(), threading.Event()
        if self._peers:
            folder.mkdir(parents=True, exist_ok=True)
        self._stale = {peer: self._read(peer) for peer in self._peers}
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)
        self._thread.start()

    def enter(self, phase: str, step: int | None, seconds: float) -> None:
        """This process now does `phase`, which may take `seconds`."""
        self._progressed_at = self._clock
        self._current = Status(phase, seconds, step, self._current.position + 1)

    def progress(self) -> None:
        """The phase has got further, so its deadline starts again, here and for the processes that wait for it."""
        self._progress, self._progressed_at = self._progress + 1, self._clock

    def share_address(self, address: str | None) -> str:
        """Process 0 gives its address, and the others wait for it."""
        self._address = address
        while not (address := self._address or (0 in self._heard and self._heard[0][0].address) or None):
            time.sleep(0.05)
        return address

    def unseen(self, seconds: float) -> list[int]:
        """The watched processes whose beats do not show in the folder within `seconds`."""
        deadline = time.monotonic() + seconds
        while (missing := sorted({*self._peers} - self._beating)) and time.monotonic() < deadline:
            time.sleep(0.05)
        return missing

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()
        with contextlib.suppress(OSError):
            (self._folder / str(self._index)).unlink()
            self._folder.rmdir()

    def blame_others(self) -> None:
        """End the job if another process has died or failed, which would explain an error in a collective here."""
        self._failed = True
        time.sleep(SILENT_SECONDS + (6 if self._index else 3) * BEAT_SECONDS)
        if verdict := self._absent(SILENT_SECONDS):
            self.end(verdict)

    def end(self, verdict: str, stacks: bool = False) -> NoReturn:
        """Tell the others, and exit. A normal exit would wait minutes for processes that will never answer."""
        self._ending.acquire()
        self._write(verdict)
        if stacks:
            faulthandler.dump_traceback(2)
        os.write(2, f"Error: {verdict}\n".encode(errors="backslashreplace"))
        # JAX aborts every process when process 0 goes, so the others get a moment to say why.
        alive = [peer for peer in self._peers if peer in self._heard and not self._silent(peer, SILENT_SECONDS)]
        for _ in range(int(SILENT_SECONDS / BEAT_SECONDS)):
            if all(status is None or status.verdict for status in map(self._read, alive)):
                break
            time.sleep(BEAT_SECONDS)
        time.sleep(BEAT_SECONDS if self._peers else 0)
        os._exit(1)

    def _watch(self) -> None:
        last = time.monotonic()
        while not self._stopped.is_set():
            with self._ending:
                self._write(None)
            for peer in self._peers:
                self._listen_to(peer)
            if verdict := self._verdict():
                self.end(verdict, stacks=" behind: " in verdict)
            self._stopped.wait(BEAT_SECONDS)
            now = time.monotonic()
            self._clock, last = self._clock + min(now - last, 4 * BEAT_SECONDS), now

    def _listen_to(self, peer: int) -> None:
        status, before = self._read(peer), self._heard[peer][0] if peer in self._heard else None
        if status is None or status in (self._stale[peer], before):
            return
        self._heard[peer] = status, self._clock
        if before is None:
            return
        self._beating.add(peer)
        if status.progress != before.progress:
            if self._index or status.position < self._current.position:
                self._progressed_at = self._clock
            if self._index == 0:
                self._progress += 1

    def _verdict(self) -> str | None:
        others = [status for status, _ in self._heard.values()]
        if told := next((status.verdict for status in others if status.verdict), None):
            return told
        absent = self._absent(min(SILENT_SECONDS, self._timeout))
        gone = any(self._silent(peer, min(self._timeout, MAX_SILENT_SECONDS)) for peer in self._heard)
        if absent and (gone or self._overdue() > 0 or any(status.overdue or status.failed for status in others)):
            return absent
        if self._index:
            # Only process 0 sees everybody, so it gets time to give the verdict.
            return self._slowest() if self._overdue() > 2 * SILENT_SECONDS else None
        return self._slowest() if self._overdue() > 0 or any(status.overdue for status in others) else None

    def _overdue(self) -> float:
        """Seconds past the deadline; negative before it."""
        return self._clock - self._progressed_at - self._current.deadline

    def _silent(self, peer: int, seconds: float) -> bool:
        return self._clock - self._heard[peer][1] > seconds

    def _absent(self, seconds: float) -> str | None:
        if missing := [peer for peer in self._peers if peer not in self._heard]:
            return (
                f"{name_processes(missing)} never joined. Look at the output there, and at --out, which all must share."
            )
        silent = [peer for peer in self._peers if self._silent(peer, seconds)]
        lines = [
            f"process {peer} is behind: {self._heard[peer][0]}, and silent (killed, stopped or cut off)"
            for peer in silent
        ]
        return "; ".join(lines) + "." if lines else None

    def _slowest(self) -> str:
        statuses = {self._index: self._status(None)} | {peer: status for peer, (status, _) in self._heard.items()}
        passed = next((status for status in statuses.values() if status.overdue), self._current).deadline
        origin = "" if passed == self._timeout else f", which is {self._timeout:g} s"
        deadline = f"The deadline of {passed:g} s has passed (from mesh.timeout_seconds{origin})."
        least = min(status.position for status in statuses.values())
        behind = sorted(index for index, status in statuses.items() if status.position == least)
        if len(behind) == len(statuses) > 1:
            return f"all processes are stuck together, and none is behind: {statuses[behind[0]]}. {deadline}"
        return f"{name_processes(behind)} {'are' if behind[1:] else 'is'} behind: {statuses[behind[0]]}. {deadline}"

    def _status(self, verdict: str | None) -> Status:
        return replace(
            self._current,
            progress=self._progress,
            overdue=self._overdue() > 0,
            failed=self._failed,
            address=self._address,
            beat=uuid.uuid4().hex,
            verdict=verdict,
        )

    def _write(self, verdict: str | None) -> None:
        if self._peers:
            # If the disk is full, the others will report our silence.
            with contextlib.suppress(OSError):
                draft = self._folder / f"{self._index}.next"
                draft.write_text(json.dumps(asdict(self._status(verdict))))
                draft.replace(self._folder / str(self._index))

    def _read(self, peer: int) -> Status | None:
        try:
            return Status(**json.loads((self._folder / str(peer)).read_text()))
        except (OSError, ValueError, TypeError):
            return None
