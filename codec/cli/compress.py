"""`codec compress`."""

import sys
from typing import Annotated

import typer

from codec.cli.options import Bandwidth, Force, Rescale


def compress(
    source: Annotated[str, typer.Argument(metavar="INPUT", help="An audio or video file, or - for standard input.")],
    output: Annotated[
        str | None, typer.Argument(help="Default: INPUT with .ecdc. A .wav or .flac makes the round trip.")
    ] = None,
    model: Annotated[
        str | None, typer.Option("--model", "-m", metavar="MODEL", help="Default: Meta's 24 kHz model.")
    ] = None,
    bandwidth: Bandwidth = None,
    hq: Annotated[bool, typer.Option("--hq", "-q", help="Use Meta's 48 kHz stereo model.")] = False,
    lm: Annotated[bool, typer.Option("--lm", "-l", help="Entropy code, after `codec train-lm`.")] = False,
    force: Force = False,
    rescale: Rescale = False,
) -> None:
    """Compress audio to an .ecdc file."""
    from codec import compression
    from codec.cli import runtime
    from codec.cli.progress import progress_bar

    runtime.cache_compilations()
    runtime.unwind_on_sigterm()
    with progress_bar("Compressing") as progress:
        compression.compress(
            source,
            output,
            model,
            bandwidth=bandwidth,
            hq=hq,
            lm=lm,
            force=force,
            rescale=rescale,
            progress=progress,
            note=lambda text: print(f"Note: {text}", file=sys.stderr),
        )
