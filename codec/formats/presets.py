"""The architectures that a user can name for a checkpoint that does not state its own."""

from collections.abc import Callable
from pathlib import Path
from typing import cast

from codec.config import ModelConfig, preset_names, resolve_model
from codec.config.resolve import is_for_fine_tuning
from codec.errors import CodecError
from codec.formats import native, tensors
from codec.formats.interface import Family, Reader, declared, obstacle_in
from codec.formats.weights import WeightsFile


class NeedsPreset(CodecError):
    """Lists the presets of this family that fit the stored tensors."""

    def __init__(
        self,
        path: Path,
        kind: str,
        stored: tensors.Tensors,
        family: type[Family],
        expected_shapes: Callable[[Family], tensors.Shapes],
    ) -> None:
        self.kind, self.values = kind, sum(tensor.size for tensor in stored.values())
        mismatches, distances = {}, {}
        for name in _presets():
            if obstacle_in(config := preset_config(name), family):
                continue
            expected = expected_shapes(cast(Family, config))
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


def stated_config(file: WeightsFile, preset: str | None, family: type[Family], noun: str) -> Family | None:
    """The config in the metadata of our own export, or else the preset's. `noun` is what the file was found to hold."""
    if header := native.header_in(file):
        source, config = "its config", native.config_from(header, file.path)
    elif preset:
        source, config = preset, preset_config(preset)
    else:
        return None
    if obstacle := obstacle_in(config, family):
        raise CodecError(f"{file.path} holds {noun}, and {source} describes a model {obstacle}.")
    return cast(Family, config)


def _readers_presets() -> dict[str, ModelConfig]:
    return {name: config for reader in declared(Reader) for name, config in reader.presets.items()}


def _presets() -> list[str]:
    return [*(name for name in preset_names() if not is_for_fine_tuning(name)), *_readers_presets()]


def preset_config(name: str) -> ModelConfig:
    if config := _readers_presets().get(name):
        return config
    if name not in preset_names() and not Path(name).expanduser().is_file():
        raise CodecError(f"{name} is neither a YAML file nor a preset. The presets are {', '.join(_presets())}.")
    return resolve_model(name)
