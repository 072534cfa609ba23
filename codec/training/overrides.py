"""A program's config overrides as the `key=value` text of a command line, so that the same rules read both."""

import os
import reprlib
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import yaml

from codec.errors import CodecError


def as_overrides(given: Mapping[str, Any] | Sequence[str] | None) -> list[str]:
    """`key=value` strings, from a list of them or from a mapping with dotted keys or nested sections."""
    if given is None:
        return []
    if isinstance(given, Mapping):
        return _from_mapping(given, prefix="")
    if isinstance(given, str):
        return [given]
    if not isinstance(given, Sequence) or not all(isinstance(item, str) for item in given):
        raise CodecError(
            'overrides must be a mapping, as in {"train.steps": 500}, or a list, as in ["train.steps=500"], not '
            f"{reprlib.repr(given)}."
        )
    return list(given)


def _from_mapping(section: Mapping[str, Any], prefix: str) -> list[str]:
    overrides = []
    for name, value in section.items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping):
            overrides += _from_mapping(value, f"{key}.")
        else:
            # Inside a list, a scalar gets the quotes that it needs and no end-of-document mark.
            in_brackets = yaml.safe_dump([_plain(value, key)], default_flow_style=True, width=sys.maxsize).strip()
            overrides.append(f"{key}={in_brackets[1:-1]}")
    return overrides


def _plain(value: Any, key: str) -> Any:
    """`value` in the built-in types that YAML has."""
    dimensions = getattr(value, "ndim", None)
    if dimensions == 0:
        # By way of its shortest text, a float32 0.1 stays 0.1 and does not become 0.10000000149.
        value = float(str(value)) if getattr(value.dtype, "kind", None) == "f" else value.item()
    if dimensions or isinstance(value, list | tuple | range):
        return [_plain(item, key) for item in value]
    if isinstance(value, Mapping):
        return {str(name): _plain(item, key) for name, item in value.items()}
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if value is None or type(value) in (bool, int, float, str):
        return value
    raise CodecError(f"{key}={reprlib.repr(value)}: give a number, a string, a path, None, or a list of those.")
