"""`codec train`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from codec.cli.options import Coordinator, NumProcesses, Preset, ProcessId, Valid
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
    valid: Valid = None,
    out: Annotated[str | None, typer.Option(metavar="RUN", help="The run's folder (default: runs/CONFIG).")] = None,
    init: Annotated[str | None, typer.Option(metavar="MODEL", help="Fine-tune this model.")] = None,
    preset: Preset = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the plan and its memory; do not train.")] = False,
    tpu: Annotated[
        str | None, typer.Option(metavar="TOPOLOGY", help="With --dry-run: compile for this TPU, such as v5e:2x4.")
    ] = None,
    coordinator: Coordinator = None,
    num_processes: NumProcesses = None,
    process_id: ProcessId = None,
) -> None:
    """Train a codec on every device. The same command again resumes."""
    from codec.config import resolve

    overrides = list(arguments or [])
    name = overrides.pop(0) if overrides and ("=" not in overrides[0] or Path(overrides[0]).is_file()) else None
    flags: dict[str, Any] = {"data": {key: value for key, value in (("sources", data), ("valid", valid)) if value}}
    if preset and not init:
        raise CodecError(f"--preset describes the model given with --init. To train a preset: codec train {preset}")
    if tpu and not dry_run:
        raise CodecError("--tpu goes with --dry-run. Training uses the devices that JAX finds, a TPU's included.")
    # Until the model of --init has been read, only the mesh's keys can be checked.
    config = resolve(name or "demo", [item for item in overrides if not init or item.startswith("mesh.")], flags)

    from codec.cli import launch, runtime
    from codec.training import dry_run as plans
    from codec.training import finetune, loop
    from codec.training.codec_task import CodecTask

    if tpu:
        runtime.use_only_the_cpu()
    default = f"{Path(init).stem}-finetuned" if init else Path(name or "demo").stem
    cluster = None if dry_run else (coordinator, num_processes, process_id)
    with launch.job(out or f"runs/{default}", config.mesh.timeout_seconds, cluster) as (job, folder):
        task = CodecTask(*finetune.configure(init, preset, name, overrides, flags)) if init else CodecTask(config)
        if dry_run:
            return plans.report(task.config, print, tpu)
        signal = loop.train(job, task, folder)
    raise typer.Exit(128 + signal if signal else 0)
