"""transformers' `EncodecModel`, in and out."""

import math
import re
from typing import Any, cast

from codec.config import validate
from codec.errors import CodecError
from codec.families.encodec import tensors
from codec.families.encodec.model import EncodecConfig
from codec.families.seanet import SEANetConfig
from codec.formats.folders import Folder
from codec.formats.interface import Imported, Storable, odd_codebook_size, translate
from codec.formats.tensors import Tensors, fitted
from codec.formats.transformers import KIND, ModelType, Settings
from codec.identity import OWN_NAME, meta_name

_SAME = {
    "sampling_rate": "sample_rate", "audio_channels": "channels", "normalize": "loudness_scale",
    "chunk_length_s": "segment_seconds", "hidden_size": "latent_dim", "num_filters": "filters",
    "num_residual_layers": "residual_layers", "kernel_size": "kernel_size", "last_kernel_size": "last_kernel_size",
    "residual_kernel_size": "residual_kernel_size", "dilation_growth_rate": "dilation_base",
    "compress": "compress", "num_lstm_layers": "lstm_layers", "trim_right_ratio": "trim_right",
    "codebook_size": "codebook_size", "use_causal_conv": "causal",
}  # fmt: skip
_TRANSLATED: dict[str, tuple[str, dict[Any, str]]] = {
    "norm_type": ("norm", tensors.NORMS),
    "pad_mode": ("padding", tensors.PADDINGS),
    "use_conv_shortcut": ("shortcut", {True: "conv", False: "identity"}),
}
_NAME_KEY = "ecdc_model_name"


def read(settings: Settings, stored: Tensors, folder: Folder) -> Imported:
    stages = {name.split(".")[2] for name in stored if name.startswith("quantizer.layers.")}
    config = _config_from(settings, max(1, len(stages)), folder)
    expected = tensors.expected_shapes(config)
    stored = fitted({_their_name(name): shape for name, shape in expected.items()}, stored, folder)
    variables = tensors.from_torch(config, {name: stored[_their_name(name)] for name in expected}, folder)
    return Imported(KIND, config, variables, str(settings.get(_NAME_KEY) or meta_name(config) or OWN_NAME))


def _their_name(name: str) -> str:
    name = name.replace(".model.", ".layers.").replace(".vq.", ".").replace("._codebook.", ".codebook.")
    return re.sub(r"\.conv(tr)?\.(conv|norm)(tr)?\.", r".\2.", name)


def _config_from(settings: Settings, codebooks: int, origin: object) -> EncodecConfig:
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
    unit = _their_kbps(config, 1)
    return config.with_codebook_counts([math.floor(kbps / unit + 1e-9) for kbps in offered] or [codebooks])


def limits(config: EncodecConfig) -> dict[str, bool]:
    decoder = cast(EncodecConfig, config.decoder_config)
    differs = any(getattr(decoder, key) != getattr(config, key) for key in SEANetConfig.model_fields)
    return odd_codebook_size(config) | {
        "without a norm": config.norm == "none",
        "with blocks that lack the norm": config.plain_outer_blocks > 0,
        "without an LSTM": config.lstm_layers == 0,
        "whose decoder differs from its encoder": differs,
        "that ends in tanh": decoder.output_tanh,
    }


def export(model: Storable[EncodecConfig]) -> tuple[Settings, Tensors]:
    config, decoder = model.config, cast(EncodecConfig, model.config.decoder_config)
    settings = {theirs: getattr(config, ours) for theirs, ours in _SAME.items()}
    for theirs, (ours, choices) in _TRANSLATED.items():
        settings[theirs] = next(key for key, value in choices.items() if value == getattr(config, ours))
    counts = sorted({*map(config.codebooks_at, config.bandwidths), config.codebooks})
    segments = {"chunk_length_s": config.segment_seconds, "overlap": config.overlap if config.segment_seconds else None}
    settings |= segments | {
        _NAME_KEY: model.name,
        "upsampling_ratios": config.strides[::-1],
        "codebook_dim": config.latent_dim,
        "trim_right_ratio": decoder.trim_right if config.causal else 1.0,
        "target_bandwidths": [_bandwidth_for(config, count) for count in counts],
    }
    stored = {_their_name(name): value for name, value in tensors.to_torch(config, model.variables).items()}
    return settings, stored


def _their_kbps(config: EncodecConfig, codebooks: int) -> float:
    """transformers rounds the frame rate up before it counts codebooks."""
    return codebooks * config.bits * math.ceil(config.frame_rate) / 1000


def _bandwidth_for(config: EncodecConfig, count: int) -> float:
    """transformers derives the number of codebooks by rounding down, so the product must not fall a bit short."""
    kbps = _their_kbps(config, count)
    return kbps if kbps * 1000 >= round(kbps * 1000) else math.nextafter(kbps, math.inf)


FORMATS = [ModelType(EncodecConfig, ("encodec", ""), r"encoder\.layers\.0\.conv", read, limits, export)]
