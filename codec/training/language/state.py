"""The language model's training state, and its first weights."""

from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from codec.bitstream.language_network import Predictor, Summariser
from codec.config.language import LanguageRun
from codec.nn.kernels import platforms
from codec.training import optimizers
from parallel.mesh import to_host


class LanguageState(NamedTuple):
    params: dict[str, Any]
    optimizer: Any
    skipped: Array

    @property
    def moments(self) -> Any:
        return self.optimizer

    def with_moments(self, moments: Any) -> "LanguageState":
        return self._replace(optimizer=moments)


def networks(config: LanguageRun) -> tuple[Summariser, Predictor]:
    size = config.model.codebook_size
    return Summariser(config.lm, config.codebooks, size), Predictor(config.lm, size)


def _random(config: LanguageRun, key: Array) -> LanguageState:
    (summariser, guesser), keys = networks(config), jax.random.split(key)
    codes, used = jnp.zeros((1, 1, config.codebooks), jnp.int32), jnp.ones(1, jnp.int32)
    outputs, first = summariser.init_with_output(keys[0], codes, used)
    params = {"summariser": first["params"], "guesser": guesser.init(keys[1], *outputs)["params"]}
    return LanguageState(params, optimizers.chosen(config).init(params), jnp.zeros((), jnp.int32))


@cache
def shapes(config: LanguageRun) -> LanguageState:
    return jax.eval_shape(partial(_random, config), jax.random.key(0))


def initial(config: LanguageRun, centroids: np.ndarray) -> LanguageState:
    """Random weights, but for the embeddings, which start from the [codebooks, size, dim] `centroids`.

    Similar codes then have similar embeddings from the first step, and a frame's embeddings add up to its latents.
    """
    with platforms.on_the_cpu():  # An accelerator draws other numbers from the same key.
        state = to_host(jax.jit(partial(_random, config))(jax.random.key(config.train.seed, impl="rbg")))
    centroids = np.asarray(centroids[: config.codebooks], float)
    centroids = centroids - np.median(centroids, axis=1, keepdims=True)
    flat = centroids.reshape(-1, centroids.shape[-1])
    principal = centroids @ np.linalg.eigh(flat.T @ flat)[1][:, ::-1][:, : config.lm.embedding - 1]
    sizes = np.sqrt(np.mean(principal**2, axis=(1, 2), keepdims=True)) + 1e-9
    energy = np.mean((principal / sizes) ** 2, axis=-1, keepdims=True)
    codes = np.concatenate([np.log(energy + 1e-3) / config.codebooks, principal / sizes[0]], axis=-1)
    keys = np.concatenate([energy, principal / sizes / np.sqrt(principal.shape[-1])], axis=-1)
    state.params["summariser"]["codes"][..., : codes.shape[-1]] = codes
    state.params["guesser"]["keys"][:, : keys.shape[-1]] = keys.mT
    return state
