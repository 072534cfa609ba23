"""One side of one case, in a process of its own, so that its peak memory is its own."""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

Call = Callable[[], Any]
"""Does the work once, and returns when it is complete, with a few numbers that the other side should also get."""


def serve(cases: dict[str, Callable[..., Call]], device_bytes: Callable[[], int | None]) -> None:
    """The arguments are a folder, a case and its settings. Each line of input asks for one timed call."""
    folder, name, *settings = sys.argv[1:]
    call = cases[name](Path(folder), *settings)
    print("ready", flush=True)
    for _ in sys.stdin:
        started = time.perf_counter()
        result = call()
        seconds = time.perf_counter() - started
        resident = 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
        answer = {"seconds": seconds, "bytes": device_bytes() or resident, "result": result.ravel()[:4000].tolist()}
        print(json.dumps(answer), flush=True)
