"""Stopping a run that is a part of somebody's program: it saves first, and then the program gets the exception."""

import signal
from contextlib import AbstractContextManager

from codec.training.recorder import OnLog
from parallel.runtime.signals import StopRequest, stop_requests


class Interruption:
    """Holds back Ctrl-C, SIGTERM and an exception of `on_log` until the run has saved its step."""

    def __init__(self) -> None:
        self._request = StopRequest()
        self._error: BaseException | None = None

    def stop_requests(self) -> AbstractContextManager[StopRequest]:
        """A second Ctrl-C raises KeyboardInterrupt at once. It must not end the process, as it does for a command."""
        return stop_requests(self._request, signal.default_int_handler)

    def guard(self, on_log: OnLog) -> OnLog:
        """`on_log`, whose exception asks the run to stop. It is not called again after that."""

        def guarded(step: int, metrics: dict[str, float]) -> None:
            if self._error is not None:
                return
            try:
                on_log(step, metrics)
            except BaseException as error:
                self._error = error
                # A step tells the other processes of a stop by a signal's number.
                self._request.signal = self._request.signal or signal.SIGINT

        return guarded

    def pass_on(self, stopped_by: int) -> None:
        """Raise what was held back, if anything. `stopped_by` is the signal that the loop returned, or 0."""
        # The loop finishes in spite of a signal during its last step, but the program must still hear of it.
        received = self._request.signal or stopped_by
        if received == signal.SIGTERM:
            if self._request.signal:
                signal.raise_signal(signal.SIGTERM)  # The program's own handler is in place again.
            raise SystemExit(128 + signal.SIGTERM)
        if self._error is not None:
            raise self._error
        if received:
            raise KeyboardInterrupt
