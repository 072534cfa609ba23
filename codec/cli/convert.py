"""`codec convert`."""

import enum
from pathlib import Path
from typing import Annotated

import typer

from codec.cli.options import Preset
from codec.errors import CodecError

_OTHER_FORMATS = frozenset({
    ".bin", ".ckpt", ".dac", ".ecdc", ".flac", ".ggml", ".gguf", ".gz", ".h5", ".jit", ".json", ".keras",
    ".mlmodel", ".mlpackage", ".mp3", ".msgpack", ".nemo", ".npy", ".npz", ".onnx", ".ort", ".pb", ".pickle", ".pkl",
    ".pt", ".pte", ".pth", ".tar", ".tflite", ".tgz", ".th", ".wav", ".yaml", ".yml", ".zip",
})  # fmt: skip


class Target(enum.StrEnum):
    native = enum.auto()
    transformers = enum.auto()
    encodec = enum.auto()
    dac = enum.auto()
    moshi = enum.auto()
    onnx = enum.auto()


_FILES = {Target.encodec: (".safetensors",), Target.dac: (".pth", ".pt"), Target.moshi: (".safetensors",)}
"""The suffixes of the targets that are one file. The others are folders."""
_BY_SUFFIX = {".safetensors": Target.encodec, ".pth": Target.dac}
_OWN_TOOL = {"encodec": Target.encodec, "dac": Target.dac, "mimi": Target.moshi}
"""The target that is one file, for each family that has one."""


def convert(
    source: Annotated[str, typer.Argument(help="A run, a model folder, a checkpoint or a hub id.")],
    dest: Annotated[Path, typer.Argument(help="A new folder, or a new file for --to encodec, dac or moshi.")],
    to: Annotated[
        Target | None, typer.Option(help="Default: encodec or moshi for .safetensors, dac for .pth, else native.")
    ] = None,
    preset: Preset = None,
) -> None:
    """Convert a model from or to another tool."""
    from codec import loading, optional, outputs
    from codec.families.dac import descript
    from codec.families.encodec import meta
    from codec.families.mimi import moshi
    from codec.formats import card, native, onnx, transformers

    writers = {
        Target.native: native.save,
        Target.transformers: transformers.write,
        Target.encodec: meta.write,
        Target.dac: descript.write,
        Target.moshi: moshi.write,
        Target.onnx: onnx.write,
    }
    target = to or _BY_SUFFIX.get(dest.suffix.lower(), Target.native)
    _check_suffix(dest, target)
    if target is Target.onnx:
        optional.onnx()  # Before a download, which may be long.
    with outputs.published(dest, folder=target not in _FILES) as place:
        imported = loading.read(source, preset)
        family = imported.model.config.family
        if to is None and target is Target.encodec and family == "mimi":
            target = Target.moshi
        if target in _FILES and (own := _OWN_TOOL.get(family, target)) is not target:
            raise CodecError(
                f"The format {target} cannot express a model of the family {family}. "
                f"Use --to {own} for a {_FILES[own][0]} file, or --to transformers or --to native for a folder."
            )
        writers[target](imported.model, place)
        if target not in _FILES:
            card.write(imported.model, place, target.value, source)
    print(f"Wrote {dest} ({target}) from {source} ({imported.kind}).")
    if target is not Target.native and imported.model.language_models.paths():
        print(f"Its language model was left out: only a native folder can hold one. Keep {source} for --lm files.")


def _check_suffix(dest: Path, target: Target) -> None:
    """A name must not promise a format that it does not hold."""
    suffix, own = dest.suffix.lower(), _FILES.get(target, ())
    if suffix in own or suffix not in (*_OTHER_FORMATS, ".safetensors"):
        return
    if own:
        raise CodecError(f"--to {target} writes {own[0]}, not {suffix}. Name it {dest.with_suffix(own[0])}.")
    folder = Target.onnx if suffix == ".onnx" else target
    flag = "" if folder is target else f", and give --to {folder}"
    raise CodecError(
        f"{dest} names a {suffix} file, but --to {folder} writes a folder. Leave the suffix out{flag}. The only single "
        "files that can be written are .safetensors, with --to encodec or --to moshi, and .pth, with --to dac."
    )
