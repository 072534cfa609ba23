"""`codec eval`."""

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
    bandwidth: Annotated[
        list[float] | None,
        typer.Option("--bandwidth", "-b", metavar="KBPS", help="Score the models only at this. May be repeated."),
    ] = None,
    no_opus: Annotated[bool, typer.Option("--no-opus", help="Leave out the comparison with Opus.")] = False,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where the JSON and the page go.")] = Path("evaluation"),
    clips: Annotated[int, typer.Option(min=1, help="Score at most this many clips, spread evenly.")] = 100,
    whole: Annotated[bool, typer.Option("--whole", help="Take uncut recordings as clips, and not 10 s.")] = False,
    save_audio: Annotated[bool, typer.Option("--save-audio", help="Write each system's audio in DIR/audio.")] = False,
    mos: Annotated[bool, typer.Option("--mos", help="Add two predictions of listeners' opinion of speech.")] = False,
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
    from codec.evaluation import opinion, opus, perceptual, report, saving, scoring, tables
    from codec.evaluation.clips import FileNames, choose
    from codec.evaluation.decoded import DecodedFolder, parse_all
    from codec.evaluation.results import ORIGINAL
    from codec.loading import load
    from codec.wav2vec2.recogniser import Recogniser

    runtime.unwind_on_sigterm()
    runtime.cache_compilations()
    report.check_folder(out)
    stated, wer = parse_all(decoded or []), wer or bool(recogniser)
    scores = scoring.SPECTRAL | perceptual.available(visqol) | (opinion.predictors() if mos else {})
    found = sources.index(source, ask_split=True, audio_only=not wer)
    if save_audio:
        inputs = [source, *dict.fromkeys(recording.path for recording in found.recordings)]
        saving.check_inputs(out, [*(Path(name).expanduser() for name in inputs), *(path for path, _ in stated)])
        saving.check_folder(out)
    excerpts = choose(found.recordings, clips, whole)
    folders = [DecodedFolder(path, kbps, found.recordings) for path, kbps in stated]
    names = [*(model or []), *(more or [])]
    models = {f"./{name}" if name in (opus.NAME, ORIGINAL) else name: load(name) for name in names}
    listener = Recogniser(recogniser or _RECOGNISER) if wer else None
    with report.draft(out) as draft, progress_bar("Scoring", "versions of clips") as progress:
        saver = saving.Saver(draft / saving.FOLDER, FileNames(found.recordings)) if save_audio else None
        result = scoring.evaluate(
            models,
            excerpts,
            scores,
            progress,
            bandwidths=bandwidth or (),
            folders=folders,
            with_opus=not no_opus,
            recogniser=listener,
            saver=saver,
        )
        if saver:
            saver.finish()
        result.left_out += found.left_out
        rows, differences = result.rows(), result.differences()
        report.write(result, rows, differences, source, draft)

    print(tables.as_text(tables.scores(rows, result.sample_rate)), end="\n\n")
    if differences:
        print("Paired differences. A * marks one whose interval excludes zero.")
        print(tables.as_text(tables.differences(differences)), end="\n\n")
    notes = tables.notes(result)
    if whole and len(excerpts) < len(found.recordings):
        notes.append(f"The source has {corpus.amount(found.recordings)}. To score more of them, raise --clips.")
    if wer:
        written = sum(recording.text is not None for recording in found.recordings)
        unused = written and not whole and not all(spoken.is_transcript for spoken in result.spoken)
        notes.append(
            f"Of the source's {len(found.recordings):,} recordings, {written:,} have a transcript."
            + (" To use those of long recordings too, add --whole." if unused else "")
        )
    notes.append(f"Listen in {out / report.PAGE}." + (f" The audio is in {out / saving.FOLDER}." if save_audio else ""))
    print(*map(tables.wrapped, notes), sep="\n")
    if result.left_out:
        print(corpus.omissions(result.left_out))
    if "pesq" not in scores:
        print(f"For more scores, such as PESQ, run `{perceptual.INSTALL}` in the checkout.")
    if not mos:
        print("For speech, add --mos: these scores can put a codec far above where listeners would.")
