"""A corpus as code arrays: a `.npy` file for each recording, and an index."""

import json
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np

from codec import files
from codec.coding import recordings
from codec.coding.encoded import Encoded
from codec.coding.model import Model
from codec.coding.passes import ROWS
from codec.data.audio import conform
from codec.data.corpus import Corpus, Recording
from codec.errors import CodecError

FORMAT, VERSION = "encodec-jax tokens", 1
HEADER, INDEX, FAILED = "tokens.json", "index.jsonl", "failed.txt"
_BATCHED_SECONDS = 30
"""Recordings up to this long are coded several at a time. Longer ones go through in blocks."""


def tokenize(
    model: Model, corpus: Corpus, folder: Path, bandwidth: float | None, progress: Callable[[float, float], None]
) -> tuple[int, int, list[str]]:
    """Returns how many recordings were coded, how many were there already, and why others failed.

    `progress` is told the seconds of audio done, and those to do in all.
    """
    with files.locked(folder):
        _claim(model, folder, bandwidth)
        rows = {row["name"]: row for row in files.read_rows(folder / INDEX) if (folder / row["codes"]).is_file()}
        files.write_rows(folder / INDEX, rows.values())
        todo = [item for item in corpus.recordings if rows.get(item.name, {}).get("source_stamp") != _stamp(item)]
        done, total = 0.0, sum(item.seconds for item in todo)
        failures, coded = list(corpus.left_out), 0
        with (folder / INDEX).open("a") as index:
            for item, result in _on_all_devices(model, todo, bandwidth):
                if isinstance(result, Encoded):
                    rows[item.name], coded = _store(model, folder, item, result), coded + 1
                    print(json.dumps(rows[item.name]), file=index, flush=True)
                else:
                    failures.append(result)
                progress(done := done + item.seconds, total)
        files.write_rows(folder / INDEX, (rows[name] for name in sorted(rows)))
        files.write_text(folder / FAILED, "".join(f"{reason}\n" for reason in sorted(failures)))
    return coded, len(corpus.recordings) - len(todo), failures


def _stamp(item: Recording) -> list[int]:
    """Changes when the recording does, and not when it is only moved."""
    status = Path(item.path).stat()
    return [status.st_size, int(status.st_mtime)]


def _claim(model: Model, folder: Path, bandwidth: float | None) -> None:
    config = model.config
    header = {
        "format": FORMAT,
        "version": VERSION,
        "model": "-".join(model._fingerprint),
        "codebooks": config.codebooks_at(bandwidth),
        "codebook_size": config.codebook_size,
        "sample_rate": config.sample_rate,
        "hop": config.hop,
    }
    if (folder / HEADER).exists():
        stored = json.loads((folder / HEADER).read_bytes())
        if changed := [key for key in header if stored.get(key) != header[key]]:
            raise CodecError(f"{folder} holds tokens that differ in {', '.join(changed)}. Choose another folder.")
    elif taken := [name for name in (INDEX, FAILED, "codes") if (folder / name).exists()]:
        raise CodecError(
            f"{folder} does not hold tokens, and they would overwrite its {taken[0]}. Choose another folder."
        )
    files.write_text(folder / HEADER, json.dumps(header, indent=2) + "\n")


def _store(model: Model, folder: Path, item: Recording, encoded: Encoded) -> dict[str, Any]:
    name = f"codes/{item.name}.npy"
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    with files.new_file(folder / name) as draft, draft.open("wb") as file:
        np.save(file, np.ascontiguousarray(encoded.codes, np.int16 if model.config.bits < 16 else np.int32))
    scales = None if encoded.scales is None else encoded.scales.tolist()
    shape = {"frames": encoded.codes.shape[1], "length": encoded.length, "scales": scales}
    return {"name": item.name, "codes": name, **shape, "source_stamp": _stamp(item)}


def _on_all_devices(
    model: Model, todo: Sequence[Recording], bandwidth: float | None
) -> Iterator[tuple[Recording, Encoded | str]]:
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

    def work(group: list[Recording]) -> list[tuple[Recording, Encoded | str]]:
        with jax.default_device(local.device):
            return _encode(local.model, group, bandwidth)

    pool = ThreadPoolExecutor(jax.local_device_count(), initializer=claim_device)
    try:
        for results in pool.map(work, groups):
            yield from results
    finally:
        pool.shutdown(cancel_futures=True)


def _encode(model: Model, group: list[Recording], bandwidth: float | None) -> list[tuple[Recording, Encoded | str]]:
    results: list[tuple[Recording, Encoded | str]] = []
    clips = {}
    for item in group:
        blocks = conform(item.blocks(), item.sample_rate, model.sample_rate, model.channels, item.path)
        try:
            if len(group) == 1:
                results.append((item, _encode_blocks(model, recordings.Counted(blocks), bandwidth)))
            else:
                clips[item] = np.concatenate(list(blocks)).T
        except CodecError as error:
            results.append((item, str(error) if item.path in str(error) else f"{item.path}: {error}"))
    return [*results, *zip(clips, model.encode(list(clips.values()), bandwidth), strict=True)]


def _encode_blocks(model: Model, blocks: recordings.Counted, bandwidth: float | None) -> Encoded:
    scales, codes = [], []
    for scale, parts in recordings.encode(model._engine, blocks, model.config.codebooks_at(bandwidth)):
        scales.append(scale)
        codes.extend(parts)
    return Encoded(np.concatenate(codes).T, blocks.length, np.array(scales) if model.config.loudness_scale else None)
