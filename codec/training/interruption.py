"""Stopping a run that is a part of somebody's program: it saves first, and then the program gets the exception."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from codec.training.recorder import OnLog
from parallel.runtime.signals import StopRequest


class Interruption:
    """Holds back Ctrl-C, SIGTERM and an exception of `on_log` until the run has saved its step."""

    def __init__(self) -> None:
        self._request = StopRequest()
        self._error: BaseException | None = None

    @contextmanager
    def stop_requests(self) -> Iterator[StopRequest]:
        """A second Ctrl-C raises KeyboardInterrupt at once. It must not end the process, as it does for a command."""

        def receive(number: int, _: Any) -> None:
            if self._request.signal and number == signal.SIGINT:
                raise KeyboardInterrupt
            self._request.signal = number

        previous = {number: signal.signal(number, receive) for number in _signals_to_handle()}
        try:
            yield self._request
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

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


def _signals_to_handle() -> list[int]:
    """Only the main thread may set handlers. An ignored signal stays so, and a C handler could not be put back."""
    if threading.current_thread() is not threading.main_thread():
        return []
    stopping = (signal.SIGINT, signal.SIGTERM)
    return [number for number in stopping if signal.getsignal(number) not in (signal.SIG_IGN, None)]
