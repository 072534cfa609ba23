"""Keeping the libraries that training uses from changing the program that calls `codec.train`."""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

_SET_BY_TENSORBOARDX = "CRC32C_SW_MODE"


@contextmanager
def contained() -> Iterator[None]:
    """Within the block Orbax and tensorboardX can be imported and used, and leave logging and the environment alone.

    Orbax logs through Abseil, which calls `logging.basicConfig` if the root logger has no handler. The program's own
    later call would then do nothing. So the handler that Python uses when there is none is installed meanwhile.
    """
    with ExitStack() as cleanup:
        if not logging.root.handlers and logging.lastResort:
            logging.root.addHandler(logging.lastResort)
            cleanup.callback(logging.root.removeHandler, logging.lastResort)
        if _SET_BY_TENSORBOARDX not in os.environ:
            cleanup.callback(os.environ.pop, _SET_BY_TENSORBOARDX, None)
        yield
