"""A relative of DAC. A test copies this file into a new folder beside the built-in families, as its `model.py`.

Its checkpoints have DAC's names and one more, and it has a layer of its own.
"""

import json

import numpy as np

from codec.config.registry import FAMILIES
from codec.families.dac import tensors
from codec.families.dac.model import DacConfig
from codec.formats import torch_writer
from codec.formats.interface import Imported, Reader, Writer
from codec.formats.onnx.forms import LayerForm
from codec.formats.presets import NeedsPreset, stated_config
from codec.formats.weights import main_state_dict, open_weights
from codec.nn.interface import Layer
from tests.support.dac_models import SMALL


class Halve(Layer):
    def __call__(self, x, lengths=None):
        return x / 2


@FAMILIES.register("cousin")
class CousinConfig(DacConfig):
    family: str = "cousin"

    def decoder_layers(self):
        return [*super().decoder_layers(), Halve(name="halve")]


TINY = CousinConfig(**SMALL.model_dump() | {"family": "cousin"})


def read(file, preset):
    stored = file.read({name: entry for name, entry in main_state_dict(file).items() if name != "cousin.mark"})
    if (config := stated_config(file, preset, CousinConfig, "a cousin")) is None:
        raise NeedsPreset(file.path, "cousin's weights", stored, CousinConfig, tensors.expected_shapes)
    return Imported("cousin's weights", config, tensors.variables_from(config, stored, "descript", file.path))


def read_folder(folder, settings, preset):
    return read(open_weights(folder.need("pytorch_model.bin")), settings["cousin"]) if "cousin" in settings else None


def write(model, folder):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps({"cousin": "cousin_tiny"}))
    stored = tensors.to_torch(model.config, model.variables["params"], "descript")
    torch_writer.save(stored | {"cousin.mark": np.ones(1)}, folder / "pytorch_model.bin")


FORMATS = [
    Reader(r"cousin\.mark", read, precedence=1, read_folder=read_folder, presets={"cousin_tiny": TINY}),
    Writer("cousin", write, CousinConfig, library="cousin", usage="cousin.load(FOLDER)"),
    LayerForm(Halve, lambda layer, scope, x: x / 2.0),
]
