"""The `.pth` files of the descript-audio-codec package, in and out."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from codec.config import ModelConfig
from codec.errors import CodecError
from codec.families.dac import tensors
from codec.families.dac.model import DacConfig
from codec.formats import torch_writer
from codec.formats.imported import Imported
from codec.formats.presets import NeedsPreset, Shapes, preset_config
from codec.formats.weights import WeightsFile
from codec.inference.model import Model

FILES = ("weights.pth", "dac/weights.pth")
"""Where a folder that descript's trainer saved keeps the model."""


def prefixes(names: Iterable[str]) -> set[str]:
    """What stands before the names of each DAC among these tensors. Wrappers such as Parler's add `model.`."""
    return {match[1] or "" for name in names if (match := re.fullmatch(r"(.*\.)?encoder\.block\.0\.bias", name))}


def without_prefix(entries: dict[str, Any], origin: object) -> dict[str, Any]:
    found = prefixes(entries) or {""}
    if len(found) > 1:
        raise CodecError(f"{origin} holds several codecs, under {sorted(found)}. Save one of them on its own.")
    prefix = found.pop()
    return {name.removeprefix(prefix): value for name, value in entries.items() if name.startswith(prefix)}


def read(file: WeightsFile, entries: dict[str, Any], preset: str | None) -> Imported:
    """A bare state dict needs a preset, since shapes cannot tell the sample rate."""
    metadata = file.content.get("metadata")
    stated = metadata.get("kwargs") if isinstance(metadata, dict) else None
    stored = file.read(without_prefix(entries, file.path))
    if isinstance(stated, dict):
        model = tensors.from_torch(stored, stated.get("sample_rate", 44100), stated.get("n_codebooks"), file.path)
        return Imported("descript checkpoint", model)
    kind = "state dict under descript's names"
    if preset is None:
        raise NeedsPreset(file.path, kind, stored, _expected_shapes)
    config = preset_config(preset)
    if not isinstance(config, DacConfig):
        raise CodecError(f"{file.path} holds a DAC, and {preset} is of the family {config.family}.")
    return Imported(kind, Model(config, tensors.variables_from(config, stored, "descript", file.path)))


def _expected_shapes(config: ModelConfig) -> Shapes | None:
    return tensors.expected_shapes(config) if isinstance(config, DacConfig) else None


def write(model: Model, path: Path) -> None:
    config = tensors.as_dac(model.config)
    arguments = {
        "encoder_dim": config.filters,
        "encoder_rates": list(config.strides),
        "latent_dim": config.latent_dim,
        "decoder_dim": config.decoder_width,
        "decoder_rates": list(config.upsampling),
        "n_codebooks": config.codebooks,
        "codebook_size": config.codebook_size,
        "codebook_dim": config.quantizer.model_dump()["codebook_dim"],
        "quantizer_dropout": False,
        "sample_rate": config.sample_rate,
    }
    stored = tensors.to_torch(config, model.variables["params"], "descript")
    torch_writer.save({"state_dict": stored, "metadata": {"kwargs": arguments}}, path)
