"""Word errors between two texts."""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np

_TAGS = re.compile(r"<[^<>\s]*>|\[[^\[\]]*\]")
_APOSTROPHES = str.maketrans("\N{RIGHT SINGLE QUOTATION MARK}\N{MODIFIER LETTER APOSTROPHE}", "''")


def normalised(text: str) -> list[str]:
    """The words of a text, without case, punctuation or tags such as `[noise]`. An apostrophe within a word stays."""
    # Soft hyphens, joiners and marks of direction are invisible, and stand within words. Only one of them parts two.
    text = "".join(c for c in text.replace("\N{ZERO WIDTH SPACE}", " ") if unicodedata.category(c) != "Cf")
    text = _TAGS.sub(" ", unicodedata.normalize("NFKC", text).casefold().translate(_APOSTROPHES))
    letters = (letter if letter == "'" or unicodedata.category(letter)[0] in "LMN" else " " for letter in text)
    return [word for part in "".join(letters).split() if (word := part.strip("'"))]


def errors(said: Sequence[str], heard: Sequence[str]) -> int:
    """The fewest substitutions, deletions and insertions that turn the words that were said into those heard."""
    positions, candidates = np.arange(len(heard) + 1), np.array(heard, str)
    costs = positions
    for word in said:
        deleted = costs + 1
        deleted[1:] = np.minimum(deleted[1:], costs[:-1] + (candidates != word))
        # Each insertion costs one more than the entry to its left.
        costs = np.minimum.accumulate(deleted - positions) + positions
    return int(costs[-1])
