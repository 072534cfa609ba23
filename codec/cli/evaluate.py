"""`codec eval`."""

from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer

from codec.cli.options import Source
from codec.errors import CodecError

_RECOGNISER = "facebook/wav2vec2-base-960h"


def evaluate(
    source: Source,
    model: Annotated[list[str] | None, typer.Option("--model", "-m", metavar="MODEL", help="May be repeated.")] = None,
    more: Annotated[list[str] | None, typer.Argument(metavar="[MODEL]...", help="Further models.")] = None,
    decoded: Annotated[
        list[str] | None,
        typer.Option(metavar="FOLDER[@KBPS]", help="Another codec's outputs, named as the source's. May be repeated."),
    ] = None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where the JSON and the page go.")] = Path("evaluation"),
    clips: Annotated[int, typer.Option(min=1, help="Score at most this many clips, spread evenly.")] = 100,
    whole: Annotated[bool, typer.Option("--whole", help="Take uncut recordings as clips, and not 10 s.")] = False,
    save_audio: Annotated[bool, typer.Option("--save-audio", help="Write each system's audio in DIR/audio.")] = False,
    visqol: Annotated[bool, typer.Option("--visqol", help="Add ViSQOL, which is slow.")] = False,
    wer: Annotated[bool, typer.Option("--wer", help="Add a speech recogniser's word error rate.")] = False,
    recogniser: Annotated[
        str | None,
        typer.Option(metavar="MODEL", help=f"The hub id or folder of a CTC model for --wer. Default: {_RECOGNISER}."),
    ] = None,
) -> None:
    """Score models at each of their bandwidths, and other codecs' outputs, beside Opus."""
    if not (model or more or decoded):
        raise CodecError("There is nothing to score. Give a model with -m, or a codec's outputs with --decoded.")
    from codec.cli import runtime
    from codec.cli.progress import progress_bar
    from codec.data import corpus, sources
    from codec.evaluation import opus, perceptual, report, saving, scoring, tables
    from codec.evaluation.clips import FileNames, choose
    from codec.evaluation.decoded import DecodedFolder, parse_all
    from codec.loading import load
    from codec.wav2vec2.recogniser import Recogniser

    runtime.cache_compilations()
    report.check_folder(out)
    stated = parse_all(decoded or [])
    if save_audio:
        saving.check_folder(out, [Path(source).expanduser(), *(path for path, _ in stated)])
    scores, found = scoring.SPECTRAL | perceptual.available(visqol), sources.index(source)
    excerpts = choose(found.recordings, clips, whole)
    folders = [DecodedFolder(path, kbps, found.recordings) for path, kbps in stated]
    models = {f"./{name}" if name == opus.NAME else name: load(name) for name in [*(model or []), *(more or [])]}
    listener = Recogniser(recogniser or _RECOGNISER) if wer or recogniser else None
    out.mkdir(parents=True, exist_ok=True)
    with (
        saving.saver(out, FileNames(found.recordings)) if save_audio else nullcontext() as saver,
        progress_bar("Scoring", "versions of clips") as progress,
    ):
        result = scoring.evaluate(models, excerpts, scores, progress, folders=folders, recogniser=listener, saver=saver)
    result.left_out += found.left_out
    rows, differences = result.rows(), result.differences()
    report.write(result, rows, differences, source, out)

    print(tables.as_text(tables.scores(rows, result.sample_rate)), end="\n\n")
    if differences:
        print("Paired differences. A * marks one whose interval excludes zero.")
        print(tables.as_text(tables.differences(differences)), end="\n\n")
    notes = tables.notes(result)
    if whole and len(excerpts) < len(found.recordings):
        notes.append(f"The source has {corpus.amount(found.recordings)}. To score more of them, raise --clips.")
    notes.append(f"Listen in {out / report.PAGE}." + (f" The audio is in {out / saving.FOLDER}." if save_audio else ""))
    print(*map(tables.wrapped, notes), sep="\n")
    if result.left_out:
        print(corpus.omissions(result.left_out))
    if "pesq" not in scores:
        print(f"For more scores, such as PESQ, run `{perceptual.INSTALL}` in the checkout.")
