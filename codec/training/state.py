"""Everything that a run carries from step to step: one named pytree, the same in every layout."""

from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from codec.config import Config, ModelConfig
from codec.data.clips import ClipSampler
from codec.discriminators.stft import Discriminator
from codec.families.encodec import Encoder
from codec.families.module import initial_variables, normalise, quantizer_of
from codec.inference.model import Model
from codec.losses import balancer
from codec.nn.kernels import platforms
from codec.quantizers.residual import Variables
from codec.runs import models
from codec.training import optimizers
from parallel.mesh import to_host

_KMEANS_BATCH = 8


class Average(NamedTuple):
    """The averaged weights, which are the run's model."""

    generator: Variables
    centroids: Array
    weight: Array
    """The sum of the decayed weights of all steps so far."""


class Start(NamedTuple):
    """Weights to fine-tune."""

    variables: Variables
    discriminator: Variables | None
    fingerprint: str


class TrainState(NamedTuple):
    generator: Variables
    quantizer: Variables
    discriminator: Variables
    """Present from the start, so that a later command can switch it on."""
    generator_optimizer: Any
    discriminator_optimizer: Any
    balancer: balancer.Balancer
    average: Average
    skipped: Array
    """Steps dropped because something in them was not finite."""


def assemble(config: Config, variables: Variables, discriminator: Variables) -> TrainState:
    """The state before step 1, in float32 or, for comparing layouts, float64."""
    quantizer = {name: variables[name]["quantizer"] for name in ("codebook", "ema")}
    state = TrainState(
        variables["params"],
        quantizer,
        discriminator,
        optimizers.chosen(config).init(variables["params"]),
        optimizers.adam(config).init(discriminator),
        balancer.empty(),
        Average(variables["params"], quantizer["codebook"]["centroids"], jnp.zeros((), jnp.float32)),
        jnp.zeros((), jnp.int32),
    )
    return jax.tree.map(lambda x: x.astype(float_dtype(config)) if jnp.issubdtype(x.dtype, jnp.floating) else x, state)


def float_dtype(config: Config) -> np.dtype:
    return np.dtype(np.float64 if config.train.precision == "float64" else np.float32)


def _discriminator(channels: int, windows: tuple[int, ...], filters: int, key: Array) -> Variables:
    return Discriminator(windows, filters).init(key, jnp.zeros((1, max(windows), channels), jnp.float32))["params"]


@cache
def shapes(config: Config) -> TrainState:
    def build(key: Array) -> TrainState:
        settings = config.discriminator
        discriminator = _discriminator(config.model.channels, settings.windows, settings.filters, key)
        return assemble(config, initial_variables(config.model, key), discriminator)

    with jax.enable_x64(config.train.precision == "float64"):
        return jax.eval_shape(build, jax.random.key(0))


def initial(config: Config, sampler: ClipSampler, start: Start | None = None) -> TrainState:
    """The state before step 1, on the host: `start`, or random weights with k-means codebooks.

    The CPU makes it, since an accelerator draws other numbers from the same key.
    """
    with platforms.on_the_cpu():
        return _initial(config, sampler, start)


def _initial(config: Config, sampler: ClipSampler, start: Start | None) -> TrainState:
    # The default generator takes three times as long to compile for so many shapes.
    keys, settings = jax.random.split(jax.random.key(config.train.seed, impl="rbg"), 3), config.discriminator
    variables = start.variables if start else jax.jit(initial_variables, static_argnums=0)(config.model, keys[0])
    discriminator = start and start.discriminator
    if not discriminator:
        draw = jax.jit(_discriminator, static_argnums=(0, 1, 2))
        discriminator = draw(config.model.channels, settings.windows, settings.filters, keys[1])
    if config.quantizer.kmeans_frames:
        latents = _first_latents(config, variables, sampler)
        fitted = (
            _recount(config.model, variables["codebook"]["quantizer"], latents)
            if start
            else _fit(config.model, keys[2], latents)
        )
        variables = variables | {name: {"quantizer": value} for name, value in fitted.items()}
    return to_host(jax.jit(partial(assemble, config))(variables, discriminator))


def _first_latents(config: Config, variables: Variables, sampler: ClipSampler) -> np.ndarray:
    wanted, per_clip = config.quantizer.kmeans_frames, config.model.frames(config.clip_samples)
    pieces = []
    for first in range(0, -(-wanted // per_clip), _KMEANS_BATCH):
        audio = sampler.batch(0, range(first, first + _KMEANS_BATCH))
        pieces.append(np.asarray(_latents(config.model, variables["params"]["encoder"], audio)))
    return np.concatenate(pieces)[:wanted]


@partial(jax.jit, static_argnums=0)
@jax.default_matmul_precision("highest")
def _latents(config: ModelConfig, params: Variables, audio: Array) -> Array:
    latents: Any = Encoder(config).apply({"params": params}, normalise(config, audio)[0])
    return latents.reshape(-1, config.latent_dim)


@partial(jax.jit, static_argnums=0)
def _fit(config: ModelConfig, key: Array, latents: Array) -> Variables:
    return quantizer_of(config).fit(key, latents)


@partial(jax.jit, static_argnums=0)
def _recount(config: ModelConfig, codebook: Variables, latents: Array) -> Variables:
    """Statistics for an imported codebook, whose own are of other data.

    With at least its usage on the new data, and at least an even share, no code jumps or dies at the first update.
    """
    size = config.codebook_size
    codes: Any = quantizer_of(config).apply({"codebook": codebook}, latents, method="encode")
    usage = jnp.maximum(jax.vmap(partial(jnp.bincount, length=size))(codes.T) / len(codes), 1 / size)
    return {"ema": {"usage": usage, "sums": codebook["centroids"] * usage[..., None]}}


def averaged_model(config: Config, state: TrainState) -> Model:
    """The model of a state that is on the host."""
    average = state.average
    return models.averaged(config.model, average.generator, average.centroids, state.quantizer["ema"]["usage"])
