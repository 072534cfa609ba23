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
            help="A preset, a YAML file or a run to resume, then overrides. The default is demo, or with --init the "
            "recipe for fine-tuning that model.",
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
    gpu: Annotated[
        str | None, typer.Option(metavar="CARD:N", help="With --dry-run: compile for such GPUs, as h100:8 or a100:1.")
    ] = None,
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
    if (gpu or tpu) and not dry_run:
        option = "gpu" if gpu else "tpu"
        raise CodecError(f"--{option} goes with --dry-run. Training uses the GPUs or TPUs that JAX finds by itself.")
    if gpu and tpu:
        raise CodecError("A dry run compiles for one kind of device. Leave out --gpu or --tpu.")

    from codec.cli import launch, runtime
    from codec.training import api, loop
    from codec.training.layout import dry_run as plans
    from codec.training.report.display import Display
    from codec.training.request import Request
    from parallel.runtime import topology

    if gpu or tpu:
        runtime.use_only_the_cpu()
    if gpu:
        topology.compile_without_a_gpu()
    flags = {key: value for key, value in (("sources", data), ("valid", valid)) if value}
    request = Request(recipe, overrides, flags, init, preset)
    run = request.run(out)
    if dry_run:
        with launch.job(run.path, request.timeout_seconds(run), flags=None):
            target = plans.target(gpu, tpu)
            task, _ = request.task(run, target.devices[0])
            return plans.report(task, Display(), target)
    start_job = partial(launch.job, flags=(coordinator, num_processes, process_id))
    signal = api.train_run(request, run, start_job, loop.Options(profile=profile))
    raise typer.Exit(128 + signal if signal else 0)
