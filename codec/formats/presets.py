"""The architectures that a user can name for a checkpoint that does not state its own."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from codec.config import ModelConfig, preset_names, resolve_model
from codec.config.resolve import is_for_fine_tuning
from codec.errors import CodecError
from codec.families.encodec.model import EncodecConfig
from codec.formats import tensors

Shapes = dict[str, tuple[int, ...]]
_GROUP_NORM = {"loudness_scale": True, "causal": False, "norm": "group"}
_ENCODEC_PYTORCH: dict[str, dict[str, Any]] = {
    "encodec_pytorch": {"loudness_scale": True},
    "encodec_pytorch_group": _GROUP_NORM,
    "encodec_pytorch_segmented": _GROUP_NORM | {"segment_seconds": 1.0},
}


class NeedsPreset(CodecError):
    """Lists the presets that fit. `expected_shapes` gives None for an architecture that the format cannot hold."""

    def __init__(
        self, path: Path, kind: str, stored: tensors.Tensors, expected_shapes: Callable[[ModelConfig], Shapes | None]
    ) -> None:
        self.kind, self.values = kind, sum(tensor.size for tensor in stored.values())
        mismatches, distances = {}, {}
        for name in _presets():
            if (expected := expected_shapes(preset_config(name))) is None:
                continue
            restored = tensors.restore_weight_norm(stored, expected)
            mismatches[name] = tensors.mismatch(expected, restored)
            distances[name] = len(expected.items() ^ {(key, tensor.shape) for key, tensor in restored.items()})
        self.fitting = [name for name, mismatch in mismatches.items() if not mismatch]
        closest = min(distances, key=distances.__getitem__)
        advice = (
            f"These presets fit its shapes: {', '.join(self.fitting)}."
            if self.fitting
            else f"No preset fits its shapes (the nearest is {closest}: {mismatches[closest]}), "
            "so describe it in a YAML file with a `model:` section, and give that as the preset."
        )
        super().__init__(
            f"{path} does not say its architecture. Name it with `codec convert {path} DEST --preset NAME`, or "
            f"`preset=` in Python. {advice}"
        )


def _presets() -> list[str]:
    return [*(name for name in preset_names() if not is_for_fine_tuning(name)), *_ENCODEC_PYTORCH]


def preset_config(name: str) -> ModelConfig:
    if name in _ENCODEC_PYTORCH:
        return EncodecConfig(**_ENCODEC_PYTORCH[name])
    if name not in preset_names() and not Path(name).expanduser().is_file():
        raise CodecError(f"{name} is neither a YAML file nor a preset. The presets are {', '.join(_presets())}.")
    return resolve_model(name)
