"""`codec convert`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from codec.cli.options import Preset
from codec.errors import CodecError

if TYPE_CHECKING:
    from codec.formats.interface import Writer

_OTHER_FORMATS = frozenset({
    ".bin", ".ckpt", ".ecdc", ".flac", ".ggml", ".gguf", ".gz", ".h5", ".jit", ".json", ".keras", ".mlmodel",
    ".mlpackage", ".mp3", ".msgpack", ".nemo", ".npy", ".npz", ".onnx", ".ort", ".pb", ".pickle", ".pkl", ".pt",
    ".pte", ".pth", ".safetensors", ".tar", ".tflite", ".tgz", ".th", ".wav", ".yaml", ".yml", ".zip",
})  # fmt: skip
_TO_HELP = (
    "native, transformers, onnx, or that of the family's own package, such as encodec, dac or moshi. "
    "Default: the family's own for .safetensors and .pth, else native."
)


def convert(
    source: Annotated[str, typer.Argument(help="A run, a model folder, a checkpoint or a hub id.")],
    dest: Annotated[Path, typer.Argument(help="A new folder, or a new file for --to encodec, dac or moshi.")],
    to: Annotated[str | None, typer.Option(metavar="FORMAT", help=_TO_HELP)] = None,
    preset: Preset = None,
) -> None:
    """Convert a model from or to another tool."""
    from codec import loading, optional, outputs
    from codec.formats import interface, native, onnx, transformers

    writers = [native.WRITER, transformers.WRITER, onnx.WRITER, *interface.declared(interface.Writer)]
    if to is None:
        candidates = [writer for writer in writers if dest.suffix.lower() in writer.suffixes[:1]] or [native.WRITER]
    elif not (candidates := [writer for writer in writers if writer.name == to]):
        raise CodecError(f"--to {to} is not a format. Choose from {', '.join(writer.name for writer in writers)}.")
    writer = candidates[0]
    _check_suffix(dest, writer, writers)
    if writer is onnx.WRITER:
        optional.onnx()  # Before a download, which may be long.
    with outputs.published(dest, folder=not writer.suffixes) as place:
        kind, model, _ = loading.read(source, preset)
        writer = next((own for own in candidates if own.family is type(model.config)), writer)
        if obstacle := writer.obstacle(model.config):
            raise CodecError(interface.refusal(f"The format {writer.name}", model.config, obstacle))
        writer.write(model, place)
        if not writer.suffixes:
            model.card().write(place, writer, source)
    print(f"Wrote {dest} ({writer.name}) from {source} ({kind}).")
    if writer is not native.WRITER and model.language_models.paths():
        print(f"Its language model was left out: only a native folder can hold one. Keep {source} for --lm files.")


def _check_suffix(dest: Path, writer: "Writer", writers: "list[Writer]") -> None:
    """A name must not promise a format that it does not hold."""
    suffix, own = dest.suffix.lower(), writer.suffixes
    if suffix in own or suffix not in _OTHER_FORMATS.union(*(each.suffixes + each.other_suffixes for each in writers)):
        return
    if own:
        raise CodecError(f"--to {writer.name} writes {own[0]}, not {suffix}. Name it {dest.with_suffix(own[0])}.")
    folder = "onnx" if suffix == ".onnx" else writer.name
    flag = "" if folder == writer.name else f", and give --to {folder}"
    files = ", ".join(f"{each.suffixes[0]} (--to {each.name})" for each in writers if each.suffixes)
    raise CodecError(
        f"{dest} names a {suffix} file, but --to {folder} writes a folder. Leave the suffix out{flag}. The only single "
        f"files that can be written are {files}."
    )
