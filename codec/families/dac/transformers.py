"""transformers' `DacModel`, in and out. Parler-TTS's wrapper of descript's modules is read too."""

from typing import Any

from codec.config import ModelConfig
from codec.errors import CodecError
from codec.families.dac import descript, tensors
from codec.families.dac.model import DacConfig
from codec.formats.folders import Folder
from codec.formats.tensors import Tensors, fold_weight_norm
from codec.inference.model import Model


def read(settings: dict[str, Any], stored: Tensors, folder: Folder) -> Model:
    # The wrapper has other keys than `DacConfig`, and another default rate.
    sample_rate = settings.get("sampling_rate", 44100 if descript.prefixes(stored) else 16000)
    codebooks = settings.get("n_codebooks", settings.get("num_codebooks"))
    return tensors.from_torch(descript.without_prefix(stored, folder), sample_rate, codebooks, folder)


def expressible(any_config: ModelConfig) -> DacConfig:
    config = tensors.as_dac(any_config)
    if config.codebook_size != 1 << config.bits:
        raise CodecError(
            f"transformers cannot express a DAC whose codebook_size={config.codebook_size} is not a power of two. "
            "Use --to dac or --to native."
        )
    return config


def export(model: Model) -> tuple[dict[str, Any], dict[str, Any], Tensors]:
    config = expressible(model.config)
    audio = {"sampling_rate": config.sample_rate, "hop_length": config.hop}
    settings = {
        "model_type": "dac",
        "architectures": ["DacModel"],
        "encoder_hidden_size": config.filters,
        "downsampling_ratios": config.strides,
        "hidden_size": config.latent_dim,
        "decoder_hidden_size": config.decoder_width,
        "upsampling_ratios": config.upsampling,
        "n_codebooks": config.codebooks,
        "codebook_size": config.codebook_size,
        "codebook_dim": config.quantizer.model_dump()["codebook_dim"],
    }
    extractor = {"feature_extractor_type": "DacFeatureExtractor", "feature_size": 1}
    stored = tensors.to_torch(config, model.variables["params"], "transformers")
    return settings | audio, extractor | audio, fold_weight_norm(stored)
