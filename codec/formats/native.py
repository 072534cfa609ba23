"""The native model: a folder with `config.json` and `model.safetensors`, and any language models."""

import json
import shutil
from pathlib import Path
from typing import Any

from flax.traverse_util import flatten_dict, unflatten_dict

from codec import files
from codec.bitstream.language import LanguageModels
from codec.config import ModelConfig, validate
from codec.errors import CodecError, LaterVersion
from codec.formats import tensors
from codec.formats.folders import Folder
from codec.formats.interface import Imported, Storable, Writer
from codec.formats.weights import SafetensorsFile, WeightsFile, open_weights, state_dict, write_safetensors
from codec.identity import OWN_NAME
from codec.module import variable_shapes

FORMAT, VERSION = "encodec-jax", 1
_USAGE = """import codec

model = codec.load(FOLDER_OR_HUB_ID)
encoded = model.encode(codec.read_audio("speech.wav", model.sample_rate, model.channels))
audio = model.decode(encoded)"""


def header_of(model: Storable) -> dict[str, Any]:
    return {"format": FORMAT, "version": VERSION, "name": model.name, "model": model.config.model_dump(mode="json")}


def header_in(file: WeightsFile) -> dict[str, Any]:
    """What our own export for another tool says about itself in its metadata. It is empty for any other file."""
    try:
        return dict(json.loads(file.metadata.get(FORMAT, "{}"))) if isinstance(file, SafetensorsFile) else {}
    except (ValueError, TypeError):
        raise CodecError(f"{file.path} is damaged: its config is not a JSON object.") from None


def config_from(header: dict[str, Any], origin: object) -> ModelConfig:
    if header.get("version") != VERSION:
        raise LaterVersion(origin, header.get("version"), VERSION)
    return validate(ModelConfig, header.get("model"), str(origin))


def is_folder(path: Path) -> bool:
    return files.read_object(path / "config.json").get("format") == FORMAT


def save(model: Storable, folder: Path, metadata: dict[str, str] | None = None) -> None:
    with files.new_folder(folder) as draft:
        (draft / "config.json").write_text(json.dumps(header_of(model), indent=2) + "\n")
        write_safetensors(draft / "model.safetensors", flatten_dict(model.variables, sep="/"), metadata)
        for path in reversed(model.language_models.paths()):  # Their times tell which is newer.
            shutil.copyfile(path, draft / path.name)


def read(header: dict[str, Any], origin: Folder) -> Imported:
    config, file = config_from(header, origin), open_weights(origin.need("model.safetensors"))
    stored = file.read(state_dict(file, file.content))
    shapes = flatten_dict(variable_shapes(config), sep="/")
    tensors.check({name: leaf.shape for name, leaf in shapes.items()}, stored, origin)
    name = str(header.get("name", OWN_NAME))
    return Imported("native model", config, unflatten_dict(stored, sep="/"), name, LanguageModels(origin.find))


WRITER = Writer("native", save, library="encodec-jax", usage=_USAGE)
