"""Bringing a token folder up to date with a corpus, in one process or several.

The first process compares the folder with the corpus, and writes a plan for each process: which recordings to code,
under which names. Every process codes and saves its own. The first then writes the index.
"""

import hashlib
import itertools
import os
import shutil
import warnings
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from codec import files, terminal
from codec.data.corpus import Corpus, Recording
from codec.data.sources.token_folders import FAILED, is_token_folder
from codec.errors import CodecWarning
from codec.inference.model import Model
from codec.tokens import encoding, places, version_1
from codec.tokens.header import Coded, Row, layout_for, missing_shards, model_for, read_header, write_header
from codec.tokens.index import Index, description
from codec.tokens.names import as_bytes
from codec.tokens.storage import Store, module_for
from codec.tokens.table import Table, temporary_table
from parallel.runtime import host
from parallel.runtime.job import Job

_NEAR_TIES = 0.1
"""The share of a recording's codes that may differ when it is coded again on other hardware."""
_PLAN, _FAILURES = "plan-{}.jsonl", "failures-{}.jsonl"


class Summary(NamedTuple):
    """Counts of recordings."""

    coded: int
    there_already: int
    of_other_sources: int
    removed: int
    failures: list[str]
    transcripts: dict[str, int]
    """Of those that were there already, how many had their transcript "added", "changed" or "removed"."""
    in_source: int
    transcribed: int
    """Of those in the source, how many have a transcript."""


@dataclass(frozen=True)
class Tokenizing:
    """One `codec tokenize` command, as each of its processes sees it."""

    model: Model
    bandwidth: float | None
    source: str
    """The absolute name of `corpus`."""
    corpus: Corpus
    folder: Path
    layout: str
    job: Job

    def run(self, progress: Callable[[float, float], None]) -> Summary | None:
        """Return the summary in the first process. `progress` is told this process's seconds done, and in all."""
        job, store = self.job, module_for(self.layout).Store(self.folder)
        job.agree(self._facts())
        if not job.leads:
            job.doing("waiting for the plan", long=True)
            self._code_share(store, self.folder / job.exchange(None)[0], progress)
            job.sync()
            job.doing("waiting for the index", long=True)
            return None
        with files.locked(self.folder), temporary_table(job.progress) as table, ExitStack() as cleanup:
            job.doing("comparing the folder with the source", long=True)
            self._begin(store, table)
            # This removal also stops a process of a killed job, which could still be publishing its files.
            files.remove_drafts(self.folder)
            (workspace := files.draft_in(self.folder)).mkdir()
            cleanup.callback(shutil.rmtree, workspace, ignore_errors=True)
            index = Index(table, self.source)
            todo = self._plan(store, table, index, workspace)
            job.exchange(workspace.name)
            self._code_share(store, workspace, progress)
            job.sync()
            job.doing("writing the index", long=True)
            return self._finish(store, table, workspace, todo, index.transcripts)

    def _facts(self) -> dict[str, object]:
        """Return what the processes must have in common, since a plan names recordings by their number."""
        if self.job.alone:
            return {}
        digest = hashlib.sha256()
        for item in self.corpus.recordings:
            digest.update(as_bytes(f"{item.name}\0{item.identity}\0"))
        return {
            "the model": str(self.model.fingerprint),
            "the number of codebooks": self.model.config.codebooks_at(self.bandwidth),
            "the format": self.layout,
            "the source": f"{len(self.corpus.recordings)} recordings with the hash {digest.hexdigest()[:12]}",
        }

    def _begin(self, store: Store, table: Table) -> None:
        # Another job may have begun the folder while this one read the source.
        layout_for(self.folder, self.layout)
        model_for(self.folder, self.model, self.bandwidth)
        if is_token_folder(self.folder) and (missing := missing_shards(self.folder, read_header(self.folder))):
            message = (
                f"{self.folder} lacks {missing}. What came from this source is coded again. If the folder has other "
                "sources, tokenize those again too."
            )
            warnings.warn(message, CodecWarning, stacklevel=2)
        table.places.note(self.source, (os.path.abspath(item.path) for item in self.corpus.recordings))
        store.load(table)
        table.places.save()
        table.remember_listed()
        self.model.keep_in_run()
        write_header(self.folder, self.model, self.bandwidth, self.layout, finished=False)
        old = {row["name"]: row for row in table.without_location()}
        version_1.adopt(old, self.corpus.recordings, self.source, self._has_codes)
        for row in old.values():
            table.put(row, table.is_listed(row["name"]))

    def _has_codes(self, item: Recording, row: Row) -> bool:
        (result,) = encoding.encode_group(self.model, [item], self.bandwidth, self.job.progress)
        if isinstance(result, str) or result.encoded.length != row["length"]:
            return False
        return bool(np.mean(result.encoded.codes != np.load(self.folder / row["codes"])) < _NEAR_TIES)

    def _plan(self, store: Store, table: Table, index: Index, workspace: Path) -> int:
        """Write each process's plan, and return the number of recordings in them."""
        recordings = self.corpus.recordings
        todo = array("q", index.update(recordings))
        store.write(table)
        seconds = array("d", (recordings[number].seconds for number in todo))
        sizes = store.parts(seconds, sum(item.seconds for item in recordings), len(recordings))

        def entries() -> Iterator[tuple[int, Row]]:
            for position, (part, process) in enumerate(_shares(seconds, sizes, host.process_count())):
                number = todo[position]
                name, earlier = index.name_for(number, recordings[number])
                yield process, {"number": number, "row": {"name": name} | store.place(table, name, earlier, part)}

        for process, own in itertools.groupby(entries(), lambda entry: entry[0]):
            files.write_rows(workspace / _PLAN.format(process), (entry for _, entry in own))
        return len(todo)

    def _code_share(self, store: Store, workspace: Path, progress: Callable[[float, float], None]) -> None:
        self.job.doing("tokenizing", long=True)
        process, recordings = host.process_id(), self.corpus.recordings
        plan, dtype = workspace / _PLAN.format(process), np.int16 if self.model.config.bits < 16 else np.int32

        def items() -> Iterator[Recording]:
            return (recordings[entry["number"]] for entry in files.iterate_rows(plan))

        def coded(results: Iterator[encoding.Result]) -> Iterator[Coded]:
            done, total = 0.0, sum(item.seconds for item in items())
            for entry, result in zip(files.iterate_rows(plan), results, strict=True):
                item = recordings[entry["number"]]
                if isinstance(result, str):
                    files.append_row(workspace / _FAILURES.format(process), {"reason": result})
                else:
                    encoded = result.encoded
                    scales = None if encoded.scales is None else encoded.scales.astype(np.float32).tolist()
                    row = entry["row"] | {"frames": encoded.codes.shape[1], "length": encoded.length, "scales": scales}
                    row |= description(item) | places.relative({"source": self.source} | result.origin)
                    yield row, np.ascontiguousarray(encoded.codes, dtype)
                self.job.progress()
                progress(done := done + item.seconds, total)

        with closing(encoding.encode_all(self.model, items(), self.bandwidth, self.job.progress)) as results:
            store.save(coded(results), workspace, process)

    def _finish(self, store: Store, table: Table, workspace: Path, todo: int, transcripts: dict[str, int]) -> Summary:
        store.load_saved(table)
        store.write(table)
        unread = [row["reason"] for path in workspace.glob(_FAILURES.format("*")) for row in files.iterate_rows(path)]
        failures = sorted(map(terminal.line, [*self.corpus.left_out, *unread]))
        lines = (f"{places.without_folders(reason, self.source)}\n" for reason in failures)
        files.write_text(self.folder / FAILED, "".join(lines))
        write_header(self.folder, self.model, self.bandwidth, self.layout, finished=True)
        total = len(self.corpus.recordings)
        coded, already = todo - len(unread), total - todo
        of_others = table.count_listed() - coded - already
        transcribed = sum(item.text is not None for item in self.corpus.recordings)
        return Summary(coded, already, of_others, table.count_removed(), failures, transcripts, total, transcribed)


def _shares(seconds: Sequence[float], sizes: Iterator[int], processes: int) -> Iterator[tuple[int, int]]:
    """Yield each recording's part and process. A process gets consecutive parts, and an even share of audio."""
    start, before, total = 0, 0.0, sum(seconds)
    for part, size in enumerate(sizes):
        own = sum(seconds[start : start + size])
        process = min(processes - 1, int(processes * (before + own / 2) / total))
        yield from itertools.repeat((part, process), size)
        start, before = start + size, before + own
