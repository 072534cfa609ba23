"""The folders of Hugging Face transformers' codecs, in and out."""

import json
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from codec import files
from codec.config import ModelConfig
from codec.errors import CodecError
from codec.formats.folders import Folder
from codec.formats.interface import Imported, Limits, Storable, Writer, declared, obstacle_in, refusal
from codec.formats.tensors import Tensors
from codec.formats.weights import prefixes, read_folder, write_safetensors

KIND = "transformers model"
Settings = dict[str, Any]
"""The content of a config.json."""
_EXTRACTOR_KEYS = ("sampling_rate", "hop_length", "chunk_length_s", "overlap")
_HOSTS = {"audio_encoder": "audio_encoder.", "audio_encoder_config": "audio_encoder.", "codec_config": "codec_model."}
"""Where larger models, such as MusicGen, Bark and CSM, keep their codec's config, and its tensors."""
_USAGE = """from transformers import AutoFeatureExtractor, AutoModel

model = AutoModel.from_pretrained(FOLDER_OR_HUB_ID)
extractor = AutoFeatureExtractor.from_pretrained(FOLDER_OR_HUB_ID)"""


@dataclass(frozen=True)
class ModelType:
    """A family as transformers has it."""

    family: type[ModelConfig]
    names: tuple[str, ...]
    """The values of `model_type`. An empty one stands for a larger model's codec that gives none."""
    landmark: str
    """As a `Reader`'s."""
    read: Callable[[Settings, Tensors, Folder], Imported]
    limits: Limits
    export: Callable[[Any], tuple[Settings, Tensors]]
    """From a `Storable` within those limits to its config and its tensors."""
    extractor: str = "EncodecFeatureExtractor"


def knows_names(names: Collection[str]) -> bool:
    """Whether these are the tensors of a codec that a config.json of transformers can describe."""
    return any(prefixes(names, known.landmark) for known in declared(ModelType))


def read(folder: Folder, settings: Settings) -> Imported:
    types = {name: known for known in declared(ModelType) for name in known.names}
    model_type, weights = settings.get("model_type"), settings.get("transformers_weights")
    if own := types.get(str(model_type)):
        return own.read(settings, read_folder(folder, "", weights), folder)
    for host, prefix in _HOSTS.items():
        if isinstance(inner := settings.get(host), dict) and (own := types.get(str(inner.get("model_type", "")))):
            imported = own.read(inner, read_folder(folder, prefix, weights), folder)
            return replace(imported, kind=f"codec inside a transformers {model_type} model")
    _refuse_a_pointer(folder)
    raise CodecError(
        f"{folder} holds a model of type {model_type!r}, with no codec in it of a type that can be read "
        f"({', '.join(filter(None, types))})."
    )


def _refuse_a_pointer(folder: Folder) -> None:
    """Dia, among others, leaves its codec in another repository, which its processor names."""
    processor = (folder.json("processor_config.json") or {}).get("audio_tokenizer")
    named = processor if isinstance(processor, dict) else folder.json("audio_tokenizer_config.json") or {}
    if target := named.get("audio_tokenizer_name_or_path"):
        raise CodecError(f"{folder} does not hold its codec, but names it. Load {target} instead.")


def _type_of(config: ModelConfig) -> ModelType | None:
    return next((known for known in declared(ModelType) if known.family is type(config)), None)


def obstacle(config: ModelConfig) -> str | None:
    """Why transformers cannot express this model although it has the family, if that is so."""
    if (own := _type_of(config)) and (found := obstacle_in(config, own.family, own.limits)):
        return refusal("transformers", config, found)
    return None


def write(model: Storable, folder: Path) -> None:
    if (own := _type_of(model.config)) is None:
        raise CodecError(refusal("transformers", model.config, f"of the family {model.config.family}"))
    if reason := obstacle(model.config):
        raise CodecError(reason)
    settings, stored = own.export(model)
    settings |= {"model_type": own.names[0], "architectures": [f"{own.names[0].title()}Model"]}
    extractor = {"feature_extractor_type": own.extractor, "feature_size": model.config.channels}
    extractor |= {key: settings[key] for key in _EXTRACTOR_KEYS if key in settings}
    with files.new_folder(folder) as draft:
        (draft / "config.json").write_text(json.dumps(settings, indent=2) + "\n")
        (draft / "preprocessor_config.json").write_text(json.dumps(extractor, indent=2) + "\n")
        write_safetensors(draft / "model.safetensors", stored, {"format": "pt"})


WRITER = Writer("transformers", write, library="transformers", usage=_USAGE)
