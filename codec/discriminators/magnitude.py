"""A small discriminator of compressed magnitudes, which leaves chance within a few hundred steps."""

from typing import Annotated

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float
from pydantic import Field

from codec.config.registry import DISCRIMINATORS
from codec.discriminators.interface import Discriminator, DiscriminatorOutput
from codec.nn.kernels.activation import leaky_relu
from codec.nn.layers import Linear
from codec.nn.spectrum import power_of, stft

PRE_EMPHASIS, GAIN, POWER_FLOOR, EXPONENT, USUAL_MAGNITUDE = 0.9, 36.0, 1e-5, 0.3, 0.6
"""With these, the compressed bins of speech at an ordinary level lie around zero at all frequencies."""
SLOPE = 0.2
_PATCHES = ((4, 2, 8), (2, 2, 2), (2, 1, 2))
"""For each layer: the frames in a patch, the frames from one patch to the next, and the bins or bands in a patch."""


@DISCRIMINATORS.register("magnitude")
class MagnitudeDiscriminator(Discriminator):
    """Each layer is one matrix over patches of the spectrogram, with a bias that tells it the patch's frequency.

    In an uncompressed spectrum, all but the loudest bins are too small for a new network to notice.
    """

    window: Annotated[int, Field(ge=64, le=16384, multiple_of=64)] = 512
    filters: Annotated[int, Field(ge=1, le=1024)] = 32

    @nn.compact
    def __call__(self, audio: Float[Array, "batch samples channels"]) -> DiscriminatorOutput:
        x, features = self._spectrogram(audio).astype(self.dtype or audio.dtype), []
        for index, patch in enumerate(_PATCHES):
            patches = _patches(x, *patch)
            x = Linear(self.filters, name=f"patches_{index}")(jax.lax.collapse(patches, 1, 3))
            x = x.reshape(*patches.shape[:3], -1)
            place = self.param(f"place_{index}", nn.initializers.zeros, x.shape[2:], jnp.float32)
            x = leaky_relu(x + place.astype(x.dtype), SLOPE)
            features.append(x)
        return Linear(1, name="output")(jax.lax.collapse(x, 1, 3)), features

    def _spectrogram(self, audio: Float[Array, "batch samples channels"]) -> Float[Array, "batch frames bins channels"]:
        shortest = self.window + 1
        x = jnp.pad(audio.swapaxes(1, 2), ((0, 0), (0, 0), (0, max(shortest - audio.shape[1], 0))))
        spectrum = stft(x[..., 1:] - PRE_EMPHASIS * x[..., :-1], self.window, hops_in_window=2)[..., :-1]
        power = GAIN**2 * power_of(spectrum)
        return jnp.moveaxis(jnp.exp(EXPONENT / 2 * jnp.log(power + POWER_FLOOR)) - USUAL_MAGNITUDE, 1, -1)


def _patches(x: Array, frames: int, stride: int, bins: int) -> Array:
    """Takes [batch, frames, bins, channels], and returns [batch, steps, bands, the values of one patch]."""
    x = jnp.pad(x, ((0, 0), (0, max(frames - x.shape[1], 0)), (0, 0), (0, 0)))
    batch, steps, bands = len(x), x.shape[1] // stride, x.shape[2] // bins
    x = x[:, : steps * stride].reshape(batch, steps, stride, bands, -1).swapaxes(2, 3).reshape(batch, steps, bands, -1)
    count = steps - frames // stride + 1
    return jnp.concatenate([x[:, start : start + count] for start in range(frames // stride)], axis=-1)
