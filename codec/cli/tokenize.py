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
    from codec.data import sources
    from codec.inference.tokens import encoding, folder
    from codec.loading import load

    runtime.cache_compilations()
    runtime.unwind_on_sigterm()
    named = load(model)
    if (writer := folder.model_for(outdir, named, bandwidth)) is not named:
        print(f"{outdir} was begun with an earlier model of {model}, and goes on with it: {model}@{writer.fingerprint}")
    found = sources.index(source)
    with progress_bar("Tokenizing") as progress:
        result = encoding.tokenize(writer, sources.absolute(source), found, outdir, bandwidth, progress)
    print(
        f"{result.coded} recordings coded and {result.there_already} there already, listed in {outdir / folder.INDEX}."
    )
    if result.of_other_sources:
        print(f"It also lists {result.of_other_sources} that did not come from {source}.")
    if result.removed:
        print(f"{result.removed} have gone from the source or cannot be read, and moved to {outdir / folder.REMOVED}.")
    if result.failures:
        print(
            f"{len(result.failures)} could not be read, listed in {outdir / folder.FAILED}:",
            *result.failures[:_FAILURES_SHOWN],
            sep="\n  ",
        )
