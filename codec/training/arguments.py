"""The arguments of `codec.train`, checked and turned into the request that a command line would make."""

import os
import reprlib
import sys
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import yaml

from codec.config.resolve import flatten
from codec.data.sources import arrays
from codec.data.sources.arrays import Pairs
from codec.errors import CodecError
from codec.losses.objective import OwnLosses
from codec.training.request import Request

PathOrName = str | os.PathLike[str]
Audio = PathOrName | Sequence[PathOrName] | Pairs


def request(
    recipe: PathOrName | None,
    data: Audio | None,
    valid: Audio | None,
    init: PathOrName | None,
    preset: PathOrName | None,
    overrides: Mapping[str, Any] | Sequence[str] | None,
    losses: OwnLosses | None,
) -> Request:
    """The arguments are those of `codec.train`. Arrays are only recognised here, and are checked when indexed."""
    if preset is not None and init is None:
        raise CodecError(f'preset describes the model given as init. To train a preset: codec.train("{preset}")')
    data_section: dict[str, Any] = {}
    in_memory: dict[str, Pairs] = {}
    if data is not None:
        data_section["sources"] = _sources(data, "data", in_memory)
    if valid is not None:
        data_section["valid"], *others = _sources(valid, "valid", in_memory)
        if others:
            raise CodecError(f"valid takes one source, not {1 + len(others)}. Name a folder or a file list.")
    return Request(
        recipe=name_of(recipe, "recipe", "a preset, a YAML file or a run"),
        overrides=as_overrides(overrides),
        data=data_section,
        init=name_of(init, "init", "a run, a checkpoint, a hub id, or a folder that model.save wrote"),
        preset=name_of(preset, "preset", "a preset or a YAML file"),
        arrays=in_memory,
        losses=losses,
    )


def as_overrides(given: Mapping[str, Any] | Sequence[str] | None) -> list[str]:
    """Overrides as the `key=value` text of a command line, so that one set of rules and messages serves both."""
    if isinstance(given, Mapping):
        # Inside a list, a scalar gets the quotes that it needs and no end-of-document mark.
        in_list: Any = partial(yaml.safe_dump, default_flow_style=True, width=sys.maxsize)
        return [f"{key}={in_list([value]).strip()[1:-1]}" for key, value in flatten(_plain(given)).items()]
    listed = [] if given is None else [given] if isinstance(given, str) else given
    if not isinstance(listed, Sequence) or not all(isinstance(item, str) for item in listed):
        raise CodecError(
            'overrides must be a mapping, as in {"train.steps": 500}, or a list, as in ["train.steps=500"], not '
            f"{reprlib.repr(given)}."
        )
    return list(listed)


def _plain(value: Any, *path: str) -> Any:
    """`value` in the built-in types that YAML has. `path` leads to it, for the error."""
    if getattr(value, "ndim", None) == 0:
        return str(np.asarray(value)[()])  # As its shortest text, a float32 0.1 does not become 0.10000000149.
    if hasattr(value, "ndim") or isinstance(value, list | tuple | range):
        return [_plain(item, *path) for item in value]
    if isinstance(value, Mapping):
        return {str(name): _plain(item, *path, str(name)) for name, item in value.items()}
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if value is None or type(value) in (bool, int, float, str):
        return value
    raise CodecError(
        f"{'.'.join(path)}={reprlib.repr(value)}: give a number, a string, a path, None, or a list of those."
    )


def name_of(given: PathOrName | None, argument: str, expected: str) -> str | None:
    """A string or a path as a string."""
    if given is None:
        return None
    if not isinstance(given, str | os.PathLike):
        raise CodecError(f"{argument} must be a string or a path that names {expected}, not {type(given).__name__}.")
    if not (name := os.fspath(given)):
        raise CodecError(f"{argument} is an empty string. It must name {expected}.")
    return name


def _sources(audio: Any, argument: str, in_memory: dict[str, Pairs]) -> list[str]:
    """The sources as a config lists them. Arrays are one source, which is added to `in_memory` under its name."""
    if isinstance(audio, str | os.PathLike):
        return [_source(audio, argument)]
    if isinstance(audio, Mapping) or not (hasattr(audio, "__len__") and hasattr(audio, "__getitem__")):
        raise CodecError(
            f"{argument} must be a source, or a sequence of sources or of (array, sample rate) pairs, not "
            f"{type(audio).__name__}. Clips are drawn at random, so it needs len() and indexing, as a list has."
        )
    if getattr(audio, "shape", None) == () or len(audio) == 0:
        raise CodecError(f"{argument} is empty. Give sources, or (array, sample rate) pairs.")
    if isinstance(arrays.item_at(audio, 0, f"{argument}[0]"), str | os.PathLike):
        return [_source(audio[position], f"{argument}[{position}]") for position in range(len(audio))]
    in_memory[arrays.PREFIX + argument] = audio
    return [arrays.PREFIX + argument]


def _source(source: Any, argument: str) -> str:
    if not isinstance(source, str | os.PathLike):
        raise CodecError(f"{argument} is not a source, as the first item is. Give sources or pairs, but not a mix.")
    return str(name_of(source, argument, "a source"))
