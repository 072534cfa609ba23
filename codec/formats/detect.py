"""Telling from its content what a path or a hub id holds, and reading it."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from codec.config import ModelConfig, preset_names
from codec.errors import CodecError
from codec.formats import credit, folders, native, transformers
from codec.formats.interface import Imported, Reader, declared
from codec.formats.presets import preset_config
from codec.formats.torch_file import TorchFile
from codec.formats.weights import FOLDER_FILES, WeightsFile, content_at, main_state_dict, open_weights, prefixes

_FILE_SUFFIXES = (".th", ".pt", ".pth", ".bin", ".ckpt", ".safetensors", ".json")
_NOT_CODECS = {
    "discriminators.": "a discriminator",
    "msstftd.": "a discriminator",
    "guesser/": "the language model of the codec in its folder",
    "emb.": "a language model over codes",
    "transformer.": "a language model over codes",
}


def read(source: str, preset: str | None = None) -> Imported:
    path = Path(source).expanduser()
    if path.is_file():
        imported = _read_file(path, preset)
        if path.name in (*FOLDER_FILES, *_main_files()):
            imported = replace(imported, credit=partial(credit.read, folders.local(path.absolute().parent)))
    elif path.is_dir():
        imported = _read_folder(folders.local(path), preset)
        imported = replace(imported, credit=partial(credit.read, folders.local(path.absolute())))
    elif (place := folders.hub_id(source)) and path.suffix not in _FILE_SUFFIXES:
        folder = folders.hub(place, _main_files())
        imported = replace(_read_folder(folder, preset), credit=partial(credit.read, folder, place.repository))
    elif source in preset_names():
        raise CodecError(
            f"{source} is a preset, which has no weights. Give a run that was trained from it, such as runs/{source}, "
            "or a folder, a checkpoint or a hub id (owner/name)."
        )
    else:
        raise CodecError(f"{source} does not exist. A model is a run, a folder, a checkpoint or a hub id (owner/name).")
    check_preset(source, preset, imported.config)
    return imported


def check_preset(source: str, preset: str | None, config: ModelConfig) -> None:
    if preset and preset_config(preset) != config:
        raise CodecError(f"{source} states its own architecture, which is not that of {preset}. Leave the preset out.")


def native_folder(source: str) -> Path | None:
    """The local native model that `source` names, if it names one."""
    path = Path(source).expanduser()
    path = path.parent if path.name in ("config.json", "model.safetensors") else path
    return path if native.is_folder(path) else None


def _readers() -> list[Reader]:
    return sorted(declared(Reader), key=lambda reader: -reader.precedence)


def _main_files() -> list[str]:
    """A folder that holds a model has one of these."""
    return ["config.json", *(name for reader in _readers() for name in reader.files)]


def _read_folder(folder: folders.Folder, preset: str | None) -> Imported:
    if (settings := folder.json("config.json")) is not None:
        if settings.get("format") == native.FORMAT:
            return native.read(settings, folder)
        for reader in _readers():
            if imported := reader.read_folder(folder, settings, preset):
                return imported
        return transformers.read(folder, settings)
    for name in _main_files()[1:]:
        if path := folder.find(name):
            return _read_file(path, preset)
    if _is_onnx_export(folder):
        raise _onnx_refusal(folder)
    raise CodecError(f"{folder} holds no model: it has none of {', '.join(_main_files())}.")


def _read_file(path: Path, preset: str | None) -> Imported:
    if path.name == "config.json":
        return _read_folder(folders.local(path.parent), preset)
    if path.suffix.lower() == ".onnx":
        raise _onnx_refusal(path)
    entries = main_state_dict(file := open_weights(path))
    has_folder_names = any(name.startswith("params/") for name in entries) or transformers.knows_names(entries)
    if has_folder_names and path.name in FOLDER_FILES and path.with_name("config.json").is_file():
        return _read_folder(folders.local(path.parent), preset)
    for reader in _readers():
        if prefixes(entries, reader.landmark):
            return reader.read(file, preset)
    if has_folder_names:
        raise CodecError(
            f"{path} holds only a model's weights. Give its folder, with config.json beside model.safetensors."
        )
    raise CodecError(f"{path} is {_identify(file, entries)}.")


def _is_onnx_export(folder: folders.Folder) -> bool:
    from codec.formats import onnx  # Loading a native model has no need of the exporter.

    return (folder.json(onnx.DESCRIPTION) or {}).get("format") == onnx.FORMAT


def _onnx_refusal(origin: object) -> CodecError:
    return CodecError(
        f"{origin} is an ONNX export, which runs in onnxruntime and cannot be loaded here. "
        "Give the model that it was converted from."
    )


def _identify(file: WeightsFile, entries: dict[str, Any]) -> str:
    if isinstance(file, TorchFile) and isinstance(target := content_at(file, "pretrained"), str):
        return f"only a pointer to the model {target}, with no weights. Load {target} instead"
    for prefix, what in _NOT_CODECS.items():
        if any(name.startswith(prefix) for name in entries):
            return f"{what}, not a codec"
    if not entries:
        return "not a model: it holds no named tensors"
    return f"not a codec that can be read: its tensors have names such as {next(iter(entries))}"
