"""The native model: a folder with `config.json` and `model.safetensors`."""

import json
from pathlib import Path

import numpy as np
import safetensors.numpy
from flax.traverse_util import flatten_dict, unflatten_dict

from codec import files
from codec.coding.model import Model
from codec.config import ModelConfig, validate
from codec.errors import CodecError

FORMAT, VERSION = "encodec-jax", 1


def save(model: Model, folder: Path) -> None:
    tensors = {
        name: np.ascontiguousarray(value, np.float32) for name, value in flatten_dict(model.variables, sep="/").items()
    }
    header = {"format": FORMAT, "version": VERSION, "model": model.config.model_dump(mode="json")}
    with files.new_folder(folder) as draft:
        (draft / "config.json").write_text(json.dumps(header, indent=2) + "\n")
        (draft / "model.safetensors").write_bytes(safetensors.numpy.save(tensors))


def load(folder: Path) -> Model:
    header = json.loads((folder / "config.json").read_bytes())
    if header.get("version") != VERSION:
        raise CodecError(
            f"{folder} has format version {header.get('version')}; this release reads {VERSION}. Upgrade encodec-jax."
        )
    config = validate(ModelConfig, header.get("model"), str(folder / "config.json"))
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    return Model(config, unflatten_dict(tensors, sep="/"))
