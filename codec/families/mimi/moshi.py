"""The weights of Mimi as Kyutai's `moshi` package has them, in and out.

Kyutai's file has no config. One with the shapes of the released model is taken for that, and any other needs a preset.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np

from codec.config import ModelConfig
from codec.errors import CodecError
from codec.families.mimi import tensors
from codec.families.mimi.model import MimiConfig
from codec.formats import native
from codec.formats.folders import Folder
from codec.formats.interface import Imported, Reader, Storable, Writer
from codec.formats.presets import NeedsPreset, stated_config
from codec.formats.tensors import Tensors, fitted, fold_weight_norm, mismatch, renamed
from codec.formats.weights import WeightsFile, main_state_dict, open_weights, unwrapped, write_safetensors
from codec.identity import OWN_NAME

KIND = "state dict under moshi's names"
RELEASED_FILE = "tokenizer-e351c8d8-checkpoint125.safetensors"
_LANDMARK = r"(quantizer\.rvq_(first|rest)|encoder_transformer\.transformer)\."
_SPELLINGS = {
    r"\.in_proj(s\.0)?\.weight$": ".in_proj_weight",
    r"\.out_projs\.0\.": ".out_proj.",
    r"\.inited$": "._initialized",
    r"\.cluster_size$": ".cluster_usage",
    r"\.embed_(avg|sum)$": ".embedding_sum",
}
"""The names that moshi has had before and since the released file."""


def read_folder(folder: Folder, settings: dict[str, Any], preset: str | None) -> Imported | None:
    """The codec of one of Kyutai's repositories, whose config.json names the files of a speech model."""
    if "mimi_name" not in settings:
        return None
    if settings.get("mimi_config_name") and not preset:
        raise CodecError(
            f"{folder} has mimi_config_name={settings['mimi_config_name']!r}, so its codec is not the released one. "
            "Describe it in a YAML file with a `model:` section, and give that as the preset."
        )
    return read(open_weights(folder.need(Path(str(settings["mimi_name"])).name)), preset)


def read(file: WeightsFile, preset: str | None) -> Imported:
    entries = unwrapped(main_state_dict(file), _LANDMARK, file.path)
    stored = fold_weight_norm(file.read({renamed(name, _SPELLINGS): entry for name, entry in entries.items()}))
    stated = stated_config(file, preset, MimiConfig, "a Mimi")
    expected = tensors.expected_shapes(config := stated or MimiConfig())
    if not stated and mismatch(expected, stored):
        raise NeedsPreset(file.path, KIND, stored, MimiConfig, tensors.expected_shapes)
    stored = _reordered(config, fitted(expected, stored, file.path), to_neighbours=False)
    name = str(native.header_in(file).get("name") or OWN_NAME)
    return Imported(KIND, config, tensors.from_torch(config, stored), name)


def _reordered(config: MimiConfig, stored: Tensors, to_neighbours: bool) -> Tensors:
    """moshi rotates neighbouring values of a head together, and we rotate its first half with its second."""
    width = config.latent_dim
    pairs = (2, -1) if to_neighbours else (-1, 2)
    queries_and_keys = np.arange(2 * width).reshape(2 * config.heads, *pairs).swapaxes(1, 2).ravel()
    rows = np.concatenate([queries_and_keys, np.arange(2 * width, 3 * width)])
    return {name: value[rows] if name.endswith(tensors.QKV) else value for name, value in stored.items()}


def limits(config: MimiConfig) -> dict[str, bool]:
    own_keys = MimiConfig.model_fields.keys() - ModelConfig.model_fields.keys()
    differs = any(getattr(config.decoder_config, key) != getattr(config, key) for key in own_keys)
    return {
        "whose decoder differs from its encoder": differs,
        "with a loudness scale": config.loudness_scale,
        "with segments": config.segment_seconds is not None,
    }


def write(model: Storable[MimiConfig], path: Path) -> None:
    config = model.config
    stored = _reordered(config, tensors.to_torch(config, model.variables), to_neighbours=True)
    header = native.header_of(model)
    header["model"] |= {"norm": "none", "decoder": None}
    metadata = {"format": "pt", native.FORMAT: json.dumps(header), "mimi_config": json.dumps(their_config(config))}
    write_safetensors(path, stored, metadata)


def their_config(config: MimiConfig) -> dict[str, Any]:
    """The `mimi_config` with which `moshi.models.get_mimi` builds this architecture."""
    width = config.latent_dim
    seanet = {
        "channels": config.channels, "dimension": width, "n_filters": config.filters, "ratios": config.strides[::-1],
        "n_residual_layers": config.residual_layers, "compress": config.compress, "dilation_base": config.dilation_base,
        "kernel_size": config.kernel_size, "last_kernel_size": config.last_kernel_size,
        "residual_kernel_size": config.residual_kernel_size, "true_skip": config.shortcut == "identity",
        "causal": True, "norm": "none", "pad_mode": "constant",
    }  # fmt: skip
    quantizer = {
        "dimension": tensors.codebook_dim(config), "n_q": config.codebooks, "bins": config.codebook_size,
        "input_dimension": width, "output_dimension": width,
    }  # fmt: skip
    transformer = {
        "d_model": width, "input_dimension": width, "output_dimensions": [width], "num_heads": config.heads,
        "num_layers": config.transformer_layers, "dim_feedforward": config.mlp_dim, "context": config.attention_window,
        "max_period": config.rope_base, "layer_scale": config.layer_scale, "causal": True, "conv_layout": True,
        "gating": "none", "norm": "layer_norm", "positional_embedding": "rope",
    }  # fmt: skip
    audio = {"sample_rate": config.sample_rate, "channels": config.channels, "frame_rate": config.frame_rate}
    return audio | {"seanet": seanet, "quantizer": quantizer, "transformer": transformer}


FORMATS = [
    # The SEANet's tensors have an EnCodec's names.
    Reader(_LANDMARK, read, precedence=1, files=(RELEASED_FILE,), read_folder=read_folder),
    Writer("moshi", write, MimiConfig, limits, suffixes=(".safetensors",)),
]
