"""Finding the same audio in another format or at another rate, so that it stays on one side of the validation split."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator

import numpy as np

from codec.data.clips import Excerpt
from codec.data.corpus import Recording
from codec.data.segments import Segment
from codec.errors import CodecError

_RATE, _COMPARED_SECONDS = 4000, 5
_PADDING_SECONDS = 0.15
"""A lossy format may add so much to the start or the end."""
_LEAST_CORRELATION = 0.7
_MOST_CANDIDATES = 16
"""A name or a length that more recordings share is no clue."""


class Twins:
    """Gives twins one `key`. Only recordings with the same name or length are read, and only beside held-out ones."""

    def __init__(self, recordings: Iterable[Recording], settled: Container[str] = ()) -> None:
        """The recordings whose `whole_identity` is `settled` have their sides already, and keep their own keys."""
        wholes = (item.whole if isinstance(item, Segment) else item for item in recordings)
        self._wholes = {item.whole_identity: item for item in wholes}
        self._settled = settled
        self._groups: dict[str, list[str]] = {}
        self._searched: set[str] = set()

    def key(self, item: Recording) -> str:
        """The `whole_identity` of the twin that decides for all: a settled one if there is one."""
        own = item.whole_identity
        if own in self._settled or own not in self._groups:
            return own
        return min(self._groups[own], key=lambda identity: (identity not in self._settled, identity))

    def search(self, held_out: Iterable[Recording], progress: Callable[[], None]) -> bool:
        """Look for the twins of these recordings. Returns whether any new ones were found."""
        wanted = {item.whole_identity for item in held_out} - self._searched
        self._searched |= wanted
        if not wanted or len(set(map(_encoding, self._wholes.values()))) == 1:
            return False
        found = False
        for first, second in self._candidates([self._wholes[identity] for identity in sorted(wanted)]):
            progress()
            pair = first.whole_identity, second.whole_identity
            own, other = (self._groups.get(identity, [identity]) for identity in pair)
            if own is not other and not all(identity in self._settled for identity in pair) and _same(first, second):
                self._groups |= dict.fromkeys(group := own + other, group)
                found = True
        return found

    def _candidates(self, wanted: list[Recording]) -> Iterator[tuple[Recording, Recording]]:
        clues = {clue for item in wanted for clue in _clues(item)}
        having: dict[object, dict[object, list[Recording]]] = defaultdict(lambda: defaultdict(list))
        for item in self._wholes.values():
            for clue in clues.intersection(_clues(item)):
                having[clue][_encoding(item)].append(item)
        for item in wanted:
            lists = [own for clue in _clues(item) for kind, own in having[clue].items() if kind != _encoding(item)]
            others = {other.whole_identity: other for own in lists if len(own) <= _MOST_CANDIDATES for other in own}
            yield from ((item, other) for other in others.values() if _are_as_long(item, other))


def _encoding(item: Recording) -> tuple[str, int]:
    return os.path.splitext(item.name)[1].lower(), item.sample_rate


def _clues(item: Recording) -> list[object]:
    """What a twin is likely to share: the length in milliseconds, or the name with up to two of its folders.

    The name also counts without its last part, since `a.wav` is often saved as `a_16k.flac` or `a.wav.mp3`.
    """
    *folders, name = os.path.splitext(item.name)[0].split("/")
    names = dict.fromkeys([name, re.sub(r"[-_. ][^-_. ]*$", "", name)])
    return [round(1000 * item.seconds), *{(*folders, own)[-count:] for own in names for count in (1, 2, 3)}]


def _are_as_long(first: Recording, second: Recording) -> bool:
    return abs(first.seconds - second.seconds) <= 2 * _PADDING_SECONDS


def _same(first: Recording, second: Recording) -> bool:
    """Whether the waveforms of their starts match, at any delay that a format may add."""
    try:
        products = np.fft.irfft(_unit_spectrum(first) * _unit_spectrum(second).conj())
    except CodecError:
        return False
    delay = round(_PADDING_SECONDS * _RATE)
    return bool(max(products[:delay].max(), products[-delay:].max()) > _LEAST_CORRELATION)


def _unit_spectrum(item: Recording) -> np.ndarray:
    audio = Excerpt(item, 0, _COMPARED_SECONDS).read(_RATE, 1)[:, 0]
    audio = np.diff(audio)  # An offset or a hum would match that of any other recording.
    return np.fft.rfft(audio / (np.linalg.norm(audio) + 1e-9), (_COMPARED_SECONDS + 1) * _RATE)
