"""`codec train`."""

import os
from functools import partial
from typing import Annotated

import typer

from codec.cli.options import Coordinator, NumProcesses, Preset, ProcessId, Valid
from codec.errors import CodecError


def train(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[CONFIG] [key=value]...",
            help="A preset (default: demo), a YAML file or a run to resume, then overrides.",
        ),
    ] = None,
    data: Annotated[
        list[str] | None, typer.Option(metavar="SOURCE", help="Audio to train on; may be repeated.")
    ] = None,
    valid: Valid = None,
    out: Annotated[str | None, typer.Option(metavar="RUN", help="The run's folder (default: runs/CONFIG).")] = None,
    init: Annotated[str | None, typer.Option(metavar="MODEL", help="Fine-tune this model.")] = None,
    preset: Preset = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the plan and its memory; do not train.")] = False,
    tpu: Annotated[
        str | None, typer.Option(metavar="TOPOLOGY", help="With --dry-run: compile for this TPU, such as v5e:2x4.")
    ] = None,
    profile: Annotated[
        bool, typer.Option("--profile", help="Write a JAX trace of five steps for TensorBoard.")
    ] = False,
    coordinator: Coordinator = None,
    num_processes: NumProcesses = None,
    process_id: ProcessId = None,
) -> None:
    """Train a codec on every device. The same command again resumes."""
    overrides = list(arguments or [])
    starts_with_recipe = overrides and ("=" not in overrides[0] or os.path.exists(overrides[0]))
    recipe = overrides.pop(0) if starts_with_recipe else None
    if preset and not init:
        raise CodecError(f"--preset describes the model given with --init. To train a preset: codec train {preset}")
    if tpu and not dry_run:
        raise CodecError("--tpu goes with --dry-run. Training uses the devices that JAX finds, a TPU's included.")

    from codec.cli import launch, runtime
    from codec.training import api, loop
    from codec.training import dry_run as plans
    from codec.training.display import Display
    from codec.training.request import Request

    if tpu:
        runtime.use_only_the_cpu()
    flags = {key: value for key, value in (("sources", data), ("valid", valid)) if value}
    request = Request(recipe, overrides, flags, init, preset)
    run = request.run(out)
    if dry_run:
        with launch.job(run.path, request.timeout_seconds(run), flags=None):
            task, _ = request.task(run)
            return plans.report(task, Display(), tpu)
    start_job = partial(launch.job, flags=(coordinator, num_processes, process_id))
    signal = api.train_run(request, run, start_job, loop.Options(profile=profile))
    raise typer.Exit(128 + signal if signal else 0)
