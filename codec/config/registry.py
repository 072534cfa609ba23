"""Finding quantizers, discriminators, losses and families by the names that configs give them."""

import dataclasses
import pkgutil
import re
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any, ClassVar, Generic, Self, TypeVar, get_type_hints

from pydantic import create_model, model_validator

from codec.config.section import Section
from codec.errors import CodecError

Entry = TypeVar("Entry", bound=type)


def is_built_in(entry: type) -> bool:
    """Whether the class is this package's own, and not a user's."""
    return entry.__module__.startswith("codec.")


class Registry(Generic[Entry]):
    """Classes by name. A built-in one is a file in `package`, or a folder's `model.py`, imported when first needed."""

    def __init__(self, noun: str, package: str) -> None:
        self.noun, self._package = noun, package
        self._classes: dict[str, Entry] = {}
        self._imported = False

    def register(self, name: str) -> Callable[[Entry], Entry]:
        """A class decorator. A user's class may be registered again, as happens when a notebook's cell is rerun."""
        if not isinstance(name, str) or not re.fullmatch("[a-z][a-z0-9_]*", name):
            raise CodecError(f"A {self.noun}'s name must be lower-case letters, digits and _, not {name!r}.")

        def add(entry: Entry) -> Entry:
            if not is_built_in(entry) and name in self.names() and is_built_in(self._classes[name]):
                raise CodecError(f"The {self.noun} {name} is built in. Register yours under another name.")
            self._classes[name] = entry
            return entry

        return add

    def names(self) -> list[str]:
        if not self._imported:
            for module in pkgutil.iter_modules(import_module(self._package).__path__):
                import_module(f"{self._package}.{module.name}" + (".model" if module.ispkg else ""))
            self._imported = True
        return sorted(self._classes)

    def find(self, name: Any) -> Entry:
        """Raises ValueError, which the schema reports with the key that it was reading."""
        if name not in self.names():
            raise ValueError(
                f"there is no {self.noun} called {name!r}. The choices are {', '.join(self.names())}. A program "
                "with its own must register it (codec.extend.register) before it trains or loads"
            )
        return self._classes[name]


QUANTIZERS = Registry[Any]("quantizer", "codec.quantizers")
DISCRIMINATORS = Registry[Any]("discriminator", "codec.discriminators")
LOSSES = Registry[Any]("loss", "codec.losses")
FAMILIES = Registry[Any]("family", "codec.families")


class Choice(Section):
    """A section whose `kind` names a registered dataclass, and whose other keys are that class's fields."""

    kind: str

    registry: ClassVar[Registry]
    supplied: ClassVar[tuple[str, ...]] = ()
    """The fields that `build` is given, which are therefore not keys."""
    chosen: ClassVar[Any] = None
    _sections: ClassVar[dict[tuple[type, type], Any]] = {}

    @classmethod
    def for_values(cls, values: Any) -> type[Self]:
        if cls.chosen is not None or not isinstance(values, Mapping):
            return cls
        if "kind" not in values and cls.model_fields["kind"].is_required():
            raise ValueError(f"kind is missing. The choices are {', '.join(cls.registry.names())}")
        chosen = cls.registry.find(values.get("kind", cls.model_fields["kind"].default))
        if (cls, chosen) not in cls._sections:
            section: Any = create_model(chosen.__name__, __base__=cls, **cls._keys_of(chosen))
            section.chosen = chosen
            cls._sections[cls, chosen] = section
        return cls._sections[cls, chosen]

    @classmethod
    def _keys_of(cls, chosen: Any) -> dict[str, Any]:
        keys, annotations = {}, get_type_hints(chosen, include_extras=True)
        for field in dataclasses.fields(chosen):
            # `parent` and `name` are Flax's own.
            if field.name not in (*cls.supplied, "parent", "name") and field.metadata.get("config_key", True):
                default = ... if field.default is dataclasses.MISSING else field.default
                keys[field.name] = (annotations[field.name], default)
        return keys

    @model_validator(mode="wrap")
    @classmethod
    def _as_the_chosen_kind(cls, values: Any, validate: Callable[[Any], Self]) -> Self:
        if isinstance(values, str):
            raise ValueError(f"write this as a section with a kind, such as {{kind: {values}}}")
        section = cls.for_values(values)
        return validate(values) if section is cls else section.model_validate(values)

    def build(self, **supplied: Any) -> Any:
        """An instance of the chosen class."""
        own = {key: getattr(self, key) for key in type(self).model_fields if key not in self._common_keys()}
        return self.chosen(**own, **supplied)

    @classmethod
    def _common_keys(cls) -> Mapping[str, Any]:
        base: Any = cls.__base__
        return base.model_fields

    def __reduce__(self) -> tuple[Any, ...]:
        """The class was made at run time, so a pickle holds the values and validates them again."""
        base: Any = type(self).__base__
        return base.model_validate, (self.model_dump(),)
