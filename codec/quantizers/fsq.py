"""Finite scalar quantization (Mentzer et al., arXiv 2309.15505), with one group of scalars for each codebook."""

import math
from typing import Annotated

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from pydantic import Field

from codec.config.registry import QUANTIZERS
from codec.nn.layers import AnyArray
from codec.quantizers.interface import Quantization, Quantizer, TrainingStep

_MARGIN = 1e-3
"""The bounds are this share wider than the levels, so that tanh can reach the outermost ones."""


@QUANTIZERS.register("fsq")
class FiniteScalarQuantizer(Quantizer):
    """A linear layer makes a few scalars for each codebook, and each scalar is bounded and rounded to a few levels.

    A code numbers one combination of levels. Nothing is looked up, so there are no dead codes to replace and no
    commitment loss. At a lower bandwidth the later groups are zero.
    """

    levels: tuple[Annotated[int, Field(ge=3)], ...] = ()
    """The number of values to which each of a codebook's scalars is rounded. Their product must be
    `model.codebook_size`, and an empty list takes that number's small factors."""

    def setup(self) -> None:
        # A GPU's reduced precision would move scalars across the boundaries between levels.
        self.project_in = nn.Dense(self.codebooks * len(self.level_counts), precision="highest")
        self.project_out = nn.Dense(self.dim, precision="highest")

    def quantize(
        self, latents: Float[Array, "batch frames dim"], active: Int[Array, "batch"], step: TrainingStep | None = None
    ) -> Quantization:
        scalars = self._scalars(latents)
        rounded = jnp.round(scalars)
        codes = ((rounded.astype(jnp.int32) + self.level_counts // 2) * self.place_values).sum(-1, dtype=jnp.int32)
        on = (jnp.arange(self.codebooks) < active[:, None])[:, None]
        straight_through = scalars + jax.lax.stop_gradient(rounded - scalars)
        values = self._project_out(jnp.where(on[..., None], straight_through, 0))
        return Quantization(values, jnp.where(on, codes, 0))

    def decode(self, codes: Int[AnyArray, "batch frames used"]) -> Float[Array, "batch frames dim"]:
        """A code outside the codebook gives NaN."""
        codes = jnp.asarray(codes)[..., None]
        rounded = (codes // self.place_values % self.level_counts - self.level_counts // 2).astype(jnp.float32)
        rounded = jnp.where((codes >= 0) & (codes < self.codebook_size), rounded, jnp.nan)
        return self._project_out(jnp.pad(rounded, ((0, 0), (0, 0), (0, self.codebooks - codes.shape[2]), (0, 0))))

    def unrounded(self, latents: Float[Array, "batch frames dim"]) -> Float[Array, "batch frames dim"]:
        return self._project_out(self._scalars(latents))

    @nn.nowrap
    def check(self) -> None:
        if not self.levels and not _small_factors(self.codebook_size):
            raise ValueError(
                f"codebook_size={self.codebook_size} is no product of numbers from 3 to 8. Choose one that is, such as "
                "1000, or give model.quantizer.levels"
            )
        if (size := math.prod(self.levels or [self.codebook_size])) != self.codebook_size:
            raise ValueError(f"quantizer.levels={list(self.levels)} give {size} codes. Set model.codebook_size={size}")

    @property
    def level_counts(self) -> np.ndarray:
        """`levels`, or its default."""
        return np.array(self.levels or _small_factors(self.codebook_size) or (), np.int32)

    @property
    def place_values(self) -> np.ndarray:
        """A code is a number whose digits are the scalars' levels, the first one least significant."""
        return np.cumprod([1, *self.level_counts[:-1]], dtype=np.int32)

    @property
    def bounds(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each scalar's shift before tanh, and its half range and offset after it.

        An even number of levels is not symmetric about zero: 4 levels are -2, -1, 0 and 1.
        """
        half_range = (self.level_counts - 1) * (1 + _MARGIN) / 2
        offset = np.where(self.level_counts % 2 == 0, 0.5, 0)
        return np.arctanh(offset / half_range), half_range, offset

    def _scalars(self, latents: Array) -> Array:
        """[batch, frames, codebooks, scalars], bounded but not yet rounded."""
        scalars = self.project_in(latents).reshape(*latents.shape[:2], self.codebooks, -1)
        shift, half_range, offset = (values.astype(scalars.dtype) for values in self.bounds)
        return jnp.tanh(scalars + shift) * half_range - offset

    def _project_out(self, rounded: Array) -> Array:
        within_one = rounded / (self.level_counts // 2).astype(rounded.dtype)
        return self.project_out(within_one.reshape(*rounded.shape[:2], -1))


def _small_factors(size: int) -> list[int] | None:
    """Factors from 3 to 8, each as large as the rest allows, such as 8, 5, 5, 5 for 1,000. None if there are none.

    Stored models depend on this, so it must never change.
    """
    if size == 1:
        return []
    for factor in range(8, 2, -1):
        if size % factor == 0 and (rest := _small_factors(size // factor)) is not None:
            return [factor, *rest]
    return None
