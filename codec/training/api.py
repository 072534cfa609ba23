"""`codec.train`, and the part of it that the command `codec train` calls."""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from codec import loading
from codec.audio import damage
from codec.errors import CodecError, CodecWarning
from codec.inference.model import Model
from codec.losses.objective import OwnLosses
from codec.runs.folder import Run
from codec.training import arguments, loop
from codec.training.arguments import Audio, PathOrName
from codec.training.interruption import Interruption
from codec.training.recorder import OnLog
from codec.training.report import waiting
from codec.training.report.display import Display
from codec.training.request import Request
from parallel import ParallelError
from parallel.runtime import cluster, host
from parallel.runtime.job import Job, running

StartJob = Callable[[Path, float], AbstractContextManager[Job]]
"""Takes the run's folder and `mesh.timeout_seconds`."""


def train(
    recipe: PathOrName | None = None,
    *,
    data: Audio | None = None,
    valid: Audio | None = None,
    out: PathOrName | None = None,
    init: PathOrName | None = None,
    preset: PathOrName | None = None,
    overrides: Mapping[str, Any] | Sequence[str] | None = None,
    losses: OwnLosses | None = None,
    on_log: OnLog | None = None,
) -> Model:
    """Train a codec on every device, and return the run's model. The same call again resumes.

    Ctrl-C, or an exception in `on_log`, saves the present step and is then raised.

    Args:
        recipe: A preset, a YAML file, or a run to resume. The default is "demo", or with `init` the fine-tuning recipe.
        data: A source, a list of sources, or a sequence with random access of (array, sample rate) pairs. An array is
            floating point, and [channels, samples] or [samples]. A new run's default is the bundled sample.
        valid: One source, or such pairs, to validate on. By default a share of `data` is held out.
        out: The run's folder. The default is runs/RECIPE.
        init: A model to fine-tune, named as for `codec.load`.
        preset: The architecture of `init`, if that checkpoint does not state its own.
        overrides: Config keys, as in {"train.steps": 500}, {"train": {"steps": 500}} or ["train.steps=500"].
        losses: Further losses, as {name: (function, weight)}. `function(decoded, original)` takes two JAX arrays of
            [batch, samples, channels] and returns a mean over the batch, which is logged as `loss/NAME`.
        on_log: Called with the step and its metrics, as floats, for each line of metrics.jsonl. A validated
            step's scores are among them.
    """
    if on_log is not None and not callable(on_log):
        raise CodecError(f"on_log must be a function of the step and the metrics, not {type(on_log).__name__}.")
    request = arguments.request(recipe, data, valid, init, preset, overrides, losses)
    run = request.run(arguments.name_of(out, "out", "a folder"))
    interruption = Interruption()
    options = loop.Options(
        on_log=None if on_log is None else interruption.guard(on_log), stop_requests=interruption.stop_requests
    )
    interruption.pass_on(train_run(request, run, _job_of_this_program, options))
    return loading.load(run.path)


def train_run(request: Request, run: Run, start_job: StartJob, options: loop.Options) -> int:
    """Train or resume `run`. Returns the signal that stopped it early, or 0.

    A command and a program differ only in how the job starts, and in what `options` does with signals.
    """
    with damage.limited(), start_job(run.path, request.timeout_seconds(run)) as job:
        with waiting.reported(job, Display(quiet=not job.leads).say):
            task, command = request.task(run)
        return loop.train(job, task, run, command, options)


@contextmanager
def _job_of_this_program(folder: Path, timeout_seconds: float) -> Iterator[Job]:
    """The processes that the program has joined, if any. Joining them here would change JAX's settings for good."""
    try:
        if host.process_count() == 1:
            _warn_of_unjoined_processes()
            # The watchdog can end a job only by ending its process, and no other process is waiting for this one.
            timeout_seconds = math.inf
        with running(None, folder, timeout_seconds, explained=(CodecError, OSError)) as job:
            job.doing("reading the model and planning", long=True)
            yield job
    except ParallelError as error:
        raise CodecError(str(error)) from None


def _warn_of_unjoined_processes() -> None:
    if (launched := cluster.detect()) and launched.count:
        warnings.warn(
            f"This is one of {launched.count} processes of {launched.launcher}, and it trains alone. To train one run "
            "on all of them, launch the command `codec train`.",
            CodecWarning,
            stacklevel=2,
        )
