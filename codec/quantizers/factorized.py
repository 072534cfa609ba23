"""A residual quantizer whose codes are looked up by direction in a few dimensions (Kumar et al., arXiv 2306.06546)."""

import math
from typing import Annotated, Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient
from jaxtyping import Array, Float, Int
from pydantic import Field

from codec.config.registry import QUANTIZERS
from codec.config.schema import QuantizerConfig
from codec.nn.interface import Variables
from codec.nn.kernels import platforms
from codec.nn.layers import AnyArray, declare, upcast
from codec.quantizers import codebook
from codec.quantizers.interface import Quantization, Quantizer, TrainingStep, Update
from codec.quantizers.usage import perplexity_metrics

_UNROLL = 8
"""Stages in each turn of the loop on a GPU."""


def initial_usage(codebooks: int, codebook_size: int) -> Float[np.ndarray, "codebooks codes"]:
    """Each code's usage before the first step. It is too small to count after that, and keeps the metrics finite."""
    return np.full((codebooks, codebook_size), 1e-12, np.float32)


class _Affine(NamedTuple):
    kernel: Array
    bias: Array

    def __call__(self, x: Array) -> Array:
        # A GPU's reduced precision would flip near-tied codes.
        return jnp.matmul(x, self.kernel, precision="highest") + self.bias


class _Stage(NamedTuple):
    """The weights of one stage, or of all stages along a first axis."""

    project_in: _Affine
    table: Array
    project_out: _Affine

    def look_up(self, residual: Array) -> tuple[Array, Array]:
        """The projected frames, and for each the code whose row has the highest cosine to it."""
        projected = self.project_in(residual)
        frames = stop_gradient(projected).reshape(-1, projected.shape[-1])
        codes = codebook.nearest(_unit(stop_gradient(self.table)), _unit(frames))
        return projected, codes.reshape(projected.shape[:-1])


def _unit(vectors: Array) -> Array:
    return vectors / jnp.maximum(jnp.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)


class _Projections(nn.Module):
    """A weight-normed linear layer for each stage, which starts as PyTorch's does but with zero biases."""

    shape: tuple[int, int, int]
    """Stages, inputs and outputs."""

    @nn.compact
    def __call__(self) -> _Affine:
        shape, bound = self.shape, 1 / math.sqrt(self.shape[1])
        kernel = declare(self, "kernel", shape, lambda key: jax.random.uniform(key, shape, jnp.float32, -bound, bound))
        norm = jnp.linalg.norm(kernel, axis=1)
        gain = declare(self, "gain", norm.shape, lambda _: norm)
        bias = declare(self, "bias", norm.shape, lambda _: jnp.zeros(norm.shape, jnp.float32))
        return _Affine(kernel * (gain / norm)[:, None], bias)


@QUANTIZERS.register("factorized")
class FactorizedQuantizer(Quantizer):
    """Each stage projects what is left to a few dimensions, takes the row of nearest direction, and projects it back.

    The optimiser trains the rows, and no code is ever replaced. The `ema` collection holds each code's recent share of
    the frames, which only the metrics read.
    """

    unread_collections = ("ema",)

    codebook_dim: Annotated[int, Field(ge=1, le=8192)] = 8
    """The size of the vector to which each stage projects its input before it looks up a code."""

    def setup(self) -> None:
        shape = (self.codebooks, self.codebook_size, self.codebook_dim)
        self.project_in = _Projections((self.codebooks, self.dim, self.codebook_dim))
        self.tables = declare(self, "tables", shape, lambda key: jax.random.normal(key, shape, jnp.float32))
        self.project_out = _Projections((self.codebooks, self.codebook_dim, self.dim))
        if self.is_mutable_collection("ema"):
            self.variable("ema", "usage", lambda: jnp.asarray(initial_usage(*shape[:2])))

    def quantize(
        self, latents: Float[Array, "batch frames dim"], active: Int[Array, "batch"], step: TrainingStep | None = None
    ) -> Quantization:
        """Every stage is computed for every example. One that an example has dropped adds no value and no loss."""

        def stage(carry: tuple[Array, Array], item: tuple[_Stage, Array]) -> tuple[tuple[Array, Array], Any]:
            (residual, total), (weights, on) = carry, item
            projected, codes = weights.look_up(residual)
            rows = weights.table[codes]
            errors = {"commitment": projected - stop_gradient(rows), "codebook": rows - stop_gradient(projected)}
            losses = {name: jnp.mean(on * jnp.square(error).mean((1, 2))) for name, error in errors.items()}
            # The gradient passes straight through each lookup, so later stages send some to earlier ones.
            values = weights.project_out(projected + stop_gradient(rows - projected))
            return (residual - values, total + jnp.where(on[:, None, None], values, 0)), (codes, losses)

        frames, on = upcast(latents), jnp.arange(self.codebooks)[:, None] < active
        start, stages = (frames, jnp.zeros_like(frames)), self._stages(self.codebooks, frames.dtype)
        (_, values), (codes, losses) = platforms.scan(stage, start, (stages, on), _UNROLL)
        return Quantization(
            values.astype(latents.dtype),
            jnp.moveaxis(jnp.where(on[..., None], codes, 0), 0, -1),
            {name: by_stage.sum() for name, by_stage in losses.items()},
            self._usage(codes).astype(frames.dtype) if step else None,
        )

    def encode(self, latents: Float[AnyArray, "batch frames dim"], codebooks: int) -> Int[Array, "batch frames used"]:
        def stage(residual: Array, weights: _Stage) -> tuple[Array, Array]:
            _, codes = weights.look_up(residual)
            return residual - weights.project_out(weights.table[codes]), codes

        frames = upcast(latents)
        _, codes = platforms.scan(stage, frames, self._stages(codebooks, frames.dtype), _UNROLL)
        return jnp.moveaxis(codes, 0, -1)

    def decode(self, codes: Int[AnyArray, "batch frames used"]) -> Float[Array, "batch frames dim"]:
        """A code outside the codebook gives NaN."""
        used = codes.shape[-1]
        _, tables, (kernel, bias) = self._stages(used, self.tables.dtype)
        rows = tables.at[jnp.arange(used), codes].get(mode="fill", wrap_negative_indices=False)
        return jnp.einsum("bfsc,scd->bfd", rows, kernel, precision="highest") + bias.sum(0)

    def unrounded(self, latents: Float[Array, "batch frames dim"]) -> Float[Array, "batch frames dim"]:
        def stage(residual: Array, weights: _Stage) -> tuple[Array, None]:
            return residual - weights.project_out(weights.project_in(residual)), None

        return latents - jax.lax.scan(stage, latents, self._stages(self.codebooks, latents.dtype))[0]

    def embeddings(self) -> Float[Array, "codebooks codes dim"]:
        return jnp.matmul(self.tables, self.project_out().kernel, precision="highest")

    def _stages(self, count: int, dtype: Any) -> _Stage:
        stages = _Stage(self.project_in(), self.tables, self.project_out())
        return jax.tree.map(lambda weights: weights[:count].astype(dtype), stages)

    def _usage(self, codes: Int[Array, "codebooks batch frames"]) -> Float[Array, "codebooks codes"]:
        """The share of the frames that chose each code, whether or not their example uses that codebook."""
        flat = codes.reshape(self.codebooks, -1)
        return jax.vmap(lambda row: jnp.bincount(row, length=self.codebook_size))(flat) / flat.shape[1]

    @property
    def code_dim(self) -> int:
        return self.codebook_dim

    @nn.nowrap
    def update(self, state: Variables, statistics: Array, settings: QuantizerConfig) -> Update:
        usage = state["ema"]["usage"]
        return Update(state | {"ema": {"usage": usage + (1 - settings.decay) * (statistics - usage)}})

    @nn.nowrap
    def metrics(self, state: Variables, statistics: Array, used: int) -> dict[str, Array]:
        """This batch counts a little too, since the state of a frozen quantizer does not follow the data."""
        return perplexity_metrics((state["ema"]["usage"] + 0.01 * statistics)[:used])

    @nn.nowrap
    def fingerprinted(self, variables: Variables) -> Variables:
        """The rows alone. A tool that folds weight norm stores other projections for the same codes."""
        return {"tables": variables["params"]["tables"]}
