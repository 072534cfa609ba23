"""Keeping the coordinator's connections open for a while after process 0 dies.

The moment they close, JAX aborts every other process from native code, with a stack trace and without saying who died.
While a small child process holds them, process 0 is merely silent, and the watchdogs have time to name it.
"""

import contextlib
import os
import socket
import subprocess
import sys
from collections.abc import Iterator

from parallel.runtime.watchdog import MAX_SILENT_SECONDS

_LINGER_SECONDS = MAX_SILENT_SECONDS + 30


@contextlib.contextmanager
def held_open(port: int) -> Iterator[None]:
    """Within the block, let a child process hold the connections that were accepted on `port`.

    The child waits for its input to close, which happens however this process ends, and then lingers.
    """
    script = f"import sys, time; sys.stdin.read(); time.sleep({_LINGER_SECONDS})"
    with subprocess.Popen(
        [sys.executable, "-I", "-S", "-c", script],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        pass_fds=list(_accepted_on(port)),
        start_new_session=True,
    ) as child:
        try:
            yield
        finally:
            child.kill()


def _accepted_on(port: int) -> Iterator[int]:
    """Yield the file descriptors of this process's connections on `port`.

    The listening socket, which has no peer, is left out: the next job must be able to take the port.
    """
    for descriptor in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):
            connection = socket.socket(fileno=descriptor)
            try:
                if connection.getsockname()[1:2] == (port,) and connection.getpeername():
                    yield descriptor
            finally:
                connection.detach()
