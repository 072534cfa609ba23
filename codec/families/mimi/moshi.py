"""The weights of Mimi as Kyutai's `moshi` package has them, in and out.

Kyutai's file has no config. One with the shapes of the released model is taken for that, and any other needs a preset.
"""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from codec.config import ModelConfig
from codec.errors import CodecError
from codec.families.mimi import tensors as mimi_tensors
from codec.families.mimi.model import MimiConfig
from codec.formats import native, tensors
from codec.formats.folders import Folder
from codec.formats.imported import Imported
from codec.formats.presets import NeedsPreset, Shapes, preset_config
from codec.formats.weights import WeightsFile, write_safetensors
from codec.identity import OWN_NAME
from codec.inference.model import Model

KIND = "state dict under moshi's names"
RELEASED_FILE = "tokenizer-e351c8d8-checkpoint125.safetensors"
_SPELLINGS = {
    r"\.in_proj(s\.0)?\.weight$": ".in_proj_weight",
    r"\.out_projs\.0\.": ".out_proj.",
    r"\.inited$": "._initialized",
    r"\.cluster_size$": ".cluster_usage",
    r"\.embed_(avg|sum)$": ".embedding_sum",
}
"""The names that moshi has had before and since the released file."""


def holds_mimi(names: Iterable[str]) -> bool:
    return any(name.startswith((*mimi_tensors.PARTS.values(), "encoder_transformer.transformer.")) for name in names)


def file_in(folder: Folder, settings: dict[str, Any], preset: str | None) -> Path:
    """The codec of one of Kyutai's repositories, whose config.json names the files of a speech model."""
    if settings.get("mimi_config_name") and not preset:
        raise CodecError(
            f"{folder} has mimi_config_name={settings['mimi_config_name']!r}, so its codec is not the released one. "
            "Describe it in a YAML file with a `model:` section, and give that as the preset."
        )
    return folder.need(Path(str(settings["mimi_name"])).name)


def read(file: WeightsFile, entries: dict[str, Any], preset: str | None) -> Imported:
    stored = file.read({mimi_tensors.renamed(name, _SPELLINGS): entry for name, entry in entries.items()})
    stored, header = tensors.fold_weight_norm(stored), native.header_in(file)
    config = native.config_from(header, file.path) if header else preset_config(preset) if preset else MimiConfig()
    if not isinstance(config, MimiConfig) or (expected := _expected_shapes(config)) is None:
        raise CodecError(
            f"{file.path} holds a Mimi with the split quantizer, and {preset or 'its config'} is of the family "
            f"{config.family} with the quantizer {config.quantizer.kind}."
        )
    if not header and not preset and tensors.mismatch(expected, stored):
        raise NeedsPreset(file.path, KIND, stored, _expected_shapes)
    stored = tensors.restore_weight_norm(stored, expected)
    tensors.check(expected, stored, file.path)
    variables = mimi_tensors.from_torch(config, _reordered(config, stored, to_neighbours=False))
    return Imported(KIND, Model(config, variables, str(header.get("name") or OWN_NAME)))


def _expected_shapes(config: ModelConfig) -> Shapes | None:
    if isinstance(config, MimiConfig) and config.quantizer.kind == "split":
        return mimi_tensors.expected_shapes(config)
    return None


def _reordered(config: MimiConfig, stored: tensors.Tensors, to_neighbours: bool) -> tensors.Tensors:
    """moshi rotates neighbouring values of a head together, and we rotate its first half with its second."""
    width = config.latent_dim
    pairs = (2, -1) if to_neighbours else (-1, 2)
    queries_and_keys = np.arange(2 * width).reshape(2 * config.heads, *pairs).swapaxes(1, 2).ravel()
    rows = np.concatenate([queries_and_keys, np.arange(2 * width, 3 * width)])
    return {name: value[rows] if name.endswith(mimi_tensors.QKV) else value for name, value in stored.items()}


def write(model: Model, path: Path) -> None:
    config = mimi_tensors.as_mimi(model.config)
    stored = _reordered(config, mimi_tensors.to_torch(config, model.variables), to_neighbours=True)
    header = native.header_of(model)
    header["model"]["norm"] = "none"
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
        "dimension": mimi_tensors.codebook_dim(config), "n_q": config.codebooks, "bins": config.codebook_size,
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
