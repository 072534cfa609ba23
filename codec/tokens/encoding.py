"""Coding recordings on every device of one process, in their order and in constant memory."""

import queue
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from codec import terminal
from codec.audio.reading import Counted, conform
from codec.bitstream.encoded import Encoded
from codec.data.corpus import Recording
from codec.errors import CodecError
from codec.inference.engine import Engine
from codec.inference.model import Model
from codec.nn.kernels import platforms
from codec.tokens.header import Row
from codec.tokens.index import whereabouts

_BATCHED_SECONDS = 30
"""A group holds at most this much audio for each row that the device offers."""
_BATCHES_A_GROUP = 8
"""A group of short recordings fills several batches, so that the model can put similar lengths together."""
_READERS = 4


class Encoding(NamedTuple):
    encoded: Encoded
    origin: Row
    """The recording's whereabouts and checksum, from before it was read."""


Result = Encoding | str
"""A recording's codes, or why it could not be read."""


class _Abandoned(Exception):
    """Ends the work of a thread whose result nobody waits for."""


def encode_all(
    model: Model, items: Iterable[Recording], bandwidth: float | None, alive: Callable[[], None]
) -> Generator[Result, None, None]:
    """Yield each recording's result. `alive` is called, from any thread, whenever a block of audio has been read.

    Each device has a copy of the model, and takes the next group of recordings when it is free.
    """
    # An accelerator has two workers, so that one reads files while the other's batch runs.
    workers = jax.local_devices() * (2 if model.engine.accelerated else 1)
    devices, local, platform = queue.SimpleQueue[Any](), threading.local(), platforms.forced()
    for device in workers:
        devices.put(device)
    abandoned = threading.Event()

    def claim_device() -> None:
        local.device, local.model = devices.get(), Model(model.config, model.variables)

    def on_block() -> None:
        if abandoned.is_set():
            raise _Abandoned
        alive()

    def work(group: list[Recording]) -> list[Result]:
        with jax.default_device(local.device), platforms.forcing(platform):
            return encode_group(local.model, group, bandwidth, on_block)

    pool, pending = ThreadPoolExecutor(len(workers), initializer=claim_device), deque[Future[list[Result]]]()
    try:
        for group in _groups(items, model.engine):
            pending.append(pool.submit(work, group))
            # Results wait for those before them, so the other devices need work to go on with behind a long recording.
            while pending and (pending[0].done() or len(pending) > 4 * len(workers)):
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()
    finally:
        abandoned.set()
        pool.shutdown(cancel_futures=True)


def encode_group(
    model: Model, group: list[Recording], bandwidth: float | None, on_block: Callable[[], None]
) -> list[Result]:
    """Return each recording's result. One that is alone goes through in blocks, and so may have any length."""

    def read(item: Recording, use: Callable[[Iterator[np.ndarray]], Any]) -> tuple[Any, Row] | str:
        def blocks() -> Iterator[np.ndarray]:
            for block in item.blocks():
                on_block()
                yield block

        try:
            origin = _origin(item)
            return use(conform(blocks(), item.sample_rate, model.sample_rate, model.channels, item.path)), origin
        except CodecError as error:
            return _failure(item, str(error))

    if len(group) == 1:
        alone = read(group[0], lambda blocks: _encode_blocks(model, Counted(blocks), bandwidth))
        return [alone if isinstance(alone, str) else Encoding(*alone)]
    with ThreadPoolExecutor(_READERS if model.engine.accelerated else 1) as readers:
        found = list(readers.map(lambda item: read(item, lambda blocks: np.concatenate(list(blocks)).T), group))
    codes = iter(model.encode([result[0] for result in found if not isinstance(result, str)], bandwidth))
    return [result if isinstance(result, str) else Encoding(next(codes), result[1]) for result in found]


def _groups(items: Iterable[Recording], engine: Engine) -> Iterator[list[Recording]]:
    """Divide the recordings into groups of neighbours, since a shard is cheapest to read from front to back."""
    most_seconds = engine.rows * _BATCHED_SECONDS
    group, total, longest = [], 0.0, 0.0
    for item in items:
        total, longest = total + item.seconds, max(longest, item.seconds)
        # A batch is padded to its longest recording.
        padded = longest * min(len(group) + 1, engine.rows)
        if group and (max(total, padded) > most_seconds or len(group) == engine.rows * _BATCHES_A_GROUP):
            yield group
            group, total, longest = [], item.seconds, item.seconds
        group.append(item)
    if group:
        yield group


def _origin(item: Recording) -> Row:
    try:
        return whereabouts(item) | {"checksum": item.checksum()}
    except OSError as error:
        raise CodecError(f"{item.path} cannot be read: {error.strerror}.") from None


def _failure(item: Recording, reason: str) -> str:
    """Return the reason with the recording's file, and with its name if that file holds several."""
    for name in map(terminal.message, (item.path, item.name)):
        reason = reason if name in reason else f"{name}: {reason}"
    return reason


def _encode_blocks(model: Model, blocks: Counted, bandwidth: float | None) -> Encoded:
    scales, codes = [], []
    for scale, parts in model.encode_blocks(blocks, model.config.codebooks_at(bandwidth)):
        scales.append(scale)
        codes.extend(parts)
    return Encoded(np.concatenate(codes).T, blocks.length, np.array(scales) if model.config.loudness_scale else None)
