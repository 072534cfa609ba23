"""Standard input and output for commands that pass bytes on as soon as they come."""

import fcntl
import os
import select
import signal
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType

from codec.errors import CodecError

_PIPE_BYTES = 1 << 20
"""What Linux lets any user ask for. It holds 21 s of mono audio at 24 kHz."""
_BACKLOG_BYTES = 2 * _PIPE_BYTES


class _Stopped(Exception):
    """A signal came while there was nothing to read."""


class Pipes:
    def __init__(self, reads: str, writes: str) -> None:
        """`reads` and `writes` name the content, for messages."""
        if sys.stdin is None or sys.stdin.isatty():
            raise CodecError(
                f"Standard input is a terminal, or closed. Pipe {reads} into it, or redirect a file with <."
            )
        if sys.stdout is None or sys.stdout.isatty():
            raise CodecError(
                f"Standard output is a terminal, or closed. Pipe the {writes} on, or redirect them with >."
            )
        self._input, self._output = sys.stdin.fileno(), sys.stdout.fileno()
        self.is_file = stat.S_ISREG(os.fstat(self._input).st_mode)
        if self.is_file and os.path.sameopenfile(self._input, self._output):
            raise CodecError("Standard input and standard output are the same file. Write to another one.")
        # A recorder loses audio if the pipe fills while the model loads.
        with suppress(AttributeError, OSError):
            fcntl.fcntl(self._input, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        self._signal: int | None = None
        self._waiting = False

    @property
    def interrupted(self) -> bool:
        return self._signal is not None

    def backlog(self) -> bytes:
        """What has arrived so far."""
        arrived = bytearray()
        while len(arrived) < _BACKLOG_BYTES and select.select([self._input], [], [], 0)[0]:
            if not (data := os.read(self._input, _PIPE_BYTES)):
                break
            arrived += data
        return bytes(arrived)

    def chunks(self, size: int) -> Iterator[bytes]:
        """Whatever has arrived, up to `size` bytes at a time, until the input ends or a signal comes."""
        while self._wait() and (data := os.read(self._input, size)):
            yield data

    def write(self, data: bytes) -> None:
        while data:
            select.select([], [self._output], [])  # Another program may have made the output non-blocking.
            data = data[os.write(self._output, data) :]

    @contextmanager
    def ending_cleanly(self) -> Iterator[None]:
        """Inside, Ctrl-C and SIGTERM end the input, and a second signal or a closed output ends the command at once.

        The exit status is then the one that a shell gives for that signal.
        """
        before = {number: signal.signal(number, self._on_signal) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield
        except BrokenPipeError:
            self._signal = self._signal or signal.SIGPIPE
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
        if self._signal:
            sys.exit(128 + self._signal)

    def _wait(self) -> bool:
        """Whether there is something to read, and no signal has come."""
        try:
            self._waiting = True
            if not self._signal:
                select.select([self._input], [], [])
            self._waiting = False
        except _Stopped:
            self._waiting = False
        return not self._signal

    def _on_signal(self, number: int, _: FrameType | None) -> None:
        if self._signal:
            sys.exit(128 + number)
        self._signal = number
        if self._waiting:
            raise _Stopped
