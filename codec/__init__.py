"""Neural audio codecs in JAX. Names are imported on first use, so that `codec --help` is quick."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from codec.version import __version__ as __version__

if TYPE_CHECKING:
    from codec.audio.reading import read_audio as read_audio
    from codec.bitstream.encoded import Encoded as Encoded
    from codec.compression import compress as compress
    from codec.compression import decompress as decompress
    from codec.errors import CodecError as CodecError
    from codec.errors import CodecWarning as CodecWarning
    from codec.inference.model import Model as Model
    from codec.inference.streaming.streams import Stream as Stream
    from codec.loading import load as load
    from codec.quantizers.residual import ResidualQuantizer as ResidualQuantizer
    from codec.tokens.reading import Tokens as Tokens
    from codec.training.api import train as train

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
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'codec' has no attribute {name!r}")
    return getattr(import_module(f"codec.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
