"""State dicts under Meta's names: Meta's own `.th`, encodec-pytorch's `.pt`, and our safetensors export.

Shapes cannot tell the sample rate, causality, padding, loudness scale or segments, so those are never guessed.
"""

import hashlib
import json
import warnings
from functools import partial
from pathlib import Path
from typing import Any

from codec.config import ModelConfig
from codec.errors import CodecError, CodecWarning
from codec.families.encodec import tensors
from codec.formats import native
from codec.formats.imported import Imported, ImportedDiscriminator
from codec.formats.presets import NeedsPreset, Shapes, preset_config
from codec.formats.weights import WeightsFile, open_weights, state_dict, write_safetensors
from codec.identity import OWN_NAME, meta_name
from codec.inference.model import Model

_RELEASED = {"d7cc33bc": "encodec_24khz", "7e698e3e": "encodec_48khz"}
"""By the start of the file's SHA-256, which is also in its name."""


def read(file: WeightsFile, entries: dict[str, Any], preset: str | None) -> Imported:
    from_trainer = "model_state_dict" in file.content
    kind = "encodec-pytorch checkpoint" if from_trainer else "state dict under Meta's names"
    stored = file.read(entries)
    header = native.header_in(file)
    config = (
        native.config_from(header, file.path) if header else preset_config(preset) if preset else _released(file.path)
    )
    if config is None:
        raise NeedsPreset(file.path, kind, stored, _expected_shapes)
    if config.family != "encodec":
        raise CodecError(f"{file.path} holds an EnCodec, and {preset} is of the family {config.family}.")
    if preset == "encodec_32khz" and not header:
        warnings.warn(
            "the preset encodec_32khz pads with zeros, as AudioCraft does, and facebook/encodec_32khz in transformers "
            "pads by reflection. For weights from there, give a YAML file that extends the preset with "
            "`model: {padding: reflect}`, or codes will differ near the ends.",
            CodecWarning,
            stacklevel=2,
        )
    name = str(header.get("name") or (not from_trainer and meta_name(config)) or OWN_NAME)
    model = Model(config, tensors.from_torch(config, stored, file.path), name)
    return Imported(kind, model, partial(_sibling_discriminator, file.path)) if from_trainer else Imported(kind, model)


def _expected_shapes(config: ModelConfig) -> Shapes | None:
    return tensors.expected_shapes(config) if config.family == "encodec" else None


def _released(path: Path) -> ModelConfig | None:
    for digest, name in _RELEASED.items():
        if path.name == f"{name}-{digest}.th":
            return preset_config(name)
    with path.open("rb") as content:
        released = _RELEASED.get(hashlib.file_digest(content, "sha256").hexdigest()[:8])
    return preset_config(released) if released else None


def _sibling_discriminator(path: Path) -> ImportedDiscriminator | None:
    for sibling in path.parent.glob("*_disc*"):
        if sibling != path and "".join(sibling.name.rsplit("_disc", 1)) == path.name:
            file = open_weights(sibling)
            stored = file.read(
                state_dict(file, file.content.get("model_state_dict") if isinstance(file.content, dict) else None)
            )
            # Each scale stores its STFT window, whose length no other tensor tells.
            names = [f"discriminators.{scale}.spec_transform.window" for scale in range(len(stored))]
            windows = tuple(len(stored.pop(name)) for name in names if name in stored)
            return ImportedDiscriminator(windows or (1024, 2048, 512), 0.2, stored)
    return None


def write(model: Model, path: Path) -> None:
    config = tensors.as_encodec(model.config)
    if config.segment_seconds and (
        config.plain_outer_blocks or tensors.as_encodec(config.decoder_config).plain_outer_blocks
    ):
        raise CodecError(
            "No PyTorch tool can express this model: `encodec` has no plain_outer_blocks, and AudioCraft no segments."
        )
    metadata = {"format": "pt", native.FORMAT: json.dumps(native.header_of(model))}
    write_safetensors(path, tensors.to_torch(config, model.variables), metadata)
