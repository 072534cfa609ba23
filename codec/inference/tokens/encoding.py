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
from codec.bitstream.encoded import Encoded
from codec.data.audio import conform
from codec.data.corpus import Corpus, Recording, in_reading_order
from codec.errors import CodecError
from codec.inference import recordings
from codec.inference.engine import Engine
from codec.inference.model import Model
from codec.inference.tokens import version_1
from codec.inference.tokens.folder import FAILED, model_for, write_header
from codec.inference.tokens.index import Index, Row, whereabouts
from codec.nn.kernels import platforms

_BATCHED_SECONDS = 30
"""A batch holds at most this much audio for each row that the device offers."""
_READERS = 4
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
        model.keep_in_run()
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
    """Each device has a copy of the model and takes the next group when it is free."""
    # An accelerator has two workers, so that one reads files while the other's batch runs.
    workers = jax.local_devices() * (2 if model.engine.accelerated else 1)
    devices, local, forms = queue.SimpleQueue[Any](), threading.local(), platforms.forced()
    for device in workers:
        devices.put(device)

    def claim_device() -> None:
        local.device, local.model = devices.get(), Model(model.config, model.variables)

    def work(group: list[Recording]) -> list[_Result]:
        with jax.default_device(local.device), platforms.forcing(forms):
            return _encode(local.model, group, bandwidth)

    pool = ThreadPoolExecutor(len(workers), initializer=claim_device)
    try:
        groups = (group for stretch in in_reading_order(todo) for group in _groups(stretch, model.engine))
        for results in pool.map(work, groups):
            yield from results
    finally:
        pool.shutdown(cancel_futures=True)


def _groups(todo: Sequence[Recording], engine: Engine) -> Iterator[list[Recording]]:
    """Similar lengths go together. A recording that is alone goes through in blocks, and so may have any length."""
    ordered, start = sorted(todo, key=lambda item: -item.seconds), 0
    while start < len(ordered):
        fitting = min(engine.rows, int(engine.rows * _BATCHED_SECONDS / ordered[start].seconds))
        # A CPU gains nothing from a batch that is not full.
        size = max(1, fitting) if engine.accelerated or fitting == engine.rows else 1
        yield ordered[start : start + size]
        start += size


def _encode(model: Model, group: list[Recording], bandwidth: float | None) -> list[_Result]:
    if len(group) == 1:
        alone = _read(model, group[0], lambda blocks: _encode_blocks(model, recordings.Counted(blocks), bandwidth))
        return [(group[0], alone if isinstance(alone, str) else _Coded(*alone))]
    with ThreadPoolExecutor(_READERS) as readers:
        found = list(readers.map(lambda item: _read(model, item, lambda blocks: np.concatenate(list(blocks)).T), group))
    codes = iter(model.encode([result[0] for result in found if not isinstance(result, str)], bandwidth))
    coded = [result if isinstance(result, str) else _Coded(next(codes), result[1]) for result in found]
    return list(zip(group, coded, strict=True))


def _read(model: Model, item: Recording, use: Callable[[Iterator[np.ndarray]], Any]) -> tuple[Any, Row] | str:
    """What `use` makes of the recording's blocks, and where they came from; or why they could not be read."""
    try:
        origin = _origin(item)
        return use(conform(item.blocks(), item.sample_rate, model.sample_rate, model.channels, item.path)), origin
    except CodecError as error:
        return str(error) if item.path in str(error) else f"{item.path}: {error}"


def _origin(item: Recording) -> Row:
    try:
        return whereabouts(item) | {"checksum": item.checksum()}
    except OSError as error:
        raise CodecError(f"{item.path} cannot be read: {error.strerror}.") from None


def _encode_blocks(model: Model, blocks: recordings.Counted, bandwidth: float | None) -> Encoded:
    scales, codes = [], []
    for scale, parts in recordings.encode(model.engine, blocks, model.config.codebooks_at(bandwidth)):
        scales.append(scale)
        codes.extend(parts)
    return Encoded(np.concatenate(codes).T, blocks.length, np.array(scales) if model.config.loudness_scale else None)
