"""The residual vector quantizer. It works on any channels-last features."""

from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from codec.nn.kernels import platforms
from codec.nn.layers import AnyArray, widen
from codec.quantizers import codebook

Variables = dict[str, Any]
_UNROLL = 8
"""Stages in each turn of the loop on a GPU."""


class Quantized(NamedTuple):
    values: Array
    """The input's shape. Gradients pass straight through the whole stack."""
    codes: Array
    """[..., codebooks]; 0 in the stages that were dropped."""
    commitment: Array
    """The mean squared error left after each active stage, averaged over them."""
    residuals: Array
    """[codebooks, ..., dim]: what each stage was given."""


class ResidualQuantizer(nn.Module):
    """Each stage codes what the ones before it left over.

    The `codebook` collection holds the centroids. The `ema` collection holds each code's usage, as a share of
    frames, and the matching sums; a call updates it if it is mutable. That update is linear, so the mean of the
    copies from equal parts of a batch is the update from the whole batch. `refresh` then does what is not linear.
    """

    codebooks: int
    codebook_size: int
    dim: int
    decay: float = 0.99

    def setup(self) -> None:
        shape = (self.codebooks, self.codebook_size, self.dim)
        self.centroids = self.variable(
            "codebook",
            "centroids",
            lambda: jax.random.normal(self.make_rng("params"), shape, jnp.float32) / self.dim**0.5,
        )
        if self.is_mutable_collection("ema"):
            self.usage = self.variable("ema", "usage", jnp.full, shape[:2], 1 / self.codebook_size, jnp.float32)
            self.sums = self.variable("ema", "sums", lambda: self.centroids.value / self.codebook_size)

    def __call__(
        self, features: Float[AnyArray, "*frames dim"], active: Int[Array, ""] | int | None = None
    ) -> Quantized:
        """Quantize with the first `active` stages, which may be a traced number."""
        active = self.codebooks if active is None else active
        on = jnp.arange(self.codebooks) < active
        frames = widen(features).reshape(-1, self.dim)
        fixed = jax.lax.stop_gradient(frames)

        def stage(residual: Array, item: tuple[Array, Array]) -> tuple[Array, Any]:
            left, codes = platforms.choose(residual, *item, cpu=_stage_if_active, gpu=_stage_masked)
            return left, (residual, left, codes)

        left, (given, errors, codes) = platforms.scan(stage, fixed, (on, self._centroids(frames.dtype)), _UNROLL)
        if self.is_mutable_collection("ema") and not self.is_initializing():
            usage, sums = jax.vmap(lambda x, ids: codebook.statistics(x, ids, self.codebook_size))(given, codes)
            rate = on.astype(frames.dtype) * (1 - self.decay)
            self.usage.value = self.usage.value + rate[:, None] * (usage - self.usage.value)
            self.sums.value = self.sums.value + rate[:, None, None] * (sums - self.sums.value)
        # `frames - fixed` is zero, and gives the error of every stage a gradient of one to the input.
        commitment = jnp.sum(on * jnp.mean(jnp.square(errors + (frames - fixed)), (1, 2))) / active
        return Quantized(
            (frames - left).reshape(features.shape).astype(features.dtype),
            codes.T.reshape(*features.shape[:-1], self.codebooks),
            commitment,
            given.reshape(self.codebooks, *features.shape),
        )

    def encode(
        self, features: Float[AnyArray, "*frames dim"], codebooks: int | None = None
    ) -> Int[Array, "*frames used"]:
        frames = widen(features).reshape(-1, self.dim)
        _, codes = platforms.scan(_subtract_nearest, frames, self._centroids(frames.dtype)[:codebooks], _UNROLL)
        return codes.T.reshape(*features.shape[:-1], len(codes))

    def decode(self, codes: Int[AnyArray, "*frames used"]) -> Float[Array, "*frames dim"]:
        """A code outside the codebook gives NaN."""
        tables = jnp.asarray(self.centroids.value)
        picked = tables.at[jnp.arange(codes.shape[-1]), codes].get(mode="fill", wrap_negative_indices=False)
        return picked.sum(-2)

    def _centroids(self, dtype: Any) -> Array:
        return jax.lax.stop_gradient(jnp.asarray(self.centroids.value, dtype))

    @nn.nowrap
    def fit(self, key: Array, features: Float[AnyArray, "*frames dim"]) -> Variables:
        """The quantizer's variables, from k-means on each stage's residuals."""

        def stage(residual: Array, key: Array) -> tuple[Array, Any]:
            centroids = codebook.kmeans(key, residual, self.codebook_size)
            left, codes = _subtract_nearest(residual, centroids)
            return left, (centroids, codebook.statistics(residual, codes, self.codebook_size)[0])

        frames = widen(features).reshape(-1, self.dim)
        _, (centroids, usage) = jax.lax.scan(stage, frames, jax.random.split(key, self.codebooks))
        return {"codebook": {"centroids": centroids}, "ema": {"usage": usage, "sums": centroids * usage[..., None]}}

    @nn.nowrap
    def refresh(
        self,
        variables: Variables,
        candidates: Float[AnyArray, "codebooks codes dim"],
        replace_below: float = 0.1,
        active: Int[Array, ""] | int | None = None,
    ) -> tuple[Variables, Bool[Array, "codebooks codes"]]:
        """Move the centroids to the `ema` means, and give each dead code its candidate. Also says which died.

        A code is dead below `replace_below` times its stage's mean usage.
        """
        on = jnp.arange(self.codebooks)[:, None] < (self.codebooks if active is None else active)
        usage, sums, old = variables["ema"]["usage"], variables["ema"]["sums"], variables["codebook"]["centroids"]
        mean_usage = usage.mean(-1, keepdims=True)
        dead = on & (usage < replace_below * mean_usage)
        centroids = jnp.where(dead[..., None], candidates, codebook.means(jnp.where(on, usage, 0), sums, old))
        # The statistics restart too, or the next update would pull the code back.
        usage = jnp.where(dead, mean_usage, usage)
        sums = jnp.where(dead[..., None], candidates * usage[..., None], sums)
        return {"codebook": {"centroids": centroids}, "ema": {"usage": usage, "sums": sums}}, dead


def _subtract_nearest(residual: Array, centroids: Array) -> tuple[Array, Array]:
    codes = codebook.nearest(centroids, residual)
    return residual - centroids[codes], codes


def _stage_if_active(residual: Array, active: Array, centroids: Array) -> tuple[Array, Array]:
    skipped = residual, jnp.zeros_like(residual[:, 0], jnp.int32)
    return jax.lax.cond(active, lambda: _subtract_nearest(residual, centroids), lambda: skipped)


def _stage_masked(residual: Array, active: Array, centroids: Array) -> tuple[Array, Array]:
    """A conditional makes an accelerator wait for the host, which takes longer than a search that is thrown away."""
    left, codes = _subtract_nearest(residual, centroids)
    return jnp.where(active, left, residual), jnp.where(active, codes, 0)
