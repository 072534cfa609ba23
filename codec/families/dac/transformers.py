"""transformers' `DacModel`, in and out. Parler-TTS's wrapper of descript's modules is read too."""

from codec.families.dac import descript, tensors
from codec.families.dac.model import DacConfig
from codec.formats.folders import Folder
from codec.formats.interface import Imported, Storable, odd_codebook_size
from codec.formats.tensors import Tensors, fold_weight_norm
from codec.formats.transformers import KIND, ModelType, Settings
from codec.formats.weights import prefixes, unwrapped

_LANDMARK = rf"encoder\.block\.0\.res_unit1\.|{descript.LANDMARK}"


def read(settings: Settings, stored: Tensors, folder: Folder) -> Imported:
    # The wrapper has other keys than `DacConfig`, and another default rate.
    sample_rate = settings.get("sampling_rate", 44100 if prefixes(stored, descript.LANDMARK) else 16000)
    codebooks = settings.get("n_codebooks", settings.get("num_codebooks"))
    own = unwrapped(stored, descript.LANDMARK, folder)
    return Imported(KIND, *tensors.from_torch(own, sample_rate, codebooks, folder))


def limits(config: DacConfig) -> dict[str, bool]:
    return descript.limits(config) | odd_codebook_size(config)


def export(model: Storable[DacConfig]) -> tuple[Settings, Tensors]:
    config, decoder = model.config, tensors.decoder_of(model.config)
    settings = {
        "sampling_rate": config.sample_rate,
        "hop_length": config.hop,
        "encoder_hidden_size": config.filters,
        "downsampling_ratios": config.strides,
        "hidden_size": config.latent_dim,
        "decoder_hidden_size": decoder.decoder_width,
        "upsampling_ratios": decoder.upsampling,
        "n_codebooks": config.codebooks,
        "codebook_size": config.codebook_size,
        "codebook_dim": config.build_quantizer().code_dim,
    }
    stored = tensors.to_torch(config, model.variables["params"], "transformers")
    return settings, fold_weight_norm(stored)


# The second name is Parler-TTS's for its wrapper.
FORMATS = [ModelType(DacConfig, ("dac", "dac_on_the_hub"), _LANDMARK, read, limits, export, "DacFeatureExtractor")]
