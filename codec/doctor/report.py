"""Running the checks on every process, and printing what they found."""

import platform
import time
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path

from codec.doctor import cluster
from codec.doctor.numerics import Numerics
from codec.errors import CodecError
from codec.version import __version__
from parallel.runtime.host import name_processes
from parallel.runtime.job import Job

Check = Callable[[], str | None]
"""Returns what it found, or None if this process has no part. It raises a CodecError with the way out."""


def run(job: Job, folder: Path) -> bool:
    """Whether all is well. Process 0 prints the report as it goes, so that a hang shows where it is."""
    started, numerics = time.monotonic(), Numerics(job)
    _say(job, f"codec doctor, encodec-jax {__version__}, on {platform.platform()}")
    if not _check(job, "versions", partial(cluster.versions, job), together=True):
        _say(job, "The other checks were left out, since programs that differ may hang.")
        return False
    passed = [
        _check(job, "devices", cluster.devices),
        _check(job, "run folder", partial(cluster.run_folder, folder)),
        _check(job, "collective", cluster.collective, together=True),
        _check(job, "training step", numerics.step, together=True),
        _check(job, "step time", numerics.step_time, together=True),
        _check(job, "codes", numerics.codes),
        _check(job, "stream", numerics.stream),
        _check(job, "checkpoint", partial(numerics.checkpoint, folder)),
    ]
    verdict = "All checks passed" if all(passed) else f"{passed.count(False)} of the checks FAILED"
    _say(job, f"{verdict}, in {time.monotonic() - started:.0f} s.")
    return all(passed)


def _check(job: Job, name: str, check: Check, together: bool = False) -> bool:
    """In a check that the processes do `together`, a crash must end the job, since the others would wait for ever."""
    job.doing(f"checking: {name}", long=True)
    try:
        outcome = True, check()
    except CodecError as error:
        outcome = False, str(error)
    except Exception as error:
        if together and not job.alone:
            raise
        traceback.print_exc()
        outcome = False, f"{error!r}. Please report this, with the traceback above."
    outcomes: dict[tuple[bool, str], list[int]] = {}
    for process, (passed, text) in enumerate(job.exchange(outcome)):
        if text is not None:
            outcomes.setdefault((passed, text), []).append(process)
    for (passed, text), processes in outcomes.items():
        who = f"{name_processes(processes)}: " if len(outcomes) > 1 else ""
        _say(job, f"{'ok' if passed else 'FAILED':8}{name + ':':15}{who}{text}")
    return all(passed for passed, _ in outcomes)


def _say(job: Job, line: str) -> None:
    if job.leads:
        print(line, flush=True)
