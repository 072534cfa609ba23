"""`codec tokenize`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from codec.cli.options import Bandwidth, Coordinator, NumProcesses, ProcessId, Source
from codec.errors import CodecError

if TYPE_CHECKING:
    from codec.tokens.tokenizing import Summary
    from parallel.runtime.job import Job

_FAILURES_SHOWN = 10
_TIMEOUT_SECONDS = 300


def tokenize(
    source: Source,
    outdir: Annotated[Path, typer.Argument(help="Where the tokens go.")],
    model: Annotated[str, typer.Option("--model", "-m", metavar="MODEL", help="Anything that codec.load takes.")],
    bandwidth: Bandwidth = None,
    layout: Annotated[
        str | None,
        typer.Option(
            "--format",
            metavar="npy|parquet",
            help="An array for each recording, or shards of many. Default: what OUTDIR has, or else npy.",
        ),
    ] = None,
    coordinator: Coordinator = None,
    num_processes: NumProcesses = None,
    process_id: ProcessId = None,
) -> None:
    """Turn a corpus into tokens, on every device of every process. The same command again resumes."""
    from codec.cli import launch, runtime
    from codec.tokens import header

    if layout not in (None, header.NPY, header.PARQUET):
        raise CodecError(f"--format is {header.NPY} or {header.PARQUET}, not {layout}.")
    layout = header.layout_for(outdir, layout)
    # The processes run no program together, so each has its own cache and compiles when it needs to.
    runtime.cache_compilations()
    runtime.compile_independently()
    runtime.unwind_on_sigterm()
    with launch.job(outdir, _TIMEOUT_SECONDS, (coordinator, num_processes, process_id)) as job:
        try:
            summary = _run(job, source, outdir, model, bandwidth, layout)
        except (SystemExit, KeyboardInterrupt):
            if job.alone:
                raise
            raise CodecError("it was told to stop. The same command again resumes.") from None
    if summary:
        _report(summary, source, outdir, layout)


def _run(job: "Job", source: str, outdir: Path, model: str, bandwidth: float | None, layout: str) -> "Summary | None":
    from codec.cli.progress import progress_bar
    from codec.data import sources
    from codec.loading import load
    from codec.tokens import header
    from codec.tokens.tokenizing import Tokenizing

    named = load(model)
    if (writer := header.model_for(outdir, named, bandwidth)) is not named and job.leads:
        print(f"{outdir} was begun with an earlier model of {model}, and goes on with it: {model}@{writer.fingerprint}")
    job.doing("reading the source", long=True)
    corpus = sources.index(source, lambda done, total: job.progress())
    tokenizing = Tokenizing(writer, bandwidth, sources.absolute(source), corpus, outdir, layout, job)
    if not job.leads:
        return tokenizing.run(lambda done, total: None)
    with progress_bar("Tokenizing" if job.alone else "Tokenizing the share of process 0") as progress:
        return tokenizing.run(progress)


def _report(summary: "Summary", source: str, outdir: Path, layout: str) -> None:
    from codec.data.sources.token_folders import FAILED, INDEX, NPY, REMOVED, REMOVED_SHARDS, SHARDS

    listed, removed = (INDEX, REMOVED) if layout == NPY else (SHARDS, REMOVED_SHARDS)
    print(f"{summary.coded} recordings coded and {summary.there_already} there already, listed in {outdir / listed}.")
    print(f"In the source, {summary.transcribed} of the {summary.in_source} recordings have a transcript.")
    if summary.transcripts:
        counts = ", ".join(f"{count} {change}" for change, count in sorted(summary.transcripts.items()))
        print(f"Transcripts now follow the source: {counts}.")
    if summary.of_other_sources:
        print(f"It also lists {summary.of_other_sources} that did not come from {source}.")
    if summary.removed:
        print(f"{summary.removed} have gone from the source or cannot be read, and moved to {outdir / removed}.")
    if summary.failures:
        print(
            f"{len(summary.failures)} could not be read, listed in {outdir / FAILED}:",
            *summary.failures[:_FAILURES_SHOWN],
            sep="\n  ",
        )
