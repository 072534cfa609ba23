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
    from codec.training import loop, run_folder

    runtime.cache_compilations()
    if dry_run:
        from codec.training.dry_run import report

        return report(config, print)
    default = f"{Path(init).stem}-finetuned" if init else Path(name or "demo").stem
    if signal := loop.train(config, run_folder.locate(out or f"runs/{default}"), start):
        raise typer.Exit(128 + signal)
