"""transformers' `MimiModel`, in and out."""

import math
from typing import Any

import numpy as np

from codec.config import validate
from codec.errors import CodecError
from codec.families.mimi import moshi, tensors
from codec.families.mimi.model import MimiConfig
from codec.formats.folders import Folder
from codec.formats.interface import Imported, Storable, odd_codebook_size, translate
from codec.formats.tensors import Tensors, check, fold_weight_norm, renamed
from codec.formats.transformers import KIND, ModelType, Settings

_SAME = {
    "sampling_rate": "sample_rate", "audio_channels": "channels", "hidden_size": "latent_dim", "num_filters": "filters",
    "num_residual_layers": "residual_layers", "kernel_size": "kernel_size", "last_kernel_size": "last_kernel_size",
    "residual_kernel_size": "residual_kernel_size", "dilation_growth_rate": "dilation_base", "compress": "compress",
    "codebook_size": "codebook_size", "num_quantizers": "codebooks", "num_hidden_layers": "transformer_layers",
    "num_attention_heads": "heads", "intermediate_size": "mlp_dim", "sliding_window": "attention_window",
    "layer_scale_initial_scale": "layer_scale",
}  # fmt: skip
_FIXED = {
    "use_causal_conv": True, "pad_mode": "constant", "trim_right_ratio": 1.0, "num_semantic_quantizers": 1,
    "hidden_act": "gelu", "norm_eps": 1e-5, "attention_bias": False,
}  # fmt: skip
"""Settings of which only the default is implemented."""
_DEFAULTS = {"upsample_groups": 512, "num_key_value_heads": 8, "vector_quantization_hidden_dimension": 256}
"""What transformers assumes for settings that here follow from others."""
_NAMES = {
    r"^(encoder|decoder)\.model\.": r"\1.layers.",
    r"(\.conv(tr)?)+\.": ".conv.",
    r"\.transformer\.layers\.": ".layers.",
    r"\.out_proj\.": ".o_proj.",
    r"\.linear([12])\.": r".mlp.fc\1.",
    r"\.norm1\.": ".input_layernorm.",
    r"\.norm2\.": ".post_attention_layernorm.",
    r"\.layer_scale_1\.": ".self_attn_layer_scale.",
    r"\.layer_scale_2\.": ".mlp_layer_scale.",
    r"\.rvq_first\.(vq\.)?": ".semantic_residual_vector_quantizer.",
    r"\.rvq_rest\.(vq\.)?": ".acoustic_residual_vector_quantizer.",
    r"\._codebook\._?": ".codebook.",
    r"\.embedding_sum$": ".embed_sum",
}
"""From moshi's names to those in transformers' files."""
_IN_MEMORY = {
    r"^(encoder|decoder)\.\1_seanet\.": r"\1.",
    r"^(?:encoder|decoder)\.((?:encoder|decoder)_transformer|downsample|upsample)\.": r"\1.",
}
"""From the names in a newer transformers' `state_dict()` to those in its files."""


def read(settings: Settings, stored: Tensors, folder: Folder) -> Imported:
    config = _config_from(settings, folder)
    stored = fold_weight_norm({renamed(name, _IN_MEMORY): value for name, value in stored.items()})
    expected = tensors.expected_shapes(config)
    if _lacks_projections(config):
        identity = np.eye(config.latent_dim, dtype=np.float32)[..., None]
        stored = {_their_names(name)[0]: identity for name in expected if "put_proj." in name} | stored
    their_shapes = {}
    for name, (rows, *others) in expected.items():
        pieces = _their_names(name)
        their_shapes |= dict.fromkeys(pieces, (rows // len(pieces), *others))
    check(their_shapes, stored, folder)
    joined = {name: np.concatenate([stored.pop(piece) for piece in _their_names(name)]) for name in expected}
    return Imported(KIND, config, tensors.from_torch(config, joined))


def _their_names(name: str) -> list[str]:
    """The tensors that make up one of moshi's: three for the queries, keys and values, and else one."""
    name = renamed(name, _NAMES)
    if name.endswith(tensors.QKV):
        return [name.replace("in_proj_weight", f"{role}_proj.weight") for role in "qkv"]
    return [name]


def _lacks_projections(config: MimiConfig) -> bool:
    """transformers leaves the quantizer's projections out if they would not change the width."""
    return tensors.codebook_dim(config) == config.latent_dim


def _derived(config: MimiConfig) -> dict[str, Any]:
    """transformers' settings that here follow from others."""
    return {
        "upsample_groups": config.latent_dim,
        "num_key_value_heads": config.heads,
        "head_dim": config.latent_dim // config.heads,
        "vector_quantization_hidden_dimension": tensors.codebook_dim(config),
    }


def _config_from(settings: Settings, origin: object) -> MimiConfig:
    for half in ("encoder", "decoder"):
        if settings.get(f"{half}_config", {}) is None:
            raise CodecError(f"{origin} has {half}_config=null: it was saved without its {half}. Use a whole model.")
    # A missing key means the released model's value, there as here.
    values = {ours: settings[theirs] for theirs, ours in _SAME.items() if theirs in settings}
    ratios = settings.get("upsampling_ratios") or [8, 6, 5, 4]
    shortcuts = {True: "conv", False: "identity"}
    values |= {
        "strides": ratios[::-1] if isinstance(ratios, list) else ratios,
        "shortcut": translate(origin, "use_conv_shortcut", settings.get("use_conv_shortcut", False), shortcuts),
        "rope_base": _rope_base(settings, origin),
        "quantizer": {"codebook_dim": settings.get("codebook_dim", 256) or settings.get("hidden_size", 512)},
        "bandwidths": (),
    }
    config = validate(MimiConfig, values, str(origin))
    for key, supported in (_FIXED | _derived(config)).items():
        if (value := settings.get(key, _DEFAULTS.get(key))) is not None:
            translate(origin, key, value, {supported: supported})
    for key in ("frame_rate", "_frame_rate"):
        rate = settings.get(key)
        if rate is not None and not (isinstance(rate, int | float) and math.isclose(rate, config.frame_rate)):
            translate(origin, key, rate, {config.frame_rate: config.frame_rate})
    return config.with_codebook_counts([*(1 << power for power in range(9)), config.codebooks])


def _rope_base(settings: Settings, origin: object) -> Any:
    """Older files have `rope_theta` and `rope_scaling`, and newer ones `rope_parameters`."""
    base = settings.get("rope_theta", 10000.0)
    for key in ("rope_parameters", "rope_scaling"):
        rope = settings.get(key) or {}
        if not isinstance(rope, dict) or rope.get("rope_type", rope.get("type", "default")) != "default":
            raise CodecError(f"{origin} has {key}={rope!r}, which is not supported. Only the rope_type 'default' is.")
        base = rope.get("rope_theta", base)
    return base


def limits(config: MimiConfig) -> dict[str, bool]:
    own = {"whose quantizer.codebook_dim equals its latent_dim": _lacks_projections(config)}
    return moshi.limits(config) | odd_codebook_size(config) | own


def export(model: Storable[MimiConfig]) -> tuple[Settings, Tensors]:
    config = model.config
    settings = {theirs: getattr(config, ours) for theirs, ours in _SAME.items()} | _FIXED | _derived(config)
    settings |= {
        "upsampling_ratios": config.strides[::-1],
        "use_conv_shortcut": config.shortcut == "conv",
        "codebook_dim": tensors.codebook_dim(config),
        "rope_theta": config.rope_base,
        "frame_rate": config.frame_rate,
    }
    stored: Tensors = {}
    for name, value in tensors.to_torch(config, model.variables).items():
        pieces = _their_names(name)
        stored |= zip(pieces, np.split(value, len(pieces)), strict=True)
    return settings, stored


FORMATS = [ModelType(MimiConfig, ("mimi",), r"encoder(_seanet)?\.layers\.0\.conv", read, limits, export)]
