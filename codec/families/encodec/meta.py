"""State dicts under Meta's names: Meta's own `.th`, encodec-pytorch's `.pt`, and our safetensors export.

Shapes cannot tell the sample rate, causality, padding, loudness scale or segments, so those are never guessed.
"""

import hashlib
import json
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import cast

from codec.config import ModelConfig
from codec.errors import CodecWarning
from codec.families.encodec import audiocraft, tensors
from codec.families.encodec.model import EncodecConfig
from codec.formats import native, weights
from codec.formats.interface import Imported, ImportedDiscriminator, Reader, Storable, Writer, odd_codebook_size
from codec.formats.presets import NeedsPreset, preset_config, stated_config
from codec.formats.torch_file import TorchFile
from codec.identity import OWN_NAME, meta_name

_LANDMARK = r"encoder\.model\.0\."
_RELEASED = {"d7cc33bc": "encodec_24khz", "7e698e3e": "encodec_48khz"}
"""By the start of the file's SHA-256, which is also in its name."""
_ENCODEC_PYTORCH = {
    "encodec_pytorch": EncodecConfig(loudness_scale=True),
    "encodec_pytorch_group": EncodecConfig(loudness_scale=True, causal=False, norm="group"),
    "encodec_pytorch_segmented": EncodecConfig(loudness_scale=True, causal=False, norm="group", segment_seconds=1.0),
}


def read(file: weights.WeightsFile, preset: str | None) -> Imported:
    entries = weights.main_state_dict(file)
    # If a larger model wraps the codec, AudioCraft's config describes that one.
    if isinstance(file, TorchFile) and "xp.cfg" in file.content and "" in weights.prefixes(entries, _LANDMARK):
        return audiocraft.read(file, entries)
    own = weights.unwrapped(entries, _LANDMARK, file.path)
    stored = file.read({name.replace("quantizer.model.", "quantizer.vq."): entry for name, entry in own.items()})
    from_trainer, header = "model_state_dict" in file.content, native.header_in(file)
    kind = "encodec-pytorch checkpoint" if from_trainer else "state dict under Meta's names"
    config = stated_config(file, preset, EncodecConfig, "an EnCodec") or _released(file.path)
    if config is None:
        raise NeedsPreset(file.path, kind, stored, EncodecConfig, tensors.expected_shapes)
    if preset == "encodec_32khz" and not header:
        warnings.warn(
            "the preset encodec_32khz pads with zeros, as AudioCraft does, and facebook/encodec_32khz in transformers "
            "pads by reflection. For weights from there, give a YAML file that extends the preset with "
            "`model: {padding: reflect}`, or codes will differ near the ends.",
            CodecWarning,
            stacklevel=2,
        )
    name = str(header.get("name") or (not from_trainer and meta_name(config)) or OWN_NAME)
    imported = Imported(kind, config, tensors.from_torch(config, stored, file.path), name)
    return replace(imported, discriminator=partial(_sibling_discriminator, file.path)) if from_trainer else imported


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
            file = weights.open_weights(sibling)
            stored = file.read(weights.state_dict(file, weights.content_at(file, "model_state_dict")))
            # Each scale stores its STFT window, whose length no other tensor tells.
            names = [f"discriminators.{scale}.spec_transform.window" for scale in range(len(stored))]
            windows = tuple(len(stored.pop(name)) for name in names if name in stored)
            return tensors.imported_discriminator(windows or (1024, 2048, 512), 0.2, stored)
    return None


def limits(config: EncodecConfig) -> dict[str, bool]:
    """`encodec` has no plain_outer_blocks, and AudioCraft no segments."""
    plain = config.plain_outer_blocks or cast(EncodecConfig, config.decoder_config).plain_outer_blocks
    both = bool(plain and config.segment_seconds)
    return {"with both segments and plain_outer_blocks": both} | odd_codebook_size(config)


def write(model: Storable[EncodecConfig], path: Path) -> None:
    metadata = {"format": "pt", native.FORMAT: json.dumps(native.header_of(model))}
    weights.write_safetensors(path, tensors.to_torch(model.config, model.variables), metadata)


FORMATS = [
    Reader(_LANDMARK, read, files=("compression_state_dict.bin", "checkpoint.th"), presets=_ENCODEC_PYTORCH),
    Writer("encodec", write, EncodecConfig, limits, suffixes=(".safetensors",)),
]
