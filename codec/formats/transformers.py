"""The folders of Hugging Face transformers' codecs, in and out.

Each family has a module here, named as its `model_type` is, with three functions. `read(settings, tensors, folder)`
gives the model. `expressible(config)` refuses a config that transformers cannot express, and returns any other.
`export(model)` gives its config, its feature extractor's config and its tensors.
"""

import json
from pathlib import Path
from typing import Any

from codec import files
from codec.config import ModelConfig
from codec.errors import CodecError
from codec.families.dac import transformers as dac
from codec.families.encodec import transformers as encodec
from codec.families.mimi import transformers as mimi
from codec.formats.folders import Folder
from codec.formats.imported import Imported
from codec.formats.weights import read_folder, write_safetensors
from codec.inference.model import Model

_FAMILIES = {
    "encodec": encodec,
    "dac": dac,
    "dac_on_the_hub": dac,  # Parler-TTS's name for its wrapper.
    "mimi": mimi,
}
_HOSTS = {"audio_encoder": "audio_encoder.", "audio_encoder_config": "audio_encoder.", "codec_config": "codec_model."}
"""Where larger models, such as MusicGen, Bark, Moshi and CSM, keep their codec's config, and its tensors."""


def read(folder: Folder, settings: dict[str, Any]) -> Imported:
    weights = settings.get("transformers_weights")
    kind, prefix, model_type = "transformers model", "", str(settings.get("model_type"))
    if model_type not in _FAMILIES:
        host = next((key for key in _HOSTS if isinstance(settings.get(key), dict)), None)
        if host is None or str(settings[host].get("model_type", "encodec")) not in _FAMILIES:
            _refuse_a_pointer(folder)
            raise CodecError(
                f"{folder} holds a model of type {settings.get('model_type')!r}, with no codec in it of a type that "
                f"can be read ({', '.join(_FAMILIES)})."
            )
        kind, prefix, settings = f"codec inside a transformers {model_type} model", _HOSTS[host], settings[host]
    family = _FAMILIES[settings.get("model_type", "encodec")]
    return Imported(kind, family.read(settings, read_folder(folder, prefix, weights), folder))


def _refuse_a_pointer(folder: Folder) -> None:
    """Dia, among others, leaves its codec in another repository, which its processor names."""
    processor = (folder.json("processor_config.json") or {}).get("audio_tokenizer")
    named = processor if isinstance(processor, dict) else folder.json("audio_tokenizer_config.json") or {}
    if target := named.get("audio_tokenizer_name_or_path"):
        raise CodecError(f"{folder} does not hold its codec, but names it. Load {target} instead.")


def obstacle(config: ModelConfig) -> str | None:
    """Why transformers cannot express models with this config, if it cannot."""
    if config.family not in _FAMILIES:
        return f"transformers cannot express a model of the family {config.family}. Use --to native or --to onnx."
    try:
        _FAMILIES[config.family].expressible(config)
    except CodecError as error:
        return str(error)
    return None


def write(model: Model, folder: Path) -> None:
    if reason := obstacle(model.config):
        raise CodecError(reason)
    settings, extractor, stored = _FAMILIES[model.config.family].export(model)
    with files.new_folder(folder) as draft:
        (draft / "config.json").write_text(json.dumps(settings, indent=2) + "\n")
        (draft / "preprocessor_config.json").write_text(json.dumps(extractor, indent=2) + "\n")
        write_safetensors(draft / "model.safetensors", stored, {"format": "pt"})
