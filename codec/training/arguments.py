"""The arguments of `codec.train`, checked and turned into the request that a command line would make."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from codec.data.sources import arrays
from codec.data.sources.arrays import Pairs
from codec.errors import CodecError
from codec.losses.objective import OwnLosses
from codec.training.overrides import as_overrides
from codec.training.request import Request

Place = str | os.PathLike[str]
Audio = Place | Sequence[Place] | Pairs


def request(
    recipe: Place | None,
    data: Audio | None,
    valid: Audio | None,
    init: Place | None,
    preset: Place | None,
    overrides: Mapping[str, Any] | Sequence[str] | None,
    losses: OwnLosses | None,
) -> Request:
    """The arguments are those of `codec.train`. Arrays are only recognised here, and are checked when indexed."""
    if preset is not None and init is None:
        raise CodecError(f'preset describes the model given as init. To train a preset: codec.train("{preset}")')
    if losses is not None and not isinstance(losses, Mapping):
        raise CodecError(f'losses must be a dict, such as {{"hiss": (function, 1.0)}}, not {type(losses).__name__}.')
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


def name_of(place: Place | None, argument: str, expected: str) -> str | None:
    """A string or a path as a string."""
    if place is None:
        return None
    if not isinstance(place, str | os.PathLike):
        raise CodecError(f"{argument} must be a string or a path that names {expected}, not {type(place).__name__}.")
    if not (name := os.fspath(place)):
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
