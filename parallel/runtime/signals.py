"""Turning Ctrl-C and SIGTERM into a request to stop at the next step."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class StopRequest:
    """Whether a signal has asked the process to stop."""

    signal: int = 0
    """The signal that was received, or 0."""


@contextmanager
def stop_requests() -> Iterator[StopRequest]:
    """Within the block the first signal only sets the request. A second Ctrl-C ends the process at once."""
    request = StopRequest()

    def receive(number: int, _: Any) -> None:
        request.signal = number
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    handled = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, receive) for number in handled}
    try:
        yield request
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
