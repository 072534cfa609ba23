"""`codec convert`."""

import enum
from pathlib import Path
from typing import Annotated

import typer

from codec.cli.options import Preset
from codec.errors import CodecError

_OTHER_FORMATS = frozenset({
    ".bin", ".ckpt", ".ecdc", ".flac", ".ggml", ".gguf", ".gz", ".h5", ".jit", ".json", ".keras", ".mlmodel",
    ".mlpackage", ".mp3", ".msgpack", ".nemo", ".npy", ".npz", ".onnx", ".ort", ".pb", ".pickle", ".pkl", ".pt", ".pte",
    ".pth", ".tar", ".tflite", ".tgz", ".th", ".wav", ".yaml", ".yml", ".zip",
})  # fmt: skip


class Target(enum.StrEnum):
    native = enum.auto()
    transformers = enum.auto()
    encodec = enum.auto()
    moshi = enum.auto()


_SAFETENSORS = (Target.encodec, Target.moshi)
"""The targets that are one safetensors file. The others are folders."""


def convert(
    source: Annotated[str, typer.Argument(help="A run, a model folder, a checkpoint or a hub id.")],
    dest: Annotated[Path, typer.Argument(help="A new folder, or a new safetensors file for encodec or moshi.")],
    to: Annotated[Target | None, typer.Option(help="Default: encodec or moshi for .safetensors, else native.")] = None,
    preset: Preset = None,
) -> None:
    """Convert a model from or to another tool."""
    from codec import loading, outputs
    from codec.formats import meta, moshi, native, transformers

    chosen = to is not None
    to = to or (Target.encodec if dest.suffix.lower() == ".safetensors" else Target.native)
    _check_suffix(dest, to)
    writers = {
        Target.native: native.save,
        Target.transformers: transformers.write,
        Target.encodec: meta.write,
        Target.moshi: moshi.write,
    }
    with outputs.published(dest, folder=to not in _SAFETENSORS) as place:
        imported = loading.read(source, preset)
        if not chosen and to is Target.encodec and imported.model.config.family == "mimi":
            to = Target.moshi
        writers[to](imported.model, place)
    print(f"Wrote {dest} ({to}) from {source} ({imported.kind}).")
    if to is not Target.native and imported.model.language_models.paths():
        print(f"Its language model was left out: only a native folder can hold one. Keep {source} for --lm files.")


def _check_suffix(dest: Path, to: Target) -> None:
    """A name must not promise a format that it does not hold."""
    suffix = dest.suffix.lower()
    if to in _SAFETENSORS and suffix in _OTHER_FORMATS:
        raise CodecError(f"--to {to} writes safetensors, not {suffix}. Name it {dest.with_suffix('.safetensors')}.")
    if to not in _SAFETENSORS and suffix in (*_OTHER_FORMATS, ".safetensors"):
        raise CodecError(
            f"{dest} names a {suffix} file, but a {to} model is a folder. Leave the suffix out. The only single file "
            "that can be written is .safetensors, with --to encodec or --to moshi."
        )
