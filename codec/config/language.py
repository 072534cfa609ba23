"""What a language model over codes is, and the run that trains one."""

from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import Field

from codec.config.architecture import ModelConfig
from codec.config.resolve import differences, layered
from codec.config.run import RunConfig
from codec.config.section import Section
from codec.errors import CodecError

_RECIPE = {
    "data": {"gain_db": [-10, 6]},
    "optimizer": {
        "name": "muon",
        "learning_rate": 3e-3,
        "betas": [0.9, 0.99],
        "warmup_steps": 20,
        "final_share": 0.02,
    },
    "train": {"steps": 3000, "batch_size": 8, "log_every": 50, "checkpoint_every": 500, "validate_every": 500},
}


class LanguageConfig(Section):
    frames: int = Field(default=8, ge=1, le=64)
    """The number of earlier frames that the language model sees when it predicts a code."""
    embedding: int = Field(default=64, ge=1, le=512)
    """The size of the vector that stands for a code in the language model."""
    width: int = Field(default=192, ge=1, le=4096)
    """The size of the language model's hidden layers."""
    layers: int = Field(default=1, ge=0, le=8)
    """The number of gated blocks that run once for each frame. As many again run once for each code."""


class LanguageRun(RunConfig):
    """`model` is the codec whose codes are predicted."""

    lm: LanguageConfig = LanguageConfig()
    books: str
    """The fingerprint of the codec's codebooks."""

    @property
    def codebooks(self) -> int:
        """The number of codebooks at the highest bandwidth."""
        return self.model.codebooks_at(self.model.bandwidths[-1])


def resolve_language(model: ModelConfig, overrides: Iterable[str], flags: Mapping[str, Any]) -> LanguageRun:
    given = {"model": model.model_dump(), "data": {"clip_seconds": min(1.0, model.segment_seconds or 1.0)}}
    config = layered(LanguageRun, overrides, _RECIPE, given, flags)
    changed = [f"model.{key}" for key in differences(model, config.model)]
    if changed := changed + ["books"] * (config.books != flags["books"]):
        raise CodecError(f"The codec stays as it is, so leave out {', '.join(changed)}. The keys to set are lm.*.")
    if config.mesh.sync_every > 1:
        raise CodecError("A language model takes no local steps. Leave out mesh.sync_every.")
    return config
