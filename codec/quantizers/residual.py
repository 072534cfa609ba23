"""The residual vector quantizer. It works on any channels-last features."""

from dataclasses import field
from functools import partial
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from codec.config.registry import QUANTIZERS
from codec.config.schema import QuantizerConfig
from codec.nn.interface import Variables
from codec.nn.kernels import platforms
from codec.nn.layers import AnyArray, upcast
from codec.quantizers import codebook
from codec.quantizers.interface import Quantization, Quantizer, TrainingStep, Update
from codec.quantizers.usage import perplexity_metrics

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


class Statistics(NamedTuple):
    """Means over examples, in which an example that dropped a stage counts as zero for that stage."""

    active: Array
    """[codebooks]: the share of the examples that used each stage."""
    usage: Array
    """[codebooks, codes]: the share of the frames that chose each code."""
    sums: Array
    """[codebooks, codes, dim]: the sum of those frames, over the number of all frames."""
    candidates: Array
    """[codebooks, codes, dim]: a random frame's residual for each code, which replaces the code if it is dead."""


class QuantizedExamples(NamedTuple):
    values: Array
    """[batch, frames, dim]; zero for an example that uses no stage."""
    codes: Array
    """[batch, frames, codebooks]; 0 in the stages that an example dropped."""
    summed_errors: Array
    """[batch]: the mean squared error left after each stage, summed over the stages that the example uses."""
    statistics: Statistics | None


@QUANTIZERS.register("rvq")
class ResidualQuantizer(Quantizer):
    """Each stage codes what the ones before it left over.

    The `codebook` collection holds the centroids. The `ema` collection holds each code's usage, as a share of
    frames, and the matching sums; a call updates it if it is mutable. That update is linear, so the mean of the
    copies from equal parts of a batch is the update from the whole batch. `refresh` then does what is not linear.
    """

    unread_collections = ("ema",)
    can_skip = True

    decay: float = field(default=0.99, metadata={"config_key": False})
    """The moving averages' decay when the module is called on its own. A codec's training has `quantizer.decay`."""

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
        frames = upcast(features).reshape(-1, self.dim)
        fixed = jax.lax.stop_gradient(frames)
        left, (given, errors, codes) = self._stages(fixed, on)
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

    def quantize(
        self, latents: Float[Array, "batch frames dim"], active: Int[Array, "batch"], step: TrainingStep | None = None
    ) -> Quantization:
        values, codes, summed_errors, statistics = self.quantize_examples(latents, active, step)
        return Quantization(values, codes, {"commitment": jnp.mean(summed_errors / active)}, statistics)

    def quantize_examples(
        self, latents: Float[Array, "batch frames dim"], active: Int[Array, "batch"], step: TrainingStep | None
    ) -> QuantizedExamples:
        """Like `quantize`, for a quantizer of which this one is a part. Here an example may use no stage at all."""
        if step is None and self.is_mutable_collection("ema") and not self.is_initializing():
            self(latents, active.max())  # A caller who makes `ema` mutable expects the update.
        frames, stages = upcast(latents), jnp.arange(self.codebooks)
        fixed = jax.lax.stop_gradient(frames)
        # An example also goes through stages that only others use, since any frame may replace one of their codes.
        _, results = self._stages(fixed.reshape(-1, self.dim), stages < (step.most_active if step else active.max()))
        given, errors, codes = (x.reshape(self.codebooks, *frames.shape[:2], *x.shape[2:]) for x in results)
        on = stages[:, None] < active
        left = errors[active - 1, jnp.arange(len(frames))]
        if step is not None and step.skip_share:
            left = jnp.where(step.skipped()[:, None, None], 0, left)
        # `frames - fixed` is zero, and gives the error of every stage a gradient of one to the input.
        squared_errors = jnp.mean(jnp.square(errors + (frames - fixed)), (2, 3))
        return QuantizedExamples(
            jnp.where(active[:, None, None] > 0, frames - left, 0).astype(latents.dtype),
            jnp.moveaxis(jnp.where(on[..., None], codes, 0), 0, -1),
            jnp.sum(on * squared_errors, 0),
            self._statistics(given, codes, on, step) if step else None,
        )

    def _stages(self, frames: Array, on: Array) -> tuple[Array, tuple[Array, Array, Array]]:
        """What is left of the frames, and each stage's input, error and codes. A stage that is off changes nothing."""
        on_a_cpu, elsewhere = (partial(_stages_in_turns, size) for size in (1, min(_UNROLL, self.codebooks)))
        return platforms.choose(frames, on, self._centroids(frames.dtype), cpu=on_a_cpu, gpu=elsewhere)

    def _statistics(self, given: Array, codes: Array, on: Array, step: TrainingStep) -> Statistics:
        """`given` is [codebooks, batch, frames, dim], and `on` says which examples use each stage."""
        _, batch, frames = codes.shape
        # A code beyond the last is left out of the sums.
        counted = jnp.where(on[..., None], codes, self.codebook_size).reshape(self.codebooks, -1)
        flat = given.reshape(self.codebooks, -1, self.dim)
        usage, sums = jax.vmap(lambda x, ids: codebook.statistics(x, ids, self.codebook_size))(flat, counted)

        # Exactly one microbatch holds each candidate, and gives it the weight that averaging will take away.
        shape = (self.codebooks, self.codebook_size)
        example = jax.random.randint(step.keys[0], shape, 0, step.batch_size, jnp.int32) - step.positions[0]
        frame = jax.random.randint(step.keys[1], shape, 0, frames, jnp.int32)
        mine = (example >= 0) & (example < batch)
        picked = given[jnp.arange(self.codebooks)[:, None], jnp.where(mine, example, 0), frame]
        candidates = jnp.where(mine[..., None], picked * (step.batch_size // batch), 0)
        return Statistics(on.astype(given.dtype).mean(1), usage, sums, candidates)

    def embeddings(self) -> Float[Array, "codebooks codes dim"]:
        return jnp.asarray(self.centroids.value)

    def encode(
        self, features: Float[AnyArray, "*frames dim"], codebooks: int | None = None
    ) -> Int[Array, "*frames used"]:
        frames = upcast(features).reshape(-1, self.dim)
        if self.has_variable("search", "stages"):
            codes = _search_in_turn(frames, self.get_variable("search", "stages")[:codebooks])
        else:
            _, codes = platforms.scan(_subtract_nearest, frames, self._centroids(frames.dtype)[:codebooks], _UNROLL)
        return codes.T.reshape(*features.shape[:-1], len(codes))

    @nn.nowrap
    def for_cpu_streams(self, variables: Variables, codebooks: int) -> Variables:
        """Each stage as an array of its own, which a loop would copy out for every frame, with its squared norms."""
        stages = np.asarray(variables["codebook"]["centroids"])[:codebooks]
        return {"search": {"stages": jax.device_put([(stage, np.square(stage).sum(-1)) for stage in stages])}}

    def decode(self, codes: Int[AnyArray, "*frames used"]) -> Float[Array, "*frames dim"]:
        """A code outside the codebook gives NaN."""
        tables = jnp.asarray(self.centroids.value)
        picked = tables.at[jnp.arange(codes.shape[-1]), codes].get(mode="fill", wrap_negative_indices=False)
        return picked.sum(-2)

    def _centroids(self, dtype: Any) -> Array:
        return jax.lax.stop_gradient(jnp.asarray(self.centroids.value, dtype))

    @nn.nowrap
    def start(self, variables: Variables, key: Array, latents: Float[Array, "frames dim"], trained: bool) -> Variables:
        if not trained:
            return self.fit(key, latents)
        # The imported statistics are of other data. With at least its usage on the new data, and at least an even
        # share, no code jumps or dies at the first update.
        size, book = self.codebook_size, variables["codebook"]
        codes: Any = self.apply({"codebook": book}, latents, method="encode")
        usage = jnp.maximum(jax.vmap(partial(jnp.bincount, length=size))(codes.T) / len(codes), 1 / size)
        return self.with_codebook({"ema": {"usage": usage}}, book)

    @nn.nowrap
    def update(self, state: Variables, statistics: Statistics, settings: QuantizerConfig) -> Update:
        on = statistics.active > 0

        def moved(average: Array, mean: Array, used: Array, active: Array) -> Array:
            """One stage's moving average. A stage that no example used does not move at all."""
            return jnp.where(used, average + (1 - settings.decay) * (mean / active - average), average)

        measured = {"usage": statistics.usage, "sums": statistics.sums}
        ema = {
            name: jax.vmap(moved)(state["ema"][name], mean, on, statistics.active) for name, mean in measured.items()
        }
        state, dead = self.refresh(state | {"ema": ema}, statistics.candidates, settings.replace_below, on.sum())
        return Update(state, {"centroids": dead[..., None]}, {"replaced": dead.sum(dtype=jnp.int32)})

    @nn.nowrap
    def metrics(self, state: Variables, statistics: Statistics, used: int) -> dict[str, Array]:
        return perplexity_metrics(state["ema"]["usage"][:used])

    @nn.nowrap
    def with_codebook(self, state: Variables, codebook: Variables) -> Variables:
        usage = state["ema"]["usage"]
        return {"codebook": codebook, "ema": {"usage": usage, "sums": codebook["centroids"] * usage[..., None]}}

    @nn.nowrap
    def fit(self, key: Array, features: Float[AnyArray, "*frames dim"]) -> Variables:
        """The quantizer's variables, from k-means on each stage's residuals."""

        def stage(residual: Array, key: Array) -> tuple[Array, Any]:
            centroids = codebook.kmeans(key, residual, self.codebook_size)
            left, codes = _subtract_nearest(residual, centroids)
            return left, (centroids, codebook.statistics(residual, codes, self.codebook_size)[0])

        frames = upcast(features).reshape(-1, self.dim)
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


def _search_in_turn(residual: Array, stages: list[tuple[Array, Array]]) -> Array:
    """[stages, frames] codes, given each stage's centroids and their squared norms."""
    codes = []
    for centroids, squared_norms in stages:
        codes.append(codebook.nearest_on_a_cpu(centroids, squared_norms, residual))
        residual -= centroids[codes[-1]]
    return jnp.stack(codes)


def _stages_in_turns(size: int, frames: Array, on: Array, centroids: Array) -> tuple[Array, Any]:
    """Runs `size` stages in each turn, and skips a turn whose stages are all off.

    A conditional makes a GPU wait for the host, which takes longer than one search but not than several.
    """

    def stage(residual: Array, item: tuple[Array, Array]) -> tuple[Array, Any]:
        active, centroids = item
        left, codes = _subtract_nearest(residual, centroids)
        left = jnp.where(active, left, residual)
        return left, (residual, left, jnp.where(active, codes, 0))

    def turn(residual: Array, items: tuple[Array, Array]) -> tuple[Array, Any]:
        def skip() -> tuple[Array, Any]:
            same = jnp.broadcast_to(residual, (size, *residual.shape))
            return residual, (same, same, jnp.zeros_like(same[..., 0], jnp.int32))

        return jax.lax.cond(items[0].any(), lambda: jax.lax.scan(stage, residual, items, unroll=True), skip)

    def by_turn(x: Array) -> Array:
        return jnp.pad(x, [(0, -len(x) % size), *[(0, 0)] * (x.ndim - 1)]).reshape(-1, size, *x.shape[1:])

    left, results = jax.lax.scan(turn, frames, (by_turn(on), by_turn(centroids)))
    return left, tuple(x.reshape(-1, *x.shape[2:])[: len(on)] for x in results)
