"""The discriminators that a config asks for."""

import flax.linen as nn
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from codec.config.schema import DiscriminatorConfig
from codec.discriminators.interface import Discriminator, DiscriminatorOutput
from codec.discriminators.stft import StftDiscriminator


def members(settings: DiscriminatorConfig, dtype: DTypeLike | None = None) -> list[Discriminator]:
    """New modules. Their names are the keys of their parameters, and part of their blocks' names."""
    spectral = [
        StftDiscriminator(window, settings.filters, settings.leaky_slope, dtype=dtype, name=f"scale_{index}")
        for index, window in enumerate(settings.windows)
    ]
    extra = [choice.build(dtype=dtype, name=f"{choice.kind}_{index}") for index, choice in enumerate(settings.extra)]
    return [*spectral, *extra]


class Ensemble(nn.Module):
    """All of them as one module. The training step runs them one by one."""

    settings: DiscriminatorConfig

    @nn.compact
    def __call__(self, audio: Float[Array, "batch samples channels"]) -> list[DiscriminatorOutput]:
        return [member(audio) for member in members(self.settings)]
