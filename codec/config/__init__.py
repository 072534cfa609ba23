"""The typed schema, the presets and `key=value` overrides."""

from codec.config.architecture import ModelConfig
from codec.config.resolve import differences, dump, preset_names, resolve, resolve_model, validate
from codec.config.schema import Config

__all__ = [
    "Config",
    "ModelConfig",
    "differences",
    "dump",
    "preset_names",
    "resolve",
    "resolve_model",
    "validate",
]
