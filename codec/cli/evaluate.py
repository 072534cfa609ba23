"""`codec eval`."""

from pathlib import Path
from typing import Annotated

import typer

from codec.cli.options import Source

_CLIP_SECONDS = 10


def evaluate(
    source: Source,
    model: Annotated[list[str], typer.Option("--model", "-m", metavar="MODEL", help="May be repeated.")],
    more: Annotated[list[str] | None, typer.Argument(metavar="[MODEL]...", help="Further models.")] = None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where the JSON and the page go.")] = Path("evaluation"),
    clips: Annotated[int, typer.Option(min=1, help="Score at most this many clips of 10 s, spread evenly.")] = 100,
    visqol: Annotated[bool, typer.Option("--visqol", help="Add ViSQOL, which is slow.")] = False,
) -> None:
    """Score models at each of their bandwidths, beside Opus."""
    from codec.cli import runtime
    from codec.cli.progress import progress_bar
    from codec.data import corpus, sources
    from codec.data.clips import spread
    from codec.evaluation import perceptual, report, scoring
    from codec.loading import load

    runtime.cache_compilations()
    report.check_folder(out)
    extra, found = perceptual.available(visqol), sources.index(source)
    models = {f"./{name}" if name == scoring.OPUS else name: load(name) for name in [*model, *(more or [])]}
    out.mkdir(parents=True, exist_ok=True)
    with progress_bar("Scoring", "clips") as progress:
        result = scoring.evaluate(models, spread(found.recordings, _CLIP_SECONDS, clips), extra, progress)
    result.left_out += found.left_out
    report.write(result, source, out)

    lines = scoring.table(result.rows())
    first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    for name, *cells in lines:
        print(name.ljust(first), *map(str.rjust, cells, widths), sep="  ")
    print(f"Means over {len(result.names)} clips at {result.sample_rate} Hz. Listen in {out / report.PAGE}.")
    if result.left_out:
        print(corpus.omissions(result.left_out))
    if "pesq" not in extra:
        print(f"For STOI, PESQ and ViSQOL, run `{perceptual.INSTALL}` in the checkout.")
