"""The libraries that an installation may lack. Only the features that need them import them."""

from importlib import import_module
from typing import Any

from codec.errors import CodecError


def constriction() -> Any:
    return _imported(
        "constriction",
        "Entropy coding (--lm) needs constriction 0.5, which has no wheel for Arm Linux. Build it from its source "
        "with Rust, or code the file on another machine.",
    )


def array_record() -> Any:
    return _imported(
        "array_record.python.array_record_module",
        "Prepared datasets need array-record, which has no wheel for Windows. Use the audio files themselves, or WSL.",
    )


def onnx() -> Any:
    return _imported("onnx", 'The ONNX export needs the onnx package. Run `pip install ".[onnx]"` in the checkout.')


def _imported(name: str, advice: str) -> Any:
    try:
        return import_module(name)
    except ImportError:
        raise CodecError(advice) from None
