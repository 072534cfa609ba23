"""Telling the user what a run is busy with, whenever one piece of work takes long."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from parallel.runtime.job import Job

_LINE_SECONDS = 20.0
PREPARING_CLIPS = "preparing the clips"
"""This phase says for itself how far it is."""


@contextmanager
def reported(job: Job, say: Callable[[str], None]) -> Iterator[None]:
    """Within the block, a phase of the job that goes on for long gets a line now and then."""
    ended = threading.Event()

    def watch() -> None:
        status, since, lines = job.status, time.monotonic(), 0
        while not ended.wait(_LINE_SECONDS / 20):
            seconds = time.monotonic() - since
            if job.status.position != status.position:
                status, since, lines = job.status, time.monotonic(), 0
            elif seconds >= (lines + 1) * _LINE_SECONDS and status.phase != PREPARING_CLIPS:
                lines += 1
                say(f"Still {status.phase} ({seconds:.0f} s so far).")

    thread = threading.Thread(target=watch, name="waiting", daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
