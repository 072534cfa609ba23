"""From a preset or a YAML file, and overrides, to a checked config."""

import reprlib
from collections.abc import Iterable, Iterator, Mapping
from functools import reduce
from pathlib import Path
from typing import Any, TypeVar, get_args

import yaml
from pydantic import BaseModel, ValidationError

from codec.config import yaml_text
from codec.config.architecture import ModelConfig
from codec.config.schema import Config
from codec.config.section import unknown_key
from codec.errors import CodecError

Schema = TypeVar("Schema", bound=BaseModel)

_PROBLEMS_SHOWN = 10
_INSTALLED = Path(__file__).parent / "presets"
PRESETS = _INSTALLED if _INSTALLED.is_dir() else Path(__file__).parents[2] / "configs"


def preset_names() -> list[str]:
    return sorted(path.stem for path in PRESETS.glob("*.yaml"))


def is_for_fine_tuning(name: str | None) -> bool:
    return name in preset_names() and str(name).startswith("finetune_")


def resolve(name: str | Path, overrides: Iterable[str] = (), *layers: Mapping[str, Any]) -> Config:
    """Read a preset or a YAML file, merge `layers` into it, and then `key=value` overrides."""
    return layered(Config, overrides, read_values(name), *layers)


def layered(schema: type[Schema], overrides: Iterable[str], *layers: Mapping[str, Any]) -> Schema:
    """Merge `layers` in order, and then `key=value` overrides, and check the result against `schema`."""
    return validate(schema, merged(overrides, *layers))


def merged(overrides: Iterable[str], *layers: Mapping[str, Any]) -> dict[str, Any]:
    """What `layered` checks."""
    return reduce(_merge, (*layers, *map(parse_override, overrides)), {})


def resolve_model(name: str | Path) -> ModelConfig:
    """The `model` section alone of a preset or a YAML file."""
    return validate(ModelConfig, read_values(name).get("model", {}), f"{name}, under model")


def validate(schema: type[Schema], values: Any, origin: str = "") -> Schema:
    """`values` as a `schema`. The error lists each wrong key, after `origin`, which says where they came from."""
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        # A tuple whose items are all wrong is also reported as too short, which would only mislead.
        problems = [problem for problem in error.errors() if problem["type"] != "too_short"] or error.errors()
        lines = dict.fromkeys(_describe(schema, values, problem) for problem in problems)
        raise CodecError((f"{origin}: " if origin else "") + "\n  ".join(list(lines)[:_PROBLEMS_SHOWN])) from None


def dump(config: BaseModel) -> str:
    return yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False, allow_unicode=True)


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested sections as one mapping with dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {prefix + key: value}
    return flat


def differences(first: BaseModel, second: BaseModel) -> dict[str, tuple[Any, Any]]:
    """Both values of each dotted key on which two configs differ."""
    old = flatten(first.model_dump(mode="json"))
    new = flatten(second.model_dump(mode="json"))
    return {key: (old.get(key), new.get(key)) for key in old | new if old.get(key) != new.get(key)}


def parse_override(text: str) -> dict[str, Any]:
    """`train.steps=5` as {"train": {"steps": "5"}}. Scalars stay text, for the schema to interpret."""
    key, equals, raw = text.partition("=")
    if not equals or not key or key.count(".") > yaml_text.MAX_DEPTH:
        raise CodecError(f"{_shortened(text)} is not an override. Write key=value, such as train.steps=1000.")
    try:
        value = yaml_text.load(raw, key)
    except CodecError:
        raise CodecError(f"Cannot read the value in {_shortened(text)}. Write a list as [1,2,3].") from None
    for part in reversed(key.split(".")):
        value = {part: value}
    return value


def read_values(name: str | Path, parents: tuple[Path, ...] = (), default_base: str | None = None) -> dict[str, Any]:
    """What a preset or a YAML file says, unchecked. `parents` are the files that extend it.

    A user's file that extends nothing extends `default_base`.
    """
    folder = parents[-1].parent if parents else Path()
    path = PRESETS / f"{name}.yaml" if name in preset_names() else folder / Path(name).expanduser()
    if not path.is_file():
        raise CodecError(f"{name} is neither a YAML file nor a preset. The presets are {', '.join(preset_names())}.")
    if path.resolve() in parents:
        raise CodecError(f"{path} extends itself.")
    if len(parents) > yaml_text.MAX_DEPTH:
        raise CodecError(f"{parents[0]} extends a chain of more than {yaml_text.MAX_DEPTH} files.")
    with path.open("rb") as file:
        values = yaml_text.load(file.read(yaml_text.MAX_BYTES + 1), path) or {}
    if not isinstance(values, dict):
        raise CodecError(f"{path} must hold sections such as `model:` and `train:`.")
    base = values.pop("extends", None if name in preset_names() else default_base)
    if base is None:
        return values
    return _merge(read_values(str(base), (*parents, path.resolve()), default_base), values)


def _merge(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    values = dict(base)
    for key, value in changes.items():
        both_nested = isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
        values[key] = _merge(base[key], value) if both_nested else value
    return values


def _describe(schema: type[BaseModel], values: Any, problem: Mapping[str, Any]) -> str:
    """One of Pydantic's errors as a sentence that names the dotted key."""
    key = ".".join(map(str, problem["loc"]))
    if problem["type"] == "extra_forbidden":
        choices, name = _section_at(schema, values, problem["loc"][:-1]).model_fields, str(problem["loc"][-1])
        inside = [
            f"{section}.{name}"
            for section, field in choices.items()
            if name in getattr(field.annotation, "model_fields", ())
        ]
        return unknown_key(".".join(map(str, problem["loc"][:-1])), name, list(choices), inside) + "."
    if problem["type"] == "value_error":
        return (f"{key}: " if key else "") + f"{problem['ctx']['error']}."
    if problem["type"] == "missing":
        return f"{key} is missing."
    expected = {
        "tuple_type": "Input should be a list, such as [1,2]",
        "model_type": "Input should be a section of keys",
    }
    message = expected.get(problem["type"], problem["msg"])
    if problem["type"] in ("too_short", "too_long"):
        message = message.replace("Tuple", "The list").replace(" after validation", "")
    return f"{key}={_shortened(problem['input'])}: {message}."


def _shortened(value: Any) -> str:
    printer = reprlib.Repr()
    printer.maxstring, printer.maxlevel = 200, 3
    return printer.repr(value)


def _section_at(schema: Any, values: Any, path: Iterable[str | int]) -> type[BaseModel]:
    """The class that read the values at `path`."""
    for part in path:
        if isinstance(part, str):
            schema = next(_sections_in(schema.for_values(values).model_fields[part].annotation))
        values = values[part]
    return schema.for_values(values)


def _sections_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for inner in get_args(annotation):
        yield from _sections_in(inner)
