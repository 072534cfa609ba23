"""`codec train-lm`."""

from pathlib import Path
from typing import Annotated

import typer

from codec.cli.options import Coordinator, NumProcesses, Preset, ProcessId, Source, Valid
from codec.errors import CodecError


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
    from codec.config.language import resolve_language
    from codec.convert import detect
    from codec.loading import load
    from codec.training import loop
    from codec.training.language.task import LanguageTask

    # Another tool's checkpoint has no place for a language model, so the two go into a new native folder.
    home = detect.native_folder(model) or Path(f"runs/{Path(model).stem}-with-lm")
    timeout = resolve("demo", [item for item in overrides or [] if item.startswith("mesh.")]).mesh.timeout_seconds
    default = (detect.run_of(home) or home) / "lm"
    with launch.job(out or str(default), timeout, (coordinator, num_processes, process_id)) as (job, folder):
        codec = load(model, preset)
        if (home / "config.json").exists() and load(home)._fingerprint != codec._fingerprint:
            raise CodecError(f"{home} holds another model. `codec convert {model} FOLDER`, then use -m FOLDER.")
        flags = {"books": codec._fingerprint.codebooks, "data": {"sources": [source, *(data or [])], "valid": valid}}
        config = resolve_language(codec.config, overrides or [], flags)
        signal = loop.train(job, LanguageTask(config, codec, home), folder)
    raise typer.Exit(128 + signal if signal else 0)
