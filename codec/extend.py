"""The base classes for your own quantizer, discriminator, loss or family, and the decorator that registers one."""

import inspect
from collections.abc import Callable
from typing import TypeVar, get_origin

from codec.config import registry
from codec.config.architecture import ModelConfig as Family
from codec.discriminators.interface import Discriminator
from codec.errors import CodecError
from codec.losses.interface import Loss
from codec.nn.interface import Layer
from codec.nn.layers import Conv, Upsample
from codec.quantizers.interface import Quantization, Quantizer, Update

__all__ = [
    "Conv", "Discriminator", "Family", "Layer", "Loss", "Quantization", "Quantizer", "Update", "Upsample", "register",
]  # fmt: skip

_Class = TypeVar("_Class", bound=type)
_REGISTRIES = {
    Quantizer: registry.QUANTIZERS,
    Discriminator: registry.DISCRIMINATORS,
    Loss: registry.LOSSES,
    Family: registry.FAMILIES,
}


def register(name: str) -> Callable[[_Class], _Class]:
    """A decorator that lets configs choose a subclass of `Quantizer`, `Discriminator`, `Loss` or `Family` by name.

    A model's files hold only the name, so a program registers the class before it trains or loads such a model.
    """
    if not isinstance(name, str):
        raise CodecError('register needs a name: write @register("mine") above the class.')

    def add(subclass: _Class) -> _Class:
        for base, names in _REGISTRIES.items():
            if isinstance(subclass, type) and issubclass(subclass, base):
                _check_fields(subclass)
                return names.register(name)(subclass)
        raise CodecError(f"{subclass!r} must be a subclass of codec.extend's Quantizer, Discriminator, Loss or Family.")

    return add


def _check_fields(subclass: type) -> None:
    for field, annotation in inspect.get_annotations(subclass).items():
        kind: object = get_origin(annotation) or annotation
        if kind in (list, dict, set):
            raise CodecError(
                f"{subclass.__name__}.{field} must be a tuple, such as tuple[int, ...]: configs are hashed."
            )
