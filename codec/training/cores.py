"""How many of its machine's cores a training process takes for reading clips."""

import os
import socket
from collections import Counter
from collections.abc import Sequence
from fractions import Fraction

import jax

from parallel.runtime import host

WORKERS_A_DEVICE = 4


def default_workers(timeout_seconds: float) -> int:
    """The number of worker processes if the config gives none. Every process of a job must call this."""
    devices = jax.local_devices()
    if devices[0].platform == "cpu":
        return 0  # The steps need the cores, and are so slow that threads keep up.
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    machine = socket.gethostname()
    own = [f"{machine}:{core}" for core in allowed]
    return min(WORKERS_A_DEVICE * len(devices), _share(own, host.exchange(own, timeout_seconds)))


def _share(own: Sequence[str], everybodys: Sequence[Sequence[str]]) -> int:
    """How many cores a process has, if each of its `own` is divided among the processes that may run on it."""
    users = Counter(core for cores in everybodys for core in cores)
    return max(1, round(sum(Fraction(1, users[core]) for core in own)))
