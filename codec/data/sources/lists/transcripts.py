"""Finding the column of transcripts in a table that has no header."""

import re
from collections.abc import Sequence

_PHRASE = re.compile(r"[^\W\d][^\w\s]* +\W*[^\W\d]|[^\W\d\x00-\x7f]")
"""Two words, or a letter beyond ASCII, since not every script has spaces."""
_LEAST_VARIETY = 0.9


def most_varied(rows: Sequence[Sequence[str]], columns: Sequence[int]) -> int:
    """The first of `columns` that has about as many different cells as any of them.

    Speakers repeat where texts do not, whereas a text and its normalized form repeat together.
    """
    variety = {column: len({row[column] for row in rows if len(row) > max(columns)}) for column in columns}
    return next(column for column in columns if variety[column] >= _LEAST_VARIETY * max(variety.values()))


def column_of_phrases(rows: Sequence[Sequence[str]], columns: Sequence[int]) -> int | None:
    """The one of `columns` that holds the transcripts, or None if all hold numbers or single words, as labels are."""
    with_phrases = [
        column
        for column in columns
        if 2 * sum(bool(_PHRASE.search(row[column])) for row in rows if column < len(row)) >= len(rows)
    ]
    return most_varied(rows, with_phrases) if with_phrases else None
