"""What every section of a config has in common, and the kinds of number that sections share."""

import difflib
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Annotated, Any, Self, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator

MAX_COUNT = 2_000_000_000
"""Steps and examples are numbered in 32 bits on the devices."""
Count = Annotated[int, Field(ge=0, le=MAX_COUNT)]
PositiveCount = Annotated[int, Field(gt=0, le=MAX_COUNT)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @classmethod
    def for_values(cls, values: Any) -> type[Self]:
        """The class that reads these values. It differs from this one where a key chooses among kinds of section."""
        return cls

    @field_validator("*", mode="before")
    @classmethod
    def _read_numbers(cls, value: Any, info: ValidationInfo) -> Any:
        """YAML's scalars arrive as text, and only a key that takes numbers makes a number of one."""
        if not _takes_numbers(cls, info.field_name):
            return value
        return [_number(item) for item in value] if isinstance(value, list) else _number(value)


def unknown_key(section: str, name: str, choices: Sequence[str], meant: Sequence[str] = ()) -> str:
    """What to say of a key that its section lacks. `meant` are better guesses than a similar spelling."""
    close = meant or difflib.get_close_matches(name, choices, n=1)
    hint = f" Did you mean {close[0]}?" if close else ""
    return f"Unknown key {section + '.' if section else ''}{name}.{hint} The keys there are {', '.join(choices)}"


@cache
def _takes_numbers(section: type[BaseModel], key: str) -> bool:
    def numeric(annotation: Any) -> bool:
        return annotation in (int, float) or type(annotation) is int or any(map(numeric, get_args(annotation)))

    return numeric(section.model_fields[key].annotation)


def _number(value: Any) -> Any:
    """`0100` is a hundred, `1e5` a hundred thousand. Text that is no number is left for the schema to refuse."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, str):
        with suppress(ValueError):
            return int(value, 0 if value.startswith(("0x", "0b")) else 10)
        with suppress(ValueError):
            return float(value.lower().replace(".nan", "nan").replace(".inf", "inf"))
    return value
