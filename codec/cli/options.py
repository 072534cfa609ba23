"""Options that several commands share."""

from typing import Annotated

import typer

Preset = Annotated[
    str | None,
    typer.Option(
        metavar="NAME", help="The architecture (a preset or a YAML file) of a checkpoint that does not state it."
    ),
]
Bandwidth = Annotated[
    float | None,
    typer.Option(
        "--bandwidth", "-b", metavar="KBPS", help="Default: the model's nearest to 6; a DAC uses its highest."
    ),
]
Force = Annotated[bool, typer.Option("--force", "-f", help="Overwrite the output.")]
Rescale = Annotated[
    bool, typer.Option("--rescale", "-r", help="Turn all of a loud recording down, not only its loudest moments.")
]
Source = Annotated[str, typer.Argument(help="An audio file, a folder, a list or manifest, a shard, or tfds:NAME.")]
Valid = Annotated[str | None, typer.Option(metavar="SOURCE", help="Audio to validate on.")]
Coordinator = Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Where process 0 listens.")]
NumProcesses = Annotated[int | None, typer.Option(metavar="N", help="How many processes work together.")]
ProcessId = Annotated[int | None, typer.Option(metavar="I", help="This one's index, from 0.")]
