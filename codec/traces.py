"""What tracing a model gives, kept on disk so that the next command starts without tracing.

JAX's own cache saves compiling a program, but finds it by its trace, which takes longer than coding a short file.
An entry's name is a hash of everything that a trace depends on, and its content begins with a checksum.
"""

import hashlib
import platform
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import cache, partial
from importlib import metadata
from pathlib import Path
from typing import Any

import flax
import jax
import numpy as np

from codec import files
from codec.config import ModelConfig
from codec.config.registry import is_built_in
from codec.errors import CodecError
from codec.nn.kernels import platforms

_CHECKSUM_BYTES = 32
_folder: Path | None = None


def keep_in(folder: Path | None) -> None:
    """From now on, this process keeps traces in `folder`. Until then, and with None, it keeps none."""
    global _folder
    _folder = folder


def kept(config: ModelConfig, what: str, make: Callable[[], bytes]) -> bytes:
    """The result of `make`, from the disk if it is there. With `config`, `what` must say all that it depends on."""
    if _folder is None or not _is_ours(config):
        return make()
    settings = {name: value for name, value in jax.config.values.items() if name != "jax_default_device"}
    key = repr((_software(), sorted(settings.items()), platforms.forced(), config.model_dump_json(), what)).encode()
    path = _folder / hashlib.sha256(key).hexdigest()
    with suppress(OSError):
        entry = path.read_bytes()
        content = entry[_CHECKSUM_BYTES:]
        if entry[:_CHECKSUM_BYTES] == hashlib.sha256(key + content).digest():
            return content
    content = make()
    with suppress(CodecError, OSError):  # Without the entry the next command traces again, and nothing else is lost.
        _folder.mkdir(parents=True, exist_ok=True)
        files.write_bytes(path, hashlib.sha256(key + content).digest() + content)
    return content


def program(function: Callable[..., Any], config: ModelConfig, *settings: Hashable) -> Callable[..., Any]:
    """`function(config, *settings, *arrays)`, compiled as a function of the arrays. Settings are plain values."""
    if _folder is None or not _is_ours(config):
        return _traced(function, config, settings)

    def call(*arrays: Any) -> Any:
        leaves, tree = jax.tree.flatten(arrays)
        shapes = tuple(jax.ShapeDtypeStruct(leaf.shape, jax.dtypes.canonicalize_dtype(leaf.dtype)) for leaf in leaves)
        context = platforms.current_device(), platforms.forced(), jax.enable_x64.value
        return _exported(function, config, settings, tree, shapes, *context)(*arrays)

    return call


@cache
def _traced(function: Callable[..., Any], config: ModelConfig, settings: tuple) -> Any:
    return jax.jit(partial(function, config, *settings))


@cache
def _exported(
    function: Callable[..., Any], config: ModelConfig, settings: tuple, tree: Any, shapes: tuple, device: Any, *_: Any
) -> Callable[..., Any]:
    """The further arguments are those of JAX's settings that a block of code may change."""
    # A GPU's platform is `gpu`, and an export has to name its maker's.
    target = jax.export.default_export_platform() if device.platform == "gpu" else device.platform

    def export() -> bytes:
        exporting = jax.export.export(_traced(function, config, settings), platforms=[target])
        return bytes(exporting(*tree.unflatten(shapes)).serialize())

    what = repr((function.__module__, function.__name__, settings, tree, shapes, target))
    exported = jax.export.deserialize(bytearray(kept(config, what, export)))
    # Its outputs are committed to the device. Unless all inputs count as such, one that is fed back compiles it again.
    return jax.jit(exported.call, in_shardings=jax.device_put(0, device).sharding)


def _is_ours(config: ModelConfig) -> bool:
    """A user's own family, decoder or quantizer can change without any trace of it in a key."""
    return all(is_built_in(type(part)) for part in (config, config.decoder_config, config.build_quantizer()))


@cache
def _software() -> tuple[str, ...]:
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    code = hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()
    versions = (package.__version__ for package in (jax, flax, np))
    return code, platform.python_version(), metadata.version("jaxlib"), *versions
