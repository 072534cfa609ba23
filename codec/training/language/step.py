"""The language model's step: the frozen codec makes codes from clips, as the first block of its chain."""

from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh
from jaxtyping import Array

from codec.config.language import LanguageRun
from codec.module import CodecModule, for_coding
from codec.nn.interface import Variables
from codec.training import optimizers
from codec.training.language.state import LanguageState, networks, shapes
from codec.training.layout.mesh_step import MeshStep, Metrics
from parallel import Block, Context, Output, Pipeline, block


class Batch(NamedTuple):
    audio: Array
    used: Array
    """The number of codebooks in each example. It varies, so that one model learns all bandwidths."""


def chain(config: LanguageRun) -> list[Block]:
    summariser, guesser = networks(config)

    def summarise(params: Any, codes: Array, context: Context) -> Any:
        return codes, summariser.apply({"params": params}, codes, context.batch.used)

    def guess(params: Any, summarised: Any, context: Context) -> Output:
        (codes, summary), used = summarised, context.batch.used
        counted = jnp.arange(config.codebooks) < used[:, None]
        logits: Any = guesser.apply({"params": params}, *summary)
        return Output(None, jnp.mean(jnp.sum(counted * bits(logits, codes).mean(1), -1) / used))

    return [block("codec", partial(_encode, config)), block("summariser", summarise), block("guesser", guess)]


def bits(logits: Array, codes: Array) -> Array:
    """What each of the [batch, frames, codebooks] codes costs."""
    nats = optax.softmax_cross_entropy_with_integer_labels(logits * jnp.log(2), jnp.moveaxis(codes, 2, 0))
    return jnp.moveaxis(nats, 0, 2) / jnp.log(2)


def _encode(config: LanguageRun, _: None, batch: Batch, context: Context) -> Array:
    audio, finest = jax.lax.stop_gradient(batch.audio), config.model.bandwidths[-1]
    # It must learn the codes that `compress` makes, whatever precision the rest of the step has.
    with jax.default_matmul_precision("highest"):
        encoded: Any = CodecModule(config.model).apply(context.shared, audio, finest, method="encode")
    return encoded[0]


class LanguageStep(MeshStep):
    config: LanguageRun

    def __init__(self, config: LanguageRun, mesh: Mesh, codec: Variables) -> None:
        super().__init__(config, mesh, shapes(config))
        without_decoder = {name: params for name, params in codec["params"].items() if name != "decoder"}
        self.frozen = for_coding(config.model, codec) | {"params": without_decoder}

    @cached_property
    def pipeline(self) -> Pipeline:
        settings, batch = self.config.mesh, jax.eval_shape(self._batch, self.clips_shape, 1)
        return Pipeline(
            chain(self.config),
            self.mesh,
            shapes(self.config).params,
            batch,
            self.frozen,
            microbatches=self.microbatches,
            cuts=settings.cuts,
            schedule=settings.schedule,
            chunks=settings.chunks,
        )

    def advance(self, state: LanguageState, clips: Array, number: Array, codec: Any) -> tuple[LanguageState, Metrics]:
        config, pipeline = self.config, self.pipeline
        loss, placed, _ = pipeline(pipeline.place(state.params), self._batch(clips, number), codec)
        grads, rate = pipeline.gather(placed), config.optimizer.learning_rate * optimizers.schedule(config, number)
        norm = optax.tree.norm(grads)

        def learn() -> LanguageState:
            direction, moments = optimizers.chosen(config).update(grads, state.optimizer, state.params)
            params: Any = optax.apply_updates(state.params, optax.tree.scale(rate, direction))
            return LanguageState(params, moments, state.skipped)

        new = jax.lax.cond(jnp.isfinite(loss + norm), learn, lambda: state._replace(skipped=state.skipped + 1))
        return new, {
            "loss/bits": loss,
            "train/learning_rate": rate,
            "train/gradient_norm": norm,
            "train/skipped": new.skipped,
        }

    def _batch(self, clips: Array, number: Array) -> Batch:
        model, key = self.config.model, jax.random.fold_in(jax.random.key(self.config.train.seed), number)
        counts = jnp.array([model.codebooks_at(bandwidth) for bandwidth in model.bandwidths], jnp.int32)
        return Batch(clips, jax.random.choice(key, counts, (len(clips),)))
