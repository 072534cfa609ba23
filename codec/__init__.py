"""Neural audio codecs in JAX. Names are imported on first use, so that `codec --help` is quick."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from codec.version import __version__ as __version__

if TYPE_CHECKING:
    from codec.audio.reading import read_audio
    from codec.bitstream.encoded import Encoded
    from codec.compression import compress, decompress
    from codec.errors import CodecError, CodecWarning
    from codec.inference.model import Model
    from codec.inference.streaming.streams import Stream
    from codec.loading import load
    from codec.quantizers.residual import ResidualQuantizer
    from codec.tokens.reading import Tokens
    from codec.training.api import train

__all__ = [
    "CodecError",
    "CodecWarning",
    "Encoded",
    "Model",
    "ResidualQuantizer",
    "Stream",
    "Tokens",
    "compress",
    "decompress",
    "load",
    "read_audio",
    "train",
]

_HOMES = {
    "CodecError": "errors",
    "CodecWarning": "errors",
    "Encoded": "bitstream.encoded",
    "Model": "inference.model",
    "ResidualQuantizer": "quantizers.residual",
    "Stream": "inference.streaming.streams",
    "Tokens": "tokens.reading",
    "compress": "compression",
    "decompress": "compression",
    "load": "loading",
    "read_audio": "audio.reading",
    "train": "training.api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'codec' has no attribute {name!r}")
    from codec.training import side_effects

    with side_effects.contained():
        return getattr(import_module(f"codec.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
