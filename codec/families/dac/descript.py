"""The `.pth` files of the descript-audio-codec package, in and out."""

from pathlib import Path

from codec.families.dac import tensors
from codec.families.dac.model import DacConfig
from codec.formats import torch_writer
from codec.formats.interface import Imported, Reader, Storable, Writer
from codec.formats.presets import NeedsPreset, stated_config
from codec.formats.weights import WeightsFile, content_at, main_state_dict, unwrapped

LANDMARK = r"encoder\.block\.0\.bias$"


def read(file: WeightsFile, preset: str | None) -> Imported:
    """A bare state dict needs a preset, since shapes cannot tell the sample rate."""
    stored = file.read(unwrapped(main_state_dict(file), LANDMARK, file.path))
    if isinstance(stated := content_at(file, "metadata", "kwargs"), dict):
        sample_rate, codebooks = stated.get("sample_rate", 44100), stated.get("n_codebooks")
        return Imported("descript checkpoint", *tensors.from_torch(stored, sample_rate, codebooks, file.path))
    kind = "state dict under descript's names"
    if (config := stated_config(file, preset, DacConfig, "a DAC")) is None:
        raise NeedsPreset(file.path, kind, stored, DacConfig, tensors.expected_shapes)
    return Imported(kind, config, tensors.variables_from(config, stored, "descript", file.path))


def limits(config: DacConfig) -> dict[str, bool]:
    return {
        "in stereo": config.channels != 1,
        "with a loudness scale": config.loudness_scale,
        "with segments": config.segment_seconds is not None,
    }


def write(model: Storable[DacConfig], path: Path) -> None:
    config, decoder = model.config, tensors.decoder_of(model.config)
    arguments = {
        "encoder_dim": config.filters,
        "encoder_rates": list(config.strides),
        "latent_dim": config.latent_dim,
        "decoder_dim": decoder.decoder_width,
        "decoder_rates": list(decoder.upsampling),
        "n_codebooks": config.codebooks,
        "codebook_size": config.codebook_size,
        "codebook_dim": config.build_quantizer().code_dim,
        "quantizer_dropout": False,
        "sample_rate": config.sample_rate,
    }
    stored = tensors.to_torch(config, model.variables["params"], "descript")
    torch_writer.save({"state_dict": stored, "metadata": {"kwargs": arguments}}, path)


FORMATS = [
    Reader(LANDMARK, read, files=("weights.pth", "dac/weights.pth")),
    Writer("dac", write, DacConfig, limits, suffixes=(".pth", ".pt"), other_suffixes=(".dac",)),
]
