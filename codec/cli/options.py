"""Options that several commands share."""

from typing import Annotated

import typer

Preset = Annotated[
    str | None,
    typer.Option(
        metavar="NAME", help="The architecture (a preset or a YAML file) of a checkpoint that does not state it."
    ),
]
