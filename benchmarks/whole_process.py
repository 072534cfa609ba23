"""The time and the peak memory of a command."""

import json
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import Any, BinaryIO

# A child's peak starts at its parent's, so a small process stands between us and the command.
_BETWEEN = """
import json, resource, subprocess, sys, time
started = time.perf_counter()
status = subprocess.run(sys.argv[2:], stdout=subprocess.DEVNULL).returncode
assert status == int(sys.argv[1]), f"the command ended with {status}"
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
found = {"seconds": time.perf_counter() - started, "cpu_seconds": usage.ru_utime + usage.ru_stime}
print(json.dumps(found | {"bytes": 1024 * usage.ru_maxrss}))
"""


def measure(
    command: Sequence[Any], environment: Mapping[str, str] | None = None, status: int = 0, stdin: BinaryIO | None = None
) -> dict[str, float]:
    """The command must exit with `status`."""
    between = [sys.executable, "-c", _BETWEEN, str(status)]
    return json.loads(subprocess.check_output([*between, *map(str, command)], env=environment, stdin=stdin))
