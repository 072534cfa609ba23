"""The time and the peak memory of a command."""

import json
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import Any

# A child's peak starts at its parent's, so a small process stands between us and the command.
_BETWEEN = """
import json, resource, subprocess, sys, time
started = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
print(json.dumps({"seconds": time.perf_counter() - started, "bytes": 1024 * peak}))
"""


def measure(command: Sequence[Any], environment: Mapping[str, str] | None = None) -> dict[str, float]:
    return json.loads(subprocess.check_output([sys.executable, "-c", _BETWEEN, *map(str, command)], env=environment))
