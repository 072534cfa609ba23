"""`codec prepare`."""

from pathlib import Path
from typing import Annotated

import typer

from codec.cli.options import Source


def prepare(
    source: Source,
    outdir: Annotated[Path, typer.Argument(help="A new folder for the dataset.")],
    sample_rate: Annotated[
        int | None, typer.Option(metavar="HZ", min=1000, max=384000, help="Default: each file's.")
    ] = None,
    channels: Annotated[int | None, typer.Option(metavar="N", min=1, max=2, help="Default: each file's.")] = None,
) -> None:
    """Turn a corpus into a TFDS dataset that loads quickly."""
    from codec.cli import runtime
    from codec.cli.progress import progress_bar
    from codec.data import corpus, preparing, sources

    runtime.unwind_on_sigterm()
    with progress_bar("Preparing") as progress:
        failures = preparing.prepare(sources.index(source), outdir, sample_rate, channels, progress)
    print(f"{outdir} holds {corpus.amount(sources.index(str(outdir)).recordings)}.")
    if failures:
        print(f"Wholly or from the fault on, {corpus.omissions(failures)}")
