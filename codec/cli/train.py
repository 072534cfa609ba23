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
    if init:
        from codec.training import finetune

        config, start = finetune.configure(init, preset, name, overrides, flags)
    elif preset:
        raise CodecError(f"--preset describes the model given with --init. To train a preset: codec train {preset}")
    else:
        config, start = resolve(name or "demo", overrides, flags), None

    from codec.cli import runtime
    from codec.training import dry_run as plans
    from codec.training import loop, run_folder
    from parallel import ParallelError, cluster

    runtime.cache_compilations()
    runtime.allow_slow_collectives()
    default = f"{Path(init).stem}-finetuned" if init else Path(name or "demo").stem
    try:
        if dry_run:
            return plans.report(config, print)
        others = cluster.detect(coordinator, num_processes, process_id)
        if signal := loop.train(config, run_folder.locate(out or f"runs/{default}"), start, others):
            raise typer.Exit(128 + signal)
    except ParallelError as error:
        raise CodecError(str(error)) from None
