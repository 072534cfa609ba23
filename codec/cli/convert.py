"""`codec convert`."""

import enum
from pathlib import Path
from typing import Annotated

import typer

from codec.cli.options import Preset
from codec.errors import CodecError


class Target(enum.StrEnum):
    native = enum.auto()
    transformers = enum.auto()
    encodec = enum.auto()


def convert(
    source: Annotated[str, typer.Argument(help="A run, a model folder, a checkpoint or a hub id.")],
    dest: Annotated[Path, typer.Argument(help="A new folder, or a new safetensors file for --to encodec.")],
    to: Annotated[Target | None, typer.Option(help="Default: encodec for a .safetensors DEST, else native.")] = None,
    preset: Preset = None,
) -> None:
    """Convert a model from or to another EnCodec tool."""
    from codec.convert import detect, meta, native, transformers

    to = to or (Target.encodec if dest.suffix == ".safetensors" else Target.native)
    if dest.exists() and (to is Target.encodec or dest.is_file() or any(dest.iterdir())):
        raise CodecError(f"{dest} exists already. Remove it or choose another name.")
    if to is Target.encodec and dest.suffix in (".th", ".pt", ".pth", ".bin"):
        raise CodecError(f"--to encodec writes safetensors, not a pickle. Name it {dest.with_suffix('.safetensors')}.")
    imported = detect.read(source, preset)
    {Target.native: native.save, Target.transformers: transformers.write, Target.encodec: meta.write}[to](
        imported.model, dest
    )
    print(f"Wrote {dest} ({to}) from {source} ({imported.kind}).")
    if to is not Target.native and imported.model._languages.paths():
        print(f"Its language model was left out: only a native folder can hold one. Keep {source} for --lm files.")
