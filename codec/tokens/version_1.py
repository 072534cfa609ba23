"""Tying the rows of a version 1 index to their recordings. Those rows have only a name, a size and a time."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from codec.data.corpus import Recording
from codec.tokens.header import Row
from codec.tokens.index import stamp, whereabouts

_SPOT_CHECKS = 3


def adopt(
    old: Mapping[str, Row], recordings: Sequence[Recording], source: str, has_codes: Callable[[Recording, Row], bool]
) -> None:
    """Give each such row its recording's whereabouts, if the source holds it. `has_codes` encodes it and compares.

    Another corpus can have the same names, sizes and times, so a few rows are checked, and all if one of those fails.
    """
    claims = defaultdict[str, list[Recording]](list)
    for item in recordings if old else ():
        # A name is the end of a path. How much of it depends on what else the list held.
        parts = Path(item.location).parts
        for name in old.keys() & {item.name, *("/".join(parts[start:]) for start in range(1, len(parts)))}:
            claims[name].append(item)
    likely = [name for name, own in claims.items() if len(own) == 1 and stamp(own[0].path) == old[name]["source_stamp"]]
    spots = sorted(likely, key=lambda name: old[name]["length"])[:_SPOT_CHECKS]
    trusted = set(likely) if all(has_codes(claims[name][0], old[name]) for name in spots) else set()

    for name, own in claims.items():
        same_size = (item for item in own if (stamp(item.path) or [-1])[0] == old[name]["source_stamp"][0])
        if match := next((item for item in same_size if name in trusted or has_codes(item, old[name])), None):
            old[name] |= whereabouts(match) | {"source": source}
    # If this is the corpus that made the rows, the rest of its names are of recordings that have changed.
    unmatched = [name for name in claims if "path" not in old[name]]
    if 2 * len(unmatched) <= len(claims):
        for name in unmatched:
            for item in (item for item in claims[name] if item.name == name):
                old[name] |= whereabouts(item) | {"source": source, "identity": "changed"}
