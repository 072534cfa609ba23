"""Worker processes that draw clips for the training process.

They are plain subprocesses that run `serve`. Those of `multiprocessing`, and so Grain's, would run the user's script
again, outlive a kill of their parent, and leave files in /dev/shm.
"""

import mmap
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from queue import SimpleQueue
from tempfile import TemporaryFile
from typing import Any

import numpy as np

from codec.audio import damage
from codec.data.drawing import ClipSettings, Drawer
from codec.data.recording_table import RecordingTable, write_table
from codec.errors import CodecError

_PROGRAM = "import sys; from codec.data.workers import serve; serve(*map(int, sys.argv[1:]))"
_EXIT_SECONDS = 5
"""How long a worker may take to exit after its socket has closed."""
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


@contextmanager
def started(count: int, drawer: Drawer) -> Iterator[Callable[[int, Sequence[int]], np.ndarray]]:
    """Gives a function that has one of `count` workers do `drawer.batch`. As many threads may call it at once."""
    if os.name != "posix":
        raise CodecError(f"data.workers={count} needs Linux or macOS. Set data.workers=0, or use WSL.")
    idle: SimpleQueue[_Worker] = SimpleQueue()

    def batch(step: int, examples: Sequence[int]) -> np.ndarray:
        worker = idle.get()
        try:
            result, failures, reports = worker.ask((step, examples))
        finally:
            idle.put(worker)
        for name, message in reports:
            damage.report(name, message)
        for number, reason in failures:
            drawer.on_failure(number, reason)
        if isinstance(result, Exception):
            raise result
        return result

    with ExitStack() as cleanup:
        # The workers map these files, which have no names, and so go with the last process that has them open.
        with TemporaryFile() as table, TemporaryFile() as ends:
            write_table(table, drawer.recordings)
            ends.write(drawer.ends.astype(np.float64).tobytes())
            table.flush()
            ends.flush()
            for _ in range(count):
                idle.put(cleanup.enter_context(closing(_Worker(drawer.settings, table.fileno(), ends.fileno()))))
        yield batch


class _Worker:
    """The training process's side of one worker."""

    def __init__(self, settings: ClipSettings, *files: int) -> None:
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(True)  # A program may have set a default timeout.
        _send(self._socket, settings)
        self._in_use = threading.Lock()
        descriptors = theirs.fileno(), *files
        # A program may have added to its path, or have left the folder in which it found this package.
        path = os.pathsep.join([*map(str, sys.path), str(Path(__file__).parents[2])])
        # Terminals and SLURM send these to every process of a job, and a run needs a few more batches before it can
        # save. A process that starts with them blocked never hears them.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _PROGRAM, *map(str, descriptors)],
                stdin=subprocess.PIPE,
                pass_fds=descriptors,
                env=os.environ | _ONE_THREAD | {"PYTHONPATH": path},
            )
        finally:
            theirs.close()
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def ask(self, task: object) -> Any:
        with self._in_use, suppress(EOFError, OSError):
            _send(self._socket, task)
            return _receive(self._socket)
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_SECONDS)
        self._process.kill()
        if (status := self._process.wait()) == -signal.SIGKILL:
            cause = "was killed, as happens when memory runs out. If so, lower data.workers"
        elif status < 0:
            cause = f"crashed ({signal.strsignal(-status)}), perhaps on a damaged audio file"
        else:
            cause = f"ended with status {status}. With data.workers=0 the training process reads them itself"
        raise CodecError(
            f"A worker process that reads clips {cause}. The same command goes on from the last checkpoint."
        )

    def close(self) -> None:
        with self._process:
            self._process.kill()
        with self._in_use:
            self._socket.close()


def serve(socket_descriptor: int, *files: int) -> None:
    """A worker's program. It answers each task with the clips or an error, what failed, and the damage that it met."""
    threading.Thread(target=_exit_with_the_parent, daemon=True).start()
    parent = socket.socket(fileno=socket_descriptor)
    parent.setblocking(True)
    table, ends = (mmap.mmap(file, 0, access=mmap.ACCESS_READ) for file in files)
    failures: list[tuple[int, str]] = []
    with suppress(EOFError, ConnectionError):
        drawer = Drawer(RecordingTable(table), np.frombuffer(ends), _receive(parent), lambda *of: failures.append(of))
        while True:
            step, examples = _receive(parent)
            with damage.collected() as reports:
                try:
                    result: Any = drawer.batch(step, examples)
                except CodecError as error:
                    result = error
                except Exception:  # Not every exception can be pickled, and none takes its traceback along.
                    result = RuntimeError(f"A worker process failed while it drew clips.\n{traceback.format_exc()}")
            _send(parent, (result, failures, reports))
            failures.clear()
    os._exit(0)


def _exit_with_the_parent() -> None:
    """The worker's input closes however its parent ends. This ends it also in the middle of a read that hangs."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


def _send(end: socket.socket, message: object) -> None:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    end.sendall(len(data).to_bytes(8) + data)


def _receive(end: socket.socket) -> Any:
    def exactly(size: int) -> bytes:
        # With this flag one call mostly takes it all, so the thread does not queue for the GIL again and again.
        if not (data := end.recv(size, socket.MSG_WAITALL)):
            raise EOFError
        return data if len(data) == size else data + exactly(size - len(data))

    return pickle.loads(exactly(int.from_bytes(exactly(8))))
