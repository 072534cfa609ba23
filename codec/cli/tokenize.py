"""`codec tokenize`."""

from pathlib import Path
from typing import Annotated

import typer

from codec.cli.options import Bandwidth, Source

_FAILURES_SHOWN = 10


def tokenize(
    source: Source,
    outdir: Annotated[Path, typer.Argument(help="Where the code arrays and their index go.")],
    model: Annotated[str, typer.Option("--model", "-m", metavar="MODEL", help="Anything that codec.load takes.")],
    bandwidth: Bandwidth = None,
) -> None:
    """Turn a corpus into code arrays, on every device. The same command again resumes."""
    from codec.cli import runtime
    from codec.cli.progress import progress_bar
    from codec.coding import tokens
    from codec.data import sources
    from codec.loading import load

    runtime.cache_compilations()
    runtime.unwind_on_sigterm()
    loaded = load(model)
    loaded.config.codebooks_at(bandwidth)
    found = sources.index(source)
    with progress_bar("Tokenizing") as progress:
        coded, kept, failures = tokens.tokenize(loaded, found, outdir, bandwidth, progress)
    print(f"{coded} recordings coded and {kept} there already, listed in {outdir / tokens.INDEX}.")
    if failures:
        print(
            f"{len(failures)} could not be read, listed in {outdir / tokens.FAILED}:",
            *failures[:_FAILURES_SHOWN],
            sep="\n  ",
        )
