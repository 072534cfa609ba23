"""The `codec` command. Each subcommand imports its work when it runs, so that `--help` is quick."""

import atexit
import gc
import io
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated

import typer

from codec import terminal
from codec.audio import damage
from codec.cli import (
    compress,
    convert,
    decompress,
    detokenize,
    doctor,
    evaluate,
    info,
    prepare,
    stream,
    tokenize,
    train,
    train_lm,
)
from codec.errors import CodecError, CodecWarning
from codec.version import __version__

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for _command in (
    train.train,
    train_lm.train_lm,
    compress.compress,
    decompress.decompress,
    tokenize.tokenize,
    detokenize.detokenize,
    prepare.prepare,
    convert.convert,
    info.info,
    doctor.doctor,
):
    app.command()(_command)
app.command("eval")(evaluate.evaluate)
app.add_typer(stream.app, name="stream")


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"encodec-jax {__version__}")
        raise typer.Exit


@app.callback()
def _about(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Train and use neural audio codecs: EnCodec, DAC, Mimi and a spectral codec that learns in minutes."""


def _collect_garbage_rarely() -> None:
    """Importing JAX and tracing make many objects that live on. Searching them costs a tenth of a short command."""
    # A short command ends before the first collection, and a long one then collects more often.
    gc.set_threshold(600_000)
    gc.callbacks.append(lambda *_: gc.set_threshold(100_000))
    atexit.register(gc.freeze)


def main(arguments: Sequence[str] | None = None) -> None:
    _collect_garbage_rarely()
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A file name that the terminal cannot show must not end a command.
        sys.stdout.reconfigure(errors="backslashreplace")
    with terminal.escaping():
        _run(arguments)


def _run(arguments: Sequence[str] | None) -> None:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("default", category=CodecWarning)
            warnings.showwarning = lambda message, *_, **__: print(f"Warning: {message}", file=sys.stderr)
            with damage.limited():
                app(arguments, prog_name="codec")
    except (CodecError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(1)
    except RuntimeError as error:
        from parallel.runtime import devices

        if (message := devices.explain(error)) is None:
            raise
        print(f"Error: {message}", file=sys.stderr)
        sys.exit(1)
