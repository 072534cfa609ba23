"""Reading a wav2vec2-style model from a transformers folder or from the Hugging Face hub."""

from functools import cache
from pathlib import Path

import numpy as np

from codec.config import validate
from codec.errors import CodecError
from codec.formats import folders, tensors
from codec.formats.weights import read_folder
from codec.wav2vec2.architecture import Architecture
from codec.wav2vec2.network import Wav2Vec2

_POSITIONS = "encoder.pos_conv_embed.conv.weight"


@cache
def architecture(source: str) -> Architecture:
    """The model's settings, which can be read without its weights."""
    folder = folder_of(source)
    if (settings := folder.json("config.json")) is None:
        raise CodecError(f"{folder} has no config.json. Give the folder of a wav2vec2, HuBERT or WavLM model.")
    if (kind := settings.get("model_type")) not in ("wav2vec2", "hubert", "wavlm"):
        raise CodecError(f"{folder} holds a model of type {kind!r}, and not wav2vec2, hubert or wavlm.")
    return validate(Architecture, (folder.json("preprocessor_config.json") or {}) | settings, str(folder))


def load(source: str, layers: int | None = None) -> Wav2Vec2:
    """The model up to the end of `layers` layers; by default all of it, with a recogniser's head if it has one."""
    folder, settings = folder_of(source), architecture(source)
    whole, layers = layers is None, settings.num_hidden_layers if layers is None else layers
    # A model with a head has the rest of its tensors under its type's name.
    stored = {name.removeprefix(f"{settings.model_type}."): value for name, value in read_folder(folder).items()}
    if {f"{_POSITIONS}_g", f"{_POSITIONS}_v"} <= stored.keys():
        direction = stored[f"{_POSITIONS}_v"]
        norm_by_tap = np.sqrt(np.square(direction, dtype=np.float64).sum((0, 1)))
        stored[_POSITIONS] = (direction * stored[f"{_POSITIONS}_g"] / norm_by_tap).astype(np.float32)
    shapes = settings.shapes(layers)
    if whole and "lm_head.bias" in stored:
        symbols = len(stored["lm_head.bias"])
        shapes |= {"lm_head.weight": (symbols, settings.hidden_size), "lm_head.bias": (symbols,)}
    needed = {name: stored[name] for name in shapes if name in stored}
    tensors.check(shapes, needed, folder)
    return Wav2Vec2(needed, settings, layers)


def folder_of(source: str) -> folders.Folder:
    path = Path(source).expanduser()
    if path.is_dir():
        return folders.local(path)
    if place := folders.hub_id(source):
        return folders.hub(place, ["config.json"])
    raise CodecError(f"{source} is neither a folder nor a hub id (owner/name) of a wav2vec2, HuBERT or WavLM model.")
