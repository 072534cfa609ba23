"""transformers' `EncodecModel`, in and out."""

import math
import re
from typing import Any

from codec.config import ModelConfig, validate
from codec.errors import CodecError
from codec.families.encodec import tensors as encodec_tensors
from codec.families.encodec.model import EncodecConfig
from codec.families.seanet import SEANetConfig
from codec.formats import tensors
from codec.formats.folders import Folder
from codec.formats.imported import NORMS, PADDINGS, count_codebooks, their_kbps, translate
from codec.identity import OWN_NAME, meta_name
from codec.inference.model import Model

_SAME = {
    "sampling_rate": "sample_rate", "audio_channels": "channels", "normalize": "loudness_scale",
    "chunk_length_s": "segment_seconds", "hidden_size": "latent_dim", "num_filters": "filters",
    "num_residual_layers": "residual_layers", "kernel_size": "kernel_size", "last_kernel_size": "last_kernel_size",
    "residual_kernel_size": "residual_kernel_size", "dilation_growth_rate": "dilation_base",
    "compress": "compress", "num_lstm_layers": "lstm_layers", "trim_right_ratio": "trim_right",
    "codebook_size": "codebook_size", "use_causal_conv": "causal",
}  # fmt: skip
_TRANSLATED: dict[str, tuple[str, dict[Any, str]]] = {
    "norm_type": ("norm", NORMS),
    "pad_mode": ("padding", PADDINGS),
    "use_conv_shortcut": ("shortcut", {True: "conv", False: "identity"}),
}
_NAME_KEY = "ecdc_model_name"


def read(settings: dict[str, Any], stored: tensors.Tensors, folder: Folder) -> Model:
    stages = count_codebooks(name.replace("quantizer.", "quantizer.vq.") for name in stored)
    config = _config_from(settings, max(1, stages), folder)
    expected = encodec_tensors.expected_shapes(config)
    their_shapes = {_their_name(name): shape for name, shape in expected.items()}
    stored = tensors.restore_weight_norm(stored, their_shapes)
    tensors.check(their_shapes, stored, folder)
    variables = encodec_tensors.from_torch(config, {name: stored[_their_name(name)] for name in expected}, folder)
    return Model(config, variables, str(settings.get(_NAME_KEY) or meta_name(config) or OWN_NAME))


def _their_name(name: str) -> str:
    name = name.replace(".model.", ".layers.").replace(".vq.", ".").replace("._codebook.", ".codebook.")
    return re.sub(r"\.conv(tr)?\.(conv|norm)(tr)?\.", r".\2.", name)


def _config_from(settings: dict[str, Any], codebooks: int, origin: object) -> EncodecConfig:
    # A missing key means the 24 kHz model's value, there as here.
    values = {ours: settings[theirs] for theirs, ours in _SAME.items() if theirs in settings}
    for theirs, (ours, choices) in _TRANSLATED.items():
        if theirs in settings:
            values[ours] = translate(origin, theirs, settings[theirs], choices)
    if isinstance(ratios := settings.get("upsampling_ratios", [8, 5, 4, 2]), list):
        ratios = ratios[::-1]
    if values.get("segment_seconds") is not None:
        values["overlap"] = settings.get("overlap") or 0.0
    offered = settings.get("target_bandwidths", EncodecConfig().bandwidths)
    if not isinstance(offered, list | tuple) or not all(
        isinstance(kbps, int | float) and 0 < kbps < 1e6 for kbps in offered
    ):
        raise CodecError(f"{origin} has target_bandwidths={offered!r}, which is not a list of kbps.")
    config = validate(
        EncodecConfig, values | {"strides": ratios, "codebooks": codebooks, "bandwidths": ()}, str(origin)
    )
    unit = their_kbps(config.sample_rate, config.hop, config.bits, 1)
    return config.with_codebook_counts([math.floor(kbps / unit + 1e-9) for kbps in offered] or [codebooks])


def expressible(any_config: ModelConfig) -> EncodecConfig:
    config = encodec_tensors.as_encodec(any_config)
    if reasons := _inexpressible(config):
        raise CodecError(
            f"transformers cannot express a model {' or '.join(reasons)}. Use --to encodec or --to native."
        )
    return config


def export(model: Model) -> tuple[dict[str, Any], dict[str, Any], tensors.Tensors]:
    config = expressible(model.config)
    settings = {theirs: getattr(config, ours) for theirs, ours in _SAME.items()}
    for theirs, (ours, choices) in _TRANSLATED.items():
        settings[theirs] = next(key for key, value in choices.items() if value == getattr(config, ours))
    counts = sorted({*map(config.codebooks_at, config.bandwidths), config.codebooks})
    segments = {"chunk_length_s": config.segment_seconds, "overlap": config.overlap if config.segment_seconds else None}
    settings |= segments | {
        "model_type": "encodec",
        _NAME_KEY: model.name,
        "architectures": ["EncodecModel"],
        "upsampling_ratios": config.strides[::-1],
        "codebook_dim": config.latent_dim,
        "trim_right_ratio": config.trim_right if config.causal else 1.0,
        "target_bandwidths": [_bandwidth_for(config, count) for count in counts],
    }
    extractor = {
        "feature_extractor_type": "EncodecFeatureExtractor",
        "feature_size": config.channels,
        "sampling_rate": config.sample_rate,
    }
    stored = {_their_name(name): value for name, value in encodec_tensors.to_torch(config, model.variables).items()}
    return settings, extractor | segments, stored


def _bandwidth_for(config: EncodecConfig, count: int) -> float:
    """transformers derives the number of codebooks by rounding down, so the product must not fall a bit short."""
    kbps = their_kbps(config.sample_rate, config.hop, config.bits, count)
    return kbps if kbps * 1000 >= round(kbps * 1000) else math.nextafter(kbps, math.inf)


def _inexpressible(config: EncodecConfig) -> list[str]:
    differs = any(getattr(config.decoder_config, key) != getattr(config, key) for key in SEANetConfig.model_fields)
    reasons = {
        "without a norm": config.norm == "none",
        "with blocks that lack the norm": config.plain_outer_blocks > 0,
        "without an LSTM": config.lstm_layers == 0,
        "whose decoder differs from its encoder": differs,
        "that ends in tanh": config.output_tanh,
    }
    return [reason for reason, holds in reasons.items() if holds]
