"""`codec train-lm`."""

from typing import Annotated

import typer

from codec.cli.options import Coordinator, NumProcesses, Preset, ProcessId, Source, Valid


def train_lm(
    source: Source,
    model: Annotated[str, typer.Option("--model", "-m", metavar="MODEL", help="The codec whose codes it learns.")],
    overrides: Annotated[list[str] | None, typer.Argument(metavar="[key=value]...")] = None,
    data: Annotated[list[str] | None, typer.Option(metavar="SOURCE", help="More audio; may be repeated.")] = None,
    valid: Valid = None,
    out: Annotated[str | None, typer.Option(metavar="RUN", help="The run's folder (default: MODEL/lm).")] = None,
    preset: Preset = None,
    coordinator: Coordinator = None,
    num_processes: NumProcesses = None,
    process_id: ProcessId = None,
) -> None:
    """Train the language model that `compress --lm` uses. The same command again resumes."""
    from codec.cli import launch
    from codec.config import resolve
    from codec.runs import folder
    from codec.training import loop
    from codec.training.language import request

    overrides = overrides or []
    timeout = resolve("demo", [item for item in overrides if item.startswith("mesh.")]).mesh.timeout_seconds
    flags = {"sources": [source, *(data or [])]} | ({"valid": valid} if valid else {})
    shared_folder = folder.for_training(out or str(request.default_folder(model)))
    with launch.job(shared_folder.path, timeout, (coordinator, num_processes, process_id)) as job:
        task, run, command = request.task(model, preset, overrides, flags, shared_folder, own_folder=not out)
        signal = loop.train(job, task, run, command, loop.Options())
    raise typer.Exit(128 + signal if signal else 0)
