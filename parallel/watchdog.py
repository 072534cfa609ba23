"""A thread that ends a job which has stopped moving, and says which process is to blame.

Processes tell each other where they are through files. JAX notices only dead processes, not stuck ones, and its own
store stops answering when process 0 does.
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

from parallel.host import name_processes

BEAT_SECONDS = 0.5
SILENT_SECONDS = 4
"""Once something is wrong, a process whose beat is older than this is taken for dead or stopped."""
MAX_SILENT_SECONDS = 60
"""Silence alone ends the job after this, or after the deadline if that is shorter. File systems stall at times."""


@dataclass(frozen=True)
class Status:
    phase: str
    step: int | None = None
    position: int = 0
    """How many phases it has entered. All processes go through the same ones."""
    progress: int = 0
    """Rises while a phase of unknown length gets further."""
    beat: str = ""
    verdict: str | None = None
    """Why the job is ending."""

    def __str__(self) -> str:
        return self.phase if self.step is None else f"step {self.step}, {self.phase}"


class Watchdog:
    def __init__(self, folder: Path, index: int, count: int, timeout_seconds: float) -> None:
        self._folder, self._index, self._timeout = folder, index, timeout_seconds
        self._peers = [peer for peer in range(count) if peer != index]
        # Counted in beats, so that a job which is suspended as a whole does not wake up overdue.
        self._clock = 0.0
        self._current = Status("joining the other processes"), timeout_seconds
        self._progress, self._progressed_at = 0, 0.0
        self._heard: dict[int, tuple[Status, float]] = {}
        self._ending, self._stopped = threading.Lock(), threading.Event()
        if self._peers:
            folder.mkdir(parents=True, exist_ok=True)
        self._stale = {peer: self._read(peer) for peer in self._peers}
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)
        self._thread.start()

    def enter(self, phase: str, step: int | None, seconds: float) -> None:
        """This process now does `phase`, which may take `seconds`."""
        self._progressed_at = self._clock
        self._current = Status(phase, step, self._current[0].position + 1), seconds

    def progress(self) -> None:
        """The phase has got further, so its deadline starts again, here and for the processes that wait for it."""
        self._progress, self._progressed_at = self._progress + 1, self._clock

    def unseen(self, seconds: float) -> list[int]:
        """The processes whose beats do not show in the folder within `seconds`."""
        deadline = time.monotonic() + seconds
        while (missing := [peer for peer in self._peers if peer not in self._heard]) and time.monotonic() < deadline:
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
        time.sleep(SILENT_SECONDS + 3 * BEAT_SECONDS)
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
        for _ in range(int(SILENT_SECONDS / BEAT_SECONDS)):
            statuses = [
                self._read(peer)
                for peer in self._peers
                if peer in self._heard and not self._silent(peer, SILENT_SECONDS)
            ]
            if all(status is None or status.verdict for status in statuses):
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
                status = self._read(peer)
                if status not in (None, self._stale[peer], self._heard.get(peer, (None,))[0]) and status:
                    further = peer in self._heard and status.progress != self._heard[peer][0].progress
                    if further and status.position < self._current[0].position:
                        self._progressed_at = self._clock
                    self._heard[peer] = status, self._clock
            for status, _ in self._heard.values():
                if status.verdict:
                    self.end(status.verdict, stacks=" is behind" in status.verdict)
            gone = any(self._silent(peer, min(self._timeout, MAX_SILENT_SECONDS)) for peer in self._heard)
            if gone or self._clock - self._progressed_at > self._current[1]:
                self.end(self._absent(min(SILENT_SECONDS, self._timeout)) or self._slowest(), stacks=True)
            self._stopped.wait(BEAT_SECONDS)
            now = time.monotonic()
            self._clock, last = self._clock + min(now - last, 4 * BEAT_SECONDS), now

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
        statuses = {self._index: self._current[0]} | {peer: status for peer, (status, _) in self._heard.items()}
        least = min(status.position for status in statuses.values())
        behind = sorted(index for index, status in statuses.items() if status.position == least)
        verb = "are" if behind[1:] else "is"
        deadline = f"The deadline is {self._timeout:g} s (mesh.timeout_seconds)."
        return f"{name_processes(behind)} {verb} behind: {statuses[behind[0]]}. {deadline}"

    def _write(self, verdict: str | None) -> None:
        if self._peers:
            # If the disk is full, the others will report our silence.
            with contextlib.suppress(OSError):
                draft = self._folder / f"{self._index}.next"
                status = replace(self._current[0], progress=self._progress, beat=uuid.uuid4().hex, verdict=verdict)
                draft.write_text(json.dumps(asdict(status)))
                draft.replace(self._folder / str(self._index))

    def _read(self, peer: int) -> Status | None:
        try:
            return Status(**json.loads((self._folder / str(peer)).read_text()))
        except (OSError, ValueError, TypeError):
            return None
