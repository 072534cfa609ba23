"""Work that goes on beside the steps."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

from codec.nn.kernels import platforms


class Background:
    """One job at a time, on a thread that computes on the CPU. A job's error is raised by the next call here."""

    def __init__(self, name: str) -> None:
        self._pool = ThreadPoolExecutor(1, name)
        self._job: Future[None] | None = None

    def start(self, work: Callable[..., None], *arguments: Any) -> None:
        """Start `work(*arguments)`. It first waits for the job before, so that copies of the state cannot pile up."""

        def run() -> None:
            with platforms.on_the_cpu():
                work(*arguments)

        self.wait()
        self._job = self._pool.submit(run)

    def check(self) -> None:
        """Raise the error of a job that has ended, without waiting for one that has not."""
        if self._job and self._job.done():
            self.wait()

    def wait(self) -> None:
        job, self._job = self._job, None
        if job:
            # Python hears a signal that another thread took only when the main thread wakes.
            while wait([job], timeout=0.1).not_done:
                pass
            job.result()

    def close(self) -> None:
        """Wait for the last job. Its error is not raised, since that would hide the one that is ending the run."""
        self._pool.shutdown()
