"""The language model over codes, in floating point, for training. `predictor.py` is its integer twin.

A summary of the last frames and the sum of this frame's earlier codes predict each code. Every operation has an
exact fixed-point counterpart, and every activation is bounded, so that the twin cannot overflow.
"""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from codec.config.language import LanguageConfig

BOUND = 16
"""No activation is larger."""


def _bounded(x: Array) -> Array:
    return jnp.clip(x, -BOUND, BOUND)


def _blocks(config: LanguageConfig, x: Array) -> Array:
    """Gated residual blocks. The product lets loudness scale what the waveform's shape predicts."""
    for index in range(config.layers):
        gate, value = jnp.split(_bounded(nn.Dense(2 * config.width, name=f"expand_{index}")(x)), 2, axis=-1)
        mix = nn.Dense(config.width, kernel_init=nn.initializers.zeros, name=f"mix_{index}")
        x = _bounded(x + mix(_bounded(nn.relu(gate) * value)))
    return x


class Summariser(nn.Module):
    """What the frames before each frame, and the codes before each code in its frame, say about it."""

    config: LanguageConfig
    codebooks: int
    codebook_size: int

    @nn.compact
    def __call__(
        self, codes: Int[Array, "batch frames codebooks"], used: Int[Array, "batch"]
    ) -> tuple[Float[Array, "batch frames width"], Float[Array, "batch frames codebooks embedding"]]:
        """Each row's past has only its first `used` codebooks, as in a file of that bandwidth."""
        config, (_, frames, codebooks), stages = self.config, codes.shape, jnp.arange(self.codebooks)
        table = self.param("codes", nn.initializers.normal(0.02), (codebooks, self.codebook_size, config.embedding))
        picked = _bounded(table[stages, codes]) * (stages < used[:, None])[:, None, :, None]
        sums = jnp.einsum("bfje,kj->bfke", picked, jnp.tri(codebooks + 1, codebooks, -1))
        past = jnp.pad(_bounded(sums[:, :-1, -1]), ((0, 0), (config.frames, 0), (0, 0)))
        window = jnp.concatenate([past[:, start : start + frames] for start in range(config.frames)], axis=-1)
        counts = self.param("counts", nn.initializers.zeros, (codebooks, config.width))
        x = _bounded(nn.Dense(config.width, name="input")(window) + _bounded(counts[used - 1, None]))
        return _blocks(config, x), _bounded(sums[:, :, :-1])


class Predictor(nn.Module):
    """Each code's logits, as base-2 logarithms."""

    config: LanguageConfig
    codebook_size: int

    @nn.compact
    def __call__(
        self, summary: Float[Array, "batch frames width"], earlier: Float[Array, "batch frames codebooks embedding"]
    ) -> Float[Array, "codebooks batch frames codes"]:
        config, codebooks, size = self.config, earlier.shape[2], self.codebook_size
        stages = self.param("stages", nn.initializers.zeros, (codebooks, config.width))
        x = nn.Dense(config.width, name="input")(jnp.moveaxis(earlier, 2, 0))
        x = _blocks(config, _bounded(x + summary + _bounded(stages[:, None, None])))
        query = _bounded(nn.Dense(config.embedding, kernel_init=nn.initializers.zeros, name="query")(x))
        keys = self.param("keys", nn.initializers.normal(0.02), (codebooks, config.embedding, size))
        priors = self.param("priors", nn.initializers.zeros, (codebooks, size))
        return jnp.einsum("kbfe,kec->kbfc", query, keys) + priors[:, None, None]
