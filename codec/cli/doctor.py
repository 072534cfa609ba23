"""`codec doctor`."""

from contextlib import suppress
from typing import Annotated

import typer

from codec.cli.options import Coordinator, NumProcesses, ProcessId

_TIMEOUT_SECONDS = 300


def doctor(
    out: Annotated[
        str, typer.Option(metavar="FOLDER", help="A folder on the file system that your runs will be on.")
    ] = "runs",
    coordinator: Coordinator = None,
    num_processes: NumProcesses = None,
    process_id: ProcessId = None,
) -> None:
    """Check the hardware, the cluster and the run folder. Launch it as you would launch training."""
    from codec.cli import launch
    from codec.doctor import report
    from codec.runs import folder

    place = folder.local_path(out)
    existed = place.exists()
    with launch.job(place, _TIMEOUT_SECONDS, (coordinator, num_processes, process_id)) as job:
        healthy = report.run(job, place)
    if not existed:
        with suppress(OSError):
            place.rmdir()
    raise typer.Exit(0 if healthy else 1)
