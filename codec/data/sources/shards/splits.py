"""Choosing among a dataset's splits, which show in the names of its shards and of their folders."""

import re
from collections.abc import Sequence
from pathlib import Path

from codec.data.sources.lists.entries import warn
from codec.errors import CodecError

_ALL, _TRAIN = "all", "train"
_SPLIT = re.compile(
    r"(?<![a-z])(train(?:ing)?|val(?:id(?:ation)?)?|dev(?:el(?:opment)?|test)?|test(?:ing)?|eval(?:uation)?)(?![a-z])"
)


def named_in(source: Path) -> tuple[Path, str]:
    """The path and the word of `PATH@WORD`. The word is "" if there is none."""
    if source.exists() or "@" not in source.name:
        return source, ""
    path, _, word = str(source).rpartition("@")
    return Path(path), word


def chosen(source: object, names: Sequence[str], word: str, ask: bool) -> list[str]:
    """Those of the `names`, which are paths within `source`, that `source@word` means.

    Unless `word` names a split, that is the train split, or else what belongs to no split. With `ask`, it is an error
    to leave such a choice open.
    """
    if word.lower() == _ALL:
        return list(names)
    if word:
        pattern, split = re.compile(rf"(?<![a-z]){re.escape(_spaced(word))}(?![a-z])"), _split_of(word)
        having = [name for name in names if pattern.search(_spaced(name)) and split in ("", _split_of(name))]
        if not having:
            raise CodecError(f"No shard in {source} has the split {word} in its path. {_choices(source, names)}")
        names = having
    splits = set(map(_split_of, names))
    if len(splits) == 1:
        return list(names)
    default = _TRAIN if _TRAIN in splits else ""
    if ask or default not in splits:
        raise CodecError(f"{source} has several splits. {_choices(source, names)}")
    taken = [name for name in names if _split_of(name) == default]
    others = sorted({*names} - {*taken})
    warn(
        f"Took {'the train split' if default else 'what names no split'} of {source} ({_count(taken)}), and "
        f"passed over {_count(others)}, such as {others[0]}. {_choices(source, names)}"
    )
    return taken


def _spaced(name: str) -> str:
    """In lower case, with the words of `speechTest` and of `testset` apart."""
    return re.sub(r"(?<=[a-z])(?=[A-Z]|(set|data|split)s?(?![a-z]))", "_", name).lower()


def _split_of(name: str) -> str:
    """The last word in a path that names a split, so that a file's name outranks its folder's. It may be ""."""
    return ["", *_SPLIT.findall(_spaced(name))][-1].replace("training", _TRAIN)


def _choices(source: object, names: Sequence[str]) -> str:
    spelled = {["", *_SPLIT.findall(_spaced(name))][-1] for name in names} - {""}
    options = "".join(f"{source}@{split}, " for split in sorted(spelled))
    return f"To choose, give {options}{source}@WORD for another word in a path such as {names[0]}, or {source}@{_ALL}."


def _count(names: Sequence[str]) -> str:
    return f"{len(names):,} shard{'' if len(names) == 1 else 's'}"
