"""AudioCraft's exported and training checkpoints, whose config is YAML text or a pickled OmegaConf."""

import re
from functools import partial
from typing import Any

from codec.config import validate, yaml_text
from codec.errors import CodecError
from codec.families.encodec import tensors
from codec.families.encodec.model import EncodecConfig
from codec.formats.interface import Imported, ImportedDiscriminator, translate
from codec.formats.torch_file import Inert, TorchFile
from codec.formats.weights import state_dict

_NETWORK: dict[str, tuple[str, Any, dict[Any, Any] | None]] = {
    # Ours: their key, their constructor's default, and how the value translates.
    "causal": ("causal", False, None),
    "norm": ("norm", "none", tensors.NORMS),
    "padding": ("pad_mode", "reflect", tensors.PADDINGS),
    "shortcut": ("true_skip", True, {True: "identity", False: "conv"}),
    "filters": ("n_filters", 32, None),
    "strides": ("ratios", [8, 5, 4, 2], None),
    "residual_layers": ("n_residual_layers", 3, None),
    "dilation_base": ("dilation_base", 2, None),
    "compress": ("compress", 2, None),
    "kernel_size": ("kernel_size", 7, None),
    "last_kernel_size": ("last_kernel_size", 7, None),
    "residual_kernel_size": ("residual_kernel_size", 3, None),
    "lstm_layers": ("lstm", 0, None),
    "plain_outer_blocks": ("disable_norm_outer_blocks", 0, None),
}
_ONLY = {"activation": "ELU", "activation_params.alpha": 1.0, "norm_params.eps": 1e-5}
_MAX_REFERENCES = 20


class Settings:
    """Dotted keys of `xp.cfg`, with references such as `${encodec.causal}` followed."""

    def __init__(self, file: TorchFile) -> None:
        self._root, self.origin = file.content["xp.cfg"], file.path
        if isinstance(self._root, str):
            self._root = yaml_text.load(self._root, f"The config in {file.path}", typed=True)

    def get(self, key: str, default: Any = None, depth: int = 0) -> Any:
        node = self._follow(self._root, depth)
        for part in key.split("."):
            if not isinstance(node, dict) or part not in node:
                return default
            node = self._follow(node[part], depth)
        return [self._follow(item, depth) for item in node] if isinstance(node, list | tuple) else node

    def require(self, key: str, value: Any) -> None:
        translate(self.origin, key, self.get(key, value), {value: None})

    def network(self, side: str, key: str, default: Any) -> Any:
        return self.get(f"seanet.{side}.{key}", self.get(f"seanet.{key}", default))

    def _follow(self, node: Any, depth: int) -> Any:
        if isinstance(node, Inert) and isinstance(node.state, dict):
            node = node.state.get("_content", node.state.get("_val"))
        if not isinstance(node, str) or not (reference := re.fullmatch(r"\$\{(.*)\}", node)):
            return node
        target = self.get(reference[1], self, depth + 1) if depth < _MAX_REFERENCES else self
        if target is self:
            raise CodecError(f"The config in {self.origin} refers to {node}, which it does not define.")
        return target


def read(file: TorchFile, entries: dict[str, Any]) -> Imported:
    settings = Settings(file)
    config = _config_from(settings)
    variables = tensors.from_torch(config, file.read(entries), file.path)
    kind = "AudioCraft training checkpoint" if "model" in file.content else "AudioCraft exported checkpoint"
    return Imported(kind, config, variables, discriminator=partial(_discriminator, file, settings))


def _network(settings: Settings, side: str) -> dict[str, Any]:
    for key, value in _ONLY.items():
        translate(settings.origin, key, settings.network(side, key, value), {value: None})
    values = {}
    for ours, (theirs, default, choices) in _NETWORK.items():
        value = settings.network(side, theirs, default)
        values[ours] = translate(settings.origin, theirs, value, choices) if choices else value
    return values | {"strides": values["strides"][::-1]} if isinstance(values["strides"], list) else values


def _config_from(settings: Settings) -> EncodecConfig:
    settings.require("encodec.autoencoder", "seanet")
    settings.require("encodec.quantizer", "rvq")
    encoder, decoder = _network(settings, "encoder"), _network(settings, "decoder")
    final = settings.network("decoder", "final_activation", None)
    values = encoder | {
        "sample_rate": settings.get("encodec.sample_rate", settings.get("sample_rate")),
        "channels": settings.network("encoder", "channels", 1),
        "latent_dim": settings.network("encoder", "dimension", 128),
        "codebooks": settings.get("rvq.n_q", 8),
        "bandwidths": (),
        "codebook_size": settings.get("rvq.bins", 1024),
        "loudness_scale": settings.get("encodec.renormalize", False),
        "trim_right": settings.network("decoder", "trim_right_ratio", 1.0),
        "output_tanh": translate(settings.origin, "final_activation", final, {None: False, "Tanh": True}),
        "decoder": None if decoder == encoder else decoder,
    }
    config = validate(EncodecConfig, values, str(settings.origin))
    # A model trained with dropout works with any number of codebooks. The powers of two are offered.
    fewer = [1 << power for power in range(9)] if settings.get("rvq.q_dropout") else []
    return config.with_codebook_counts([*fewer, config.codebooks])


def _discriminator(file: TorchFile, settings: Settings) -> ImportedDiscriminator | None:
    entries = state_dict(file, file.content.get("adv_losses"), "msstftd.adversary.")
    if not entries:
        return None
    windows = settings.get("msstftd.n_ffts", [1024, 2048, 512])
    for key, value in {"win_lengths": windows, "hop_lengths": [window // 4 for window in windows]}.items():
        if settings.get(f"msstftd.{key}", value) != value:
            raise CodecError(
                f"The discriminator in {file.path} has other {key} than {value}. `codec convert` leaves it out."
            )
    settings.require("msstftd.activation", "LeakyReLU")
    slope = settings.get("msstftd.activation_params.negative_slope", 0.2)
    stored = file.read({name: entry for name, entry in entries.items() if "spec_transform" not in name})
    return tensors.imported_discriminator(tuple(windows), slope, stored)
