"""What a format reads and writes, and how a family adds its own.

A module in a family's folder lists its additions as `FORMATS`. Each is a `Reader` or a `Writer` of this file, a
`transformers.ModelType`, or a `LayerForm` or a `QuantizerForm` of `onnx.forms`.
"""

import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

from codec.bitstream.language import LanguageModels
from codec.config import ModelConfig
from codec.errors import CodecError
from codec.formats.folders import Folder
from codec.formats.weights import WeightsFile
from codec.identity import OWN_NAME, Fingerprint
from codec.nn.interface import Variables

Family = TypeVar("Family", bound=ModelConfig)
_Kind = TypeVar("_Kind")
Limits = Callable[[Any], Mapping[str, bool]]
"""From a family's config to whether it has each trait that a tool lacks. A key continues "a model ..."."""


class Storable(Protocol[Family]):
    """What writing needs of a model."""

    config: Family
    variables: Variables
    name: str
    language_models: LanguageModels

    @property
    def fingerprint(self) -> Fingerprint: ...


class ImportedDiscriminator(NamedTuple):
    settings: dict[str, Any]
    """The keys under `discriminator` that decide its shape."""
    params: Callable[[Variables], Variables]
    """Takes the shapes of the parameters that those settings give, and returns their values."""


@dataclass(frozen=True)
class Imported:
    """What reading gives. The two functions read what only a card, and what only fine-tuning, needs."""

    kind: str
    """What `codec info` calls the source."""
    config: ModelConfig
    variables: Variables
    name: str = OWN_NAME
    language_models: LanguageModels = field(default_factory=LanguageModels)
    credit: Callable[[], dict[str, str]] = dict
    discriminator: Callable[[], ImportedDiscriminator | None] = lambda: None


@dataclass(frozen=True)
class Reader:
    """Reads the checkpoints of a family's own PyTorch packages."""

    landmark: str
    """A regular expression for the start of a tensor's name by which they are known, after any wrapper's prefix."""
    read: Callable[[WeightsFile, str | None], Imported]
    """Takes the file, and the preset if the user gave one."""
    precedence: int = 0
    """If a file has the landmarks of several readers, as a relative's may, the highest reads it."""
    files: tuple[str, ...] = ()
    """Where a folder without a config.json keeps the checkpoint."""
    read_folder: Callable[[Folder, dict[str, Any], str | None], Imported | None] = lambda *_: None
    """Takes a folder, its config.json and any preset. Returns None if that config is another tool's."""
    presets: Mapping[str, ModelConfig] = field(default_factory=dict)
    """Architectures that `--preset` takes besides those of the training presets."""


@dataclass(frozen=True)
class Writer:
    """One choice of `codec convert --to`."""

    name: str
    write: Callable[[Any, Path], None]
    """Takes a `Storable` in which `obstacle` has found nothing, and a path that does not exist yet."""
    family: type[ModelConfig] | None = None
    """The only family that it takes, if there is one."""
    limits: Limits = lambda _: {}
    suffixes: tuple[str, ...] = ()
    """Those that its file may have. The first chooses it when `--to` is not given. With none, it writes a folder."""
    other_suffixes: tuple[str, ...] = ()
    """Those of the tool's other kinds of file, which nothing that is written may have."""
    library: str = ""
    usage: str = ""
    """For a folder's card: the library that loads it, and Python code that does so."""

    def obstacle(self, config: ModelConfig) -> str | None:
        return obstacle_in(config, self.family, self.limits) if self.family else None


def translate(origin: object, key: str, value: Any, choices: dict[Any, Any]) -> Any:
    """Our value for another tool's setting."""
    for theirs, ours in choices.items():
        if value == theirs:
            return ours
    raise CodecError(
        f"{origin} has {key}={value!r}, which is not supported. Supported: {', '.join(map(repr, choices))}."
    )


def declared(kind: type[_Kind]) -> list[_Kind]:
    """What the families list of this kind. The first call imports them whole, which a native model does not need."""
    return [entry for entry in _all_declared() if isinstance(entry, kind)]


@cache
def _all_declared() -> list[object]:
    families = import_module("codec.families")
    modules = pkgutil.walk_packages(families.__path__, f"{families.__name__}.")
    return [entry for module in modules for entry in getattr(import_module(module.name), "FORMATS", ())]


def obstacle_in(config: ModelConfig, family: type[ModelConfig], limits: Limits = lambda _: {}) -> str | None:
    """What keeps a tool for this family from expressing the model, in words that continue "a model ...".

    Such a tool has the family's own encoder, quantizer and decoder, and one sample rate.
    """
    if type(config) is not family:  # A subclass may have any layers.
        return f"of the family {config.family}"
    if config.quantizer.kind != family.default_quantizer:
        return f"with the quantizer {config.quantizer.kind}"
    if config.decoder_config.family != config.family:
        return f"with a decoder of the family {config.decoder_config.family}"
    if config.kept_layers:
        return "with the layers of two decoders"
    if config.output_rate != config.sample_rate:
        return "whose decoder has a higher sample rate"
    return " or ".join(trait for trait, holds in limits(config).items() if holds) or None


def odd_codebook_size(config: ModelConfig) -> dict[str, bool]:
    """The limit of every tool that counts a code's bits by a logarithm."""
    size = config.codebook_size
    return {f"whose codebook_size={size} is not a power of two": size != 1 << config.bits}


def refusal(tool: str, config: ModelConfig, obstacle: str) -> str:
    """The message for a model that a tool cannot express. It names a format that can."""
    other = next((writer.name for writer in declared(Writer) if not writer.obstacle(config)), "onnx")
    return f"{tool} cannot express a model {obstacle}. Use --to {other} or --to native."
