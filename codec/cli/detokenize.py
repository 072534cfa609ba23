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
    from codec.loading import load, locate
    from codec.runs import models
    from codec.tokens import decoding
    from codec.tokens.reading import Tokens

    runtime.cache_compilations()
    runtime.unwind_on_sigterm()
    named = load(model)
    if tokens.is_file():
        kept = models.kept(place.run) if (place := locate(model)) and place.step is None else []
        earlier = [str(item.folder) for item in kept if item.fingerprint.codebooks != named.fingerprint.codebooks]
        work = decoding.from_array(tokens, named, earlier)
    else:
        work = decoding.from_folder(Tokens(tokens), named)
    with progress_bar("Detokenizing") as progress:
        count = decoding.write_all(work, outdir, rescale, progress)
    print(f"{count} recording{'' if count == 1 else 's'} written to {outdir}.")
