"""`codec decompress`."""

from typing import Annotated

import typer

from codec.cli.options import Force, Rescale


def decompress(
    source: Annotated[str, typer.Argument(metavar="INPUT", help="An .ecdc file, or - for standard input.")],
    output: Annotated[str | None, typer.Argument(help="A .wav or .flac file. Default: INPUT_decompressed.wav.")] = None,
    model: Annotated[
        str | None,
        typer.Option("--model", "-m", metavar="MODEL", help="Default: the model of Meta's that INPUT names."),
    ] = None,
    force: Force = False,
    rescale: Rescale = False,
) -> None:
    """Decompress an .ecdc file to audio."""
    from codec import compression
    from codec.cli import runtime
    from codec.cli.progress import progress_bar

    runtime.cache_compilations()
    runtime.unwind_on_sigterm()
    with progress_bar("Decompressing") as progress:
        compression.decompress(source, output, model, force=force, rescale=rescale, progress=progress)
