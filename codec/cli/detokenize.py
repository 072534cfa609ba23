"""`codec detokenize`."""

from pathlib import Path
from typing import Annotated

import typer

from codec.cli.options import Rescale


def detokenize(
    tokens: Annotated[Path, typer.Argument(help="A folder from codec tokenize, or a .npy of [codebooks, frames].")],
    outdir: Annotated[Path, typer.Argument(help="A new or empty folder for the WAV files.")],
    model: Annotated[str, typer.Option("--model", "-m", metavar="MODEL", help="Anything that codec.load takes.")],
    rescale: Rescale = False,
) -> None:
    """Turn tokens back into audio."""
    from codec.cli import runtime
    from codec.cli.progress import progress_bar
    from codec.inference.tokens import decoding
    from codec.inference.tokens.reading import Tokens
    from codec.loading import load

    runtime.cache_compilations()
    runtime.unwind_on_sigterm()
    if tokens.is_file():
        work = decoding.from_array(tokens, load(model))
    else:
        work = decoding.from_folder(Tokens(tokens), load(model))
    with progress_bar("Detokenizing") as progress:
        count = decoding.write_all(work, outdir, rescale, progress)
    print(f"{count} recording{'' if count == 1 else 's'} written to {outdir}.")
