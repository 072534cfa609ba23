"""`codec train`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from codec.cli.options import Preset
from codec.errors import CodecError


def train(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[CONFIG] [key=value]...", help="A preset (default: demo) or a YAML file, then overrides."
        ),
    ] = None,
    data: Annotated[
        list[str] | None, typer.Option(metavar="SOURCE", help="Audio to train on; may be repeated.")
    ] = None,
    valid: Annotated[str | None, typer.Option(metavar="SOURCE", help="Audio to validate on.")] = None,
    out: Annotated[str | None, typer.Option(metavar="RUN", help="The run's folder (default: runs/CONFIG).")] = None,
    init: Annotated[str | None, typer.Option(metavar="MODEL", help="Fine-tune this model.")] = None,
    preset: Preset = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the plan and its memory; do not train.")] = False,
    coordinator: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Where process 0 listens.")] = None,
    num_processes: Annotated[int | None, typer.Option(metavar="N", help="How many processes train together.")] = None,
    process_id: Annotated[int | None, typer.Option(metavar="I", help="This one's index, from 0.")] = None,
) -> None:
    """Train a codec on every device. The same command again resumes."""
    from codec.config import resolve

    overrides = list(arguments or [])
    name = overrides.pop(0) if overrides and ("=" not in overrides[0] or Path(overrides[0]).is_file()) else None
    flags: dict[str, Any] = {"data": {key: value for key, value in (("sources", data), ("valid", valid)) if value}}
    if preset and not init:
        raise CodecError(f"--preset describes the model given with --init. To train a preset: codec train {preset}")
    # Reading a model starts JAX, which has to wait until the processes have joined. Till then only the mesh matters.
    config = resolve(name or "demo", [item for item in overrides if not init or item.startswith("mesh.")], flags)

    from codec.cli import runtime
    from codec.training import dry_run as plans
    from codec.training import finetune, loop, run_folder
    from parallel import ParallelError, cluster
    from parallel.job import running

    runtime.cache_compilations()
    runtime.keep_freed_memory()
    runtime.allow_slow_collectives()
    default = f"{Path(init).stem}-finetuned" if init else Path(name or "demo").stem
    try:
        others = None if dry_run else cluster.detect(coordinator, num_processes, process_id)
        folder, start = run_folder.locate(out or f"runs/{default}"), None
        with running(others, folder, config.mesh.timeout_seconds, explained=(CodecError, OSError)) as job:
            job.doing("reading the model and planning", long=True)
            if init:
                config, start = finetune.configure(init, preset, name, overrides, flags)
            if dry_run:
                return plans.report(config, print)
            signal = loop.train(job, config, folder, start)
    except ParallelError as error:
        raise CodecError(str(error)) from None
    raise typer.Exit(128 + signal if signal else 0)
