"""`codec train`."""

from pathlib import Path
from typing import Annotated, Any

import typer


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
) -> None:
    """Train a codec on every device. The same command again resumes."""
    from codec.config import resolve

    overrides = list(arguments or [])
    name = overrides.pop(0) if overrides and ("=" not in overrides[0] or Path(overrides[0]).is_file()) else "demo"
    sources: dict[str, Any] = {key: value for key, value in (("sources", data), ("valid", valid)) if value}
    config = resolve(name, overrides, {"data": sources})

    from codec.cli import runtime
    from codec.training import loop, run_folder

    runtime.cache_compilations()
    if signal := loop.train(config, run_folder.locate(out or f"runs/{Path(name).stem}")):
        raise typer.Exit(128 + signal)
