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
def stop_requests(request: StopRequest | None = None, second_ctrl_c: Any = signal.SIG_DFL) -> Iterator[StopRequest]:
    """Within the block the first signal only sets the request. Ctrl-C then gets its handler `second_ctrl_c`."""
    request = request or StopRequest()

    def receive(number: int, _: Any) -> None:
        request.signal = number
        signal.signal(signal.SIGINT, second_ctrl_c)

    # Only the main thread may set handlers. An ignored signal stays so, and a C handler could not be put back.
    stopping = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    handled = [number for number in stopping if signal.getsignal(number) not in (signal.SIG_IGN, None)]
    previous = {number: signal.signal(number, receive) for number in handled}
    try:
        yield request
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
