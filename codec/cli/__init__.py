"""The `codec` command. Each subcommand imports its work when it runs, so that `--help` is quick."""

import sys
from collections.abc import Sequence

import typer

from codec.cli import convert, info, train
from codec.errors import CodecError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for _command in (train.train, convert.convert, info.info):
    app.command()(_command)


@app.callback()
def _about() -> None:
    """Train and use the EnCodec neural audio codec."""


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        app(arguments, prog_name="codec")
    except (CodecError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(1)
