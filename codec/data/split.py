"""Which recordings are held out for validation."""

import hashlib
import os
from collections.abc import Mapping, Sequence

from codec.data.corpus import Recording


def held_out(recordings: Sequence[Recording], share: float, known: Mapping[str, bool] | None = None) -> list[bool]:
    """Whether each recording is held out. That follows from its identity, so it holds as a corpus grows or moves.

    A small corpus may have no recording on one side. One then crosses over, and which one depends on the others. So a
    run remembers the sides, and gives them as `known`, by identity.
    """
    return _draw([item.identity for item in recordings], share, known or {})


def held_out_by_name(recordings: Sequence[Recording], share: float) -> list[bool]:
    """The rule of version 1 runs, and of the bundled sample, whose names never change."""
    return _draw([item.name for item in recordings], share, {})


def _draw(keys: Sequence[str], share: float, known: Mapping[str, bool]) -> list[bool]:
    draws = {key: _uniform(key) for key in keys}
    if share == 0 or len(draws) == 1:
        return [False] * len(keys)
    held = {key: known.get(key, draw < share) for key, draw in draws.items()}
    newcomers = [key for key in draws if key not in known]
    if newcomers and not any(held.values()):
        held[min(newcomers, key=draws.__getitem__)] = True
    if all(held.values()):
        held[max(newcomers or draws, key=draws.__getitem__)] = False
    return [held[key] for key in keys]


def _uniform(key: str) -> float:
    return int.from_bytes(hashlib.sha256(os.fsencode(key)).digest()[:8]) / 2**64
