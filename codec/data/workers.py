"""Worker processes that draw clips for the training process.

They are plain subprocesses that run `serve`. Those of `multiprocessing`, and so Grain's, would run the user's script
again, outlive a kill of their parent, and leave files in /dev/shm.
"""

import os
import signal
import socket
import subprocess
import sys
import threading
import traceback
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from queue import SimpleQueue
from typing import NamedTuple

import numpy as np

from codec.audio import damage
from codec.data import recording_table
from codec.data.corpus import Recording
from codec.data.drawing import ClipSettings, Drawer
from codec.data.unreadable import Unreadable
from codec.errors import CodecError

_PROGRAM = "import sys; from codec.data.workers import serve; serve(*map(int, sys.argv[1:]))"
_EXIT_SECONDS = 5
"""How long a worker may take to exit after its socket has closed."""
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


class _Reply(NamedTuple):
    """What a worker met while it drew clips. Their samples follow, unless there is an error."""

    failures: list[tuple[int, str]]
    """The number of each recording that could not be read, and the reason."""
    damage: list[list[str]]
    error: Exception | None


class _Channel:
    """One end of a socket that carries pickled messages and bare samples."""

    def __init__(self, end: socket.socket) -> None:
        end.setblocking(True)  # A program may have set a default timeout.
        self._socket = end
        self.messages = Connection(os.dup(end.fileno()))

    def send_samples(self, clips: np.ndarray) -> None:
        self._socket.sendall(np.ascontiguousarray(clips, np.float32).data)

    def receive_samples(self, clips: np.ndarray) -> None:
        missing = clips.data.cast("B")
        while missing:
            # With this flag one call takes them all, so the thread does not queue for the GIL again and again.
            if not (count := self._socket.recv_into(missing, 0, socket.MSG_WAITALL)):
                raise EOFError
            missing = missing[count:]

    def close(self) -> None:
        self.messages.close()
        self._socket.close()


def serve(socket_descriptor: int, table_descriptor: int) -> None:
    """A worker's program: draw the clips that the training process asks for, for as long as that process lives."""
    threading.Thread(target=_exit_with_the_parent, daemon=True).start()
    channel = _Channel(socket.socket(fileno=socket_descriptor))
    table = recording_table.RecordingTable(table_descriptor)
    try:
        settings = channel.messages.recv()
        while True:
            _answer(channel, table, settings, *channel.messages.recv())
    except (EOFError, ConnectionError):
        os._exit(0)


def _exit_with_the_parent() -> None:
    """The worker's input closes however its parent ends. This ends it also in the middle of a read that hangs."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


def _answer(
    channel: _Channel, table: recording_table.RecordingTable, settings: ClipSettings, step: int, examples: Sequence[int]
) -> None:
    failures: list[tuple[int, str]] = []
    drawer = Drawer(table, table.ends, settings, lambda number, reason: failures.append((number, reason)))
    error: Exception | None = None
    with damage.collected() as reports:
        try:
            clips = drawer.batch(step, examples)
        except CodecError as refusal:
            error = refusal
        except Exception:  # Not every exception can be pickled, and none takes its traceback along.
            error = RuntimeError(f"A worker process failed while it drew clips.\n{traceback.format_exc()}")
    channel.messages.send(_Reply(failures, reports, error))
    if error is None:
        channel.send_samples(clips)


class _Worker:
    """The training process's side of one worker."""

    def __init__(self, table_descriptor: int, settings: ClipSettings) -> None:
        ours, theirs = socket.socketpair()
        self._channel = _Channel(ours)
        self._channel.messages.send(settings)
        self._in_use = threading.Lock()
        descriptors = theirs.fileno(), table_descriptor
        # A program may have added to its path, or have left the folder in which it found this package.
        path = os.pathsep.join([*map(str, sys.path), str(Path(__file__).parents[2])])
        with theirs, _stop_signals_blocked():
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _PROGRAM, *map(str, descriptors)],
                stdin=subprocess.PIPE,
                pass_fds=descriptors,
                env=os.environ | _ONE_THREAD | {"PYTHONPATH": path},
            )

    def fill(self, clips: np.ndarray, step: int, examples: Sequence[int]) -> _Reply:
        with self._in_use:
            try:
                self._channel.messages.send((step, examples))
                reply: _Reply = self._channel.messages.recv()
                if reply.error is None:
                    self._channel.receive_samples(clips)
                return reply
            except (EOFError, OSError):
                raise CodecError(self._how_it_ended()) from None

    def close(self) -> None:
        with self._process:
            self._process.kill()
        with self._in_use:
            self._channel.close()

    def _how_it_ended(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_SECONDS)
        self._process.kill()
        status = self._process.wait()
        if status == -signal.SIGKILL:
            cause = "was killed, as happens when memory runs out. If so, lower data.workers"
        elif status < 0:
            cause = f"crashed ({signal.strsignal(-status)}), perhaps on a damaged audio file"
        else:
            cause = f"ended with status {status}. With data.workers=0 the training process reads them itself"
        return f"A worker process that reads clips {cause}. The same command goes on from the last checkpoint."


@contextmanager
def _stop_signals_blocked() -> Iterator[None]:
    """A process that is started within this never hears Ctrl-C or SIGTERM.

    Terminals and SLURM send them to every process of a job, and a run needs a few more batches before it can save.
    """
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class Workers:
    """Gives each task to a worker that is idle. As many threads as there are workers may call it at once."""

    def __init__(self, workers: Sequence[_Worker], unreadable: Unreadable) -> None:
        self._unreadable = unreadable
        self._idle: SimpleQueue[_Worker] = SimpleQueue()
        for worker in workers:
            self._idle.put(worker)

    def fill(self, clips: np.ndarray, step: int, examples: Sequence[int]) -> None:
        """Fill `clips` with those of a step that have these indices in its global batch."""
        worker = self._idle.get()
        try:
            reply = worker.fill(clips, step, examples)
        finally:
            self._idle.put(worker)
        for name, message in reply.damage:
            damage.report(name, message)
        for number, reason in reply.failures:
            self._unreadable.add(number, reason)
        if reply.error:
            raise reply.error


@contextmanager
def started(
    count: int, recordings: Sequence[Recording], ends: np.ndarray, settings: ClipSettings, unreadable: Unreadable
) -> Iterator[Workers]:
    """`count` workers, which are ended with the block. Recordings that they cannot read are added to `unreadable`."""
    if os.name != "posix":
        raise CodecError(f"data.workers={count} needs Linux or macOS. Set data.workers=0, or use WSL.")
    with ExitStack() as cleanup:
        with recording_table.written(recordings, ends) as table:
            workers = [cleanup.enter_context(closing(_Worker(table, settings))) for _ in range(count)]
        yield Workers(workers, unreadable)
