"""Which recordings are held out for validation."""

import hashlib
import os
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from operator import attrgetter

from codec.data.corpus import Recording

_TOUCHING_SECONDS = 0.002
"""Segments that follow each other may overlap by this much, as their times are rounded."""
Key = Callable[[Recording], str]
"""Gives the identity that a recording's side follows from."""
_WHOLE: Key = attrgetter("whole_identity")


def held_out(
    recordings: Sequence[Recording], share: float, known: Mapping[str, bool] | None = None, key: Key = _WHOLE
) -> list[bool]:
    """Whether each recording is held out. That follows from its identity, so it holds as a corpus grows or moves.

    Segments go by the identity of the recording that they were cut from, and so all fall on one side.

    A small corpus may have no recording on one side. One then crosses over, and which one depends on the others. So a
    run remembers the sides, and gives them as `known`, by `whole_identity`.
    """
    return _draw(list(map(key, recordings)), share, known or {})


def held_out_by_name(recordings: Sequence[Recording], share: float) -> list[bool]:
    """The rule of version 1 runs, and of the bundled sample, whose names never change."""
    return _draw([item.name for item in recordings], share, {})


def overlapping(recordings: Sequence[Recording], others: Sequence[Recording], key: Key = _WHOLE) -> list[bool]:
    """Whether each recording shares audio with one of `others`: as a copy, as a part, or as the whole."""
    identities = {item.identity for item in others}
    spans = defaultdict(list)
    for item in sorted(others, key=lambda item: item.offset):
        spans[key(item)].append((item.offset, item.offset + item.seconds))
    starts = {whole: [start for start, _ in own] for whole, own in spans.items()}
    latest_ends = {whole: list(accumulate((end for _, end in own), max)) for whole, own in spans.items()}

    def overlaps(item: Recording) -> bool:
        if (whole := key(item)) not in spans:
            return False
        begun = bisect_left(starts[whole], item.offset + item.seconds - _TOUCHING_SECONDS)
        return begun > 0 and latest_ends[whole][begun - 1] > item.offset + _TOUCHING_SECONDS

    return [item.identity in identities or overlaps(item) for item in recordings]


def _draw(keys: Sequence[str], share: float, known: Mapping[str, bool]) -> list[bool]:
    draws = {key: _uniform(key) for key in dict.fromkeys(keys)}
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
