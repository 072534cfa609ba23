"""Telling from its content what a path or a hub id holds, and reading it."""

import re
from functools import partial
from pathlib import Path
from typing import Any

from codec.config import preset_names
from codec.errors import CodecError
from codec.families.dac import descript
from codec.families.encodec import audiocraft, meta
from codec.families.mimi import moshi
from codec.formats import credit, folders, native, transformers
from codec.formats.imported import Imported
from codec.formats.presets import preset_config
from codec.formats.torch_file import TorchFile
from codec.formats.weights import WeightsFile, open_weights, state_dict
from codec.inference.model import Model

_FILE_SUFFIXES = (".th", ".pt", ".pth", ".bin", ".ckpt", ".safetensors", ".json")
_KNOWN_FILES = ("compression_state_dict.bin", "checkpoint.th", moshi.RELEASED_FILE, *descript.FILES)
"""What a folder without a config.json may hold."""
_FOLDER_FILES = ("model.safetensors", "pytorch_model.bin")
"""The weights that a config.json beside them describes."""
_NEEDS_CONFIG = re.compile(r"^params/|encoder(_seanet)?\.layers\.0\.conv|encoder\.block\.0\.res_unit1\.")
"""Our own names of tensors, and transformers'."""
_PLACES = (("best_state", "model"), ("best_state",), ("model_state_dict",), ("model",), ("state_dict",), ())
"""Where a checkpoint may keep its weights. AudioCraft's averaged ones come before its raw ones."""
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
        if path.name in ("config.json", *_FOLDER_FILES, *_KNOWN_FILES):
            imported.model.credit = partial(credit.read, folders.local(path.absolute().parent))
    elif path.is_dir():
        imported = _read_folder(folders.local(path), preset)
        imported.model.credit = partial(credit.read, folders.local(path.absolute()))
    elif (place := folders.hub_id(source)) and path.suffix not in _FILE_SUFFIXES:
        imported = _read_folder(folder := folders.hub(place, ("config.json", *_KNOWN_FILES)), preset)
        imported.model.credit = partial(credit.read, folder, place.repository)
    elif source in preset_names():
        raise CodecError(
            f"{source} is a preset, which has no weights. Give a run that was trained from it, such as runs/{source}, "
            "or a folder, a checkpoint or a hub id (owner/name)."
        )
    else:
        raise CodecError(f"{source} does not exist. A model is a run, a folder, a checkpoint or a hub id (owner/name).")
    check_preset(source, preset, imported.model)
    return imported


def check_preset(source: str, preset: str | None, model: Model) -> None:
    if preset and preset_config(preset) != model.config:
        raise CodecError(f"{source} states its own architecture, which is not that of {preset}. Leave the preset out.")


def native_folder(source: str) -> Path | None:
    """The local native model that `source` names, if it names one."""
    path = Path(source).expanduser()
    path = path.parent if path.name in ("config.json", "model.safetensors") else path
    return path if native.is_folder(path) else None


def _read_folder(folder: folders.Folder, preset: str | None) -> Imported:
    if (settings := folder.json("config.json")) is not None:
        if settings.get("format") == native.FORMAT:
            return Imported("native model", native.read(settings, folder))
        if "mimi_name" in settings:
            return _read_file(moshi.file_in(folder, settings, preset), preset)
        return transformers.read(folder, settings)
    for name in _KNOWN_FILES:
        if path := folder.find(name):
            return _read_file(path, preset)
    if _is_onnx_export(folder):
        raise _onnx_refusal(folder)
    raise CodecError(f"{folder} holds no model: it has none of config.json, {', '.join(_KNOWN_FILES)}.")


def _read_file(path: Path, preset: str | None) -> Imported:
    if path.name == "config.json":
        return _read_folder(folders.local(path.parent), preset)
    if path.suffix.lower() == ".onnx":
        raise _onnx_refusal(path)
    file = open_weights(path)
    entries = next(filter(None, (state_dict(file, _at(file.content, place)) for place in _PLACES)), {})
    from_audiocraft = isinstance(file, TorchFile) and isinstance(file.content, dict) and "xp.cfg" in file.content
    if not from_audiocraft:
        entries = _without_wrapper(path, entries)
    if descript.prefixes(entries):
        if path.name in _FOLDER_FILES and path.with_name("config.json").is_file():
            return _read_folder(folders.local(path.parent), preset)
        return descript.read(file, entries, preset)
    if moshi.holds_mimi(entries):
        return moshi.read(file, entries, preset)
    if any(name.startswith(("encoder.model.", "decoder.model.")) for name in entries):
        if isinstance(file, TorchFile) and from_audiocraft:
            return audiocraft.read(file, entries)
        return meta.read(file, entries, preset)
    if any(map(_NEEDS_CONFIG.search, entries)):
        if path.name in _FOLDER_FILES and path.with_name("config.json").is_file():
            return _read_folder(folders.local(path.parent), preset)
        raise CodecError(
            f"{path} holds only a model's weights. Give its folder, with config.json beside model.safetensors."
        )
    raise CodecError(f"{path} is {_identify(file, entries)}.")


def _is_onnx_export(folder: folders.Folder) -> bool:
    from codec.formats import onnx  # Loading a model has no other need of the exporter.

    return (folder.json(onnx.DESCRIPTION) or {}).get("format") == onnx.FORMAT


def _onnx_refusal(origin: object) -> CodecError:
    return CodecError(
        f"{origin} is an ONNX export, which runs in onnxruntime and cannot be loaded here. "
        "Give the model that it was converted from."
    )


def _without_wrapper(path: Path, entries: dict[str, Any]) -> dict[str, Any]:
    """Return the codec's own tensors, if a training module holds it as an attribute, such as Lightning's `model.`."""
    prefixes = set()
    for name in entries:
        if match := re.match(r"(.*\.)?encoder\.model\.0\.", name):
            prefixes.add(match[1] or "")
    if not prefixes or "" in prefixes:
        return entries
    if len(prefixes) > 1:
        raise CodecError(f"{path} holds several codecs, under {sorted(prefixes)}. Save one of them on its own.")
    prefix = prefixes.pop()
    return {name.removeprefix(prefix): value for name, value in entries.items() if name.startswith(prefix)}


def _at(content: Any, place: tuple[str, ...]) -> Any:
    for key in place:
        content = content.get(key) if isinstance(content, dict) else None
    return content


def _identify(file: WeightsFile, entries: dict[str, Any]) -> str:
    if isinstance(file, TorchFile) and isinstance(target := _at(file.content, ("pretrained",)), str):
        return f"only a pointer to the model {target}, with no weights. Load {target} instead"
    for prefix, what in _NOT_CODECS.items():
        if any(name.startswith(prefix) for name in entries):
            return f"{what}, not a codec"
    return (
        f"not a codec that can be read: its tensors have names such as {next(iter(entries))}"
        if entries
        else "not a model: it holds no named tensors"
    )
