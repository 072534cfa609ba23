"""What reading any tool's checkpoint gives."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from codec.errors import CodecError
from codec.formats.tensors import Tensors
from codec.inference.model import Model

NORMS = {"weight_norm": "weight", "time_group_norm": "group", "none": "none"}
PADDINGS = {"reflect": "reflect", "constant": "zero"}


@dataclass(frozen=True)
class ImportedDiscriminator:
    windows: tuple[int, ...]
    leaky_slope: float
    tensors: Tensors
    """Under the names of Meta's `MultiScaleSTFTDiscriminator`."""


@dataclass(frozen=True)
class Imported:
    kind: str
    model: Model
    discriminator: Callable[[], ImportedDiscriminator | None] = lambda: None
    """Reads it, which only fine-tuning needs."""


def translate(origin: object, key: str, value: Any, choices: dict[Any, Any]) -> Any:
    """Our value for another tool's setting."""
    for theirs, ours in choices.items():
        if value == theirs:
            return ours
    raise CodecError(
        f"{origin} has {key}={value!r}, which is not supported. Supported: {', '.join(map(repr, choices))}."
    )


def their_kbps(sample_rate: int, hop: int, bits: int, codebooks: int) -> float:
    """The PyTorch tools round the frame rate up before they count codebooks."""
    return codebooks * bits * math.ceil(sample_rate / hop) / 1000


def count_codebooks(names: Iterable[str]) -> int:
    return len({name.split(".")[3] for name in names if name.startswith("quantizer.vq.layers.")})
