"""Coding a corpus into a token folder, on every device."""

import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from codec import files
from codec.coding import recordings
from codec.coding.encoded import Encoded
from codec.coding.model import Model
from codec.coding.passes import ROWS
from codec.coding.tokens import version_1
from codec.coding.tokens.folder import FAILED, model_for, write_header
from codec.coding.tokens.index import Index, Row, whereabouts
from codec.data.audio import conform
from codec.data.corpus import Corpus, Recording
from codec.errors import CodecError

_BATCHED_SECONDS = 30
"""Recordings up to this long are coded several at a time. Longer ones go through in blocks."""
_NEAR_TIES = 0.1
"""The share of a recording's codes that may differ when it is coded again on other hardware."""


class Summary(NamedTuple):
    """Counts of recordings."""

    coded: int
    there_already: int
    of_other_sources: int
    removed: int
    failures: list[str]


class _Coded(NamedTuple):
    encoded: Encoded
    origin: Row


_Result = tuple[Recording, _Coded | str]


def tokenize(
    model: Model,
    source: str,
    corpus: Corpus,
    folder: Path,
    bandwidth: float | None,
    progress: Callable[[float, float], None],
) -> Summary:
    """`source` is the absolute name of `corpus`. `progress` is told the seconds of audio done, and those in all."""
    with files.locked(folder):
        model = model_for(folder, model, bandwidth)

        def has_codes(item: Recording, row: Row) -> bool:
            ((_, result),) = _encode(model, [item], bandwidth)
            if isinstance(result, str) or result.encoded.length != row["length"]:
                return False
            return bool(np.mean(result.encoded.codes != np.load(folder / row["codes"])) < _NEAR_TIES)

        index = Index(folder, source)
        model._keep()
        files.remove_drafts(folder)
        write_header(folder, model, bandwidth)
        version_1.adopt(index.rows, corpus.recordings, source, has_codes)
        todo = index.update(corpus.recordings)
        done, total = 0.0, sum(item.seconds for item in todo)
        failures, coded = list(corpus.left_out), 0
        for item, result in _on_all_devices(model, todo, bandwidth):
            if isinstance(result, str):
                failures.append(result)
            else:
                index.add(item, *result, dtype=np.int16 if model.config.bits < 16 else np.int32)
                coded += 1
            progress(done := done + item.seconds, total)
        index.write()
        files.write_text(folder / FAILED, "".join(f"{reason}\n" for reason in sorted(failures)))
    already = len(corpus.recordings) - len(todo)
    return Summary(coded, already, len(index) - coded - already, index.removed, failures)


def _on_all_devices(model: Model, todo: Sequence[Recording], bandwidth: float | None) -> Iterator[_Result]:
    """Each device has a copy of the model and takes the next group when it is free. Similar lengths go together."""
    ordered = sorted(todo, key=lambda item: -item.seconds)
    short = [item for item in ordered if item.seconds <= _BATCHED_SECONDS]
    groups = [[item] for item in ordered[: len(ordered) - len(short)]]
    groups += [short[start : start + ROWS] for start in range(0, len(short), ROWS)]
    devices, local = queue.SimpleQueue[Any](), threading.local()
    for device in jax.local_devices():
        devices.put(device)

    def claim_device() -> None:
        local.device, local.model = devices.get(), Model(model.config, model.variables)

    def work(group: list[Recording]) -> list[_Result]:
        with jax.default_device(local.device):
            return _encode(local.model, group, bandwidth)

    pool = ThreadPoolExecutor(jax.local_device_count(), initializer=claim_device)
    try:
        for results in pool.map(work, groups):
            yield from results
    finally:
        pool.shutdown(cancel_futures=True)


def _encode(model: Model, group: list[Recording], bandwidth: float | None) -> list[_Result]:
    results: list[_Result] = []
    clips, origins = {}, {}
    for item in group:
        blocks = conform(item.blocks(), item.sample_rate, model.sample_rate, model.channels, item.path)
        try:
            origins[item] = _origin(item)
            if len(group) == 1:
                results.append(
                    (item, _Coded(_encode_blocks(model, recordings.Counted(blocks), bandwidth), origins[item]))
                )
            else:
                clips[item] = np.concatenate(list(blocks)).T
        except CodecError as error:
            results.append((item, str(error) if item.path in str(error) else f"{item.path}: {error}"))
    batched = zip(clips, model.encode(list(clips.values()), bandwidth), strict=True)
    return results + [(item, _Coded(encoded, origins[item])) for item, encoded in batched]


def _origin(item: Recording) -> Row:
    try:
        return whereabouts(item) | {"checksum": item.checksum()}
    except OSError as error:
        raise CodecError(f"{item.path} cannot be read: {error.strerror}.") from None


def _encode_blocks(model: Model, blocks: recordings.Counted, bandwidth: float | None) -> Encoded:
    scales, codes = [], []
    for scale, parts in recordings.encode(model._engine, blocks, model.config.codebooks_at(bandwidth)):
        scales.append(scale)
        codes.extend(parts)
    return Encoded(np.concatenate(codes).T, blocks.length, np.array(scales) if model.config.loudness_scale else None)
