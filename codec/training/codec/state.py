"""Everything that a run carries from step to step: one named pytree, the same in every layout."""

from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from codec.config import Config, ModelConfig
from codec.data.clips import ClipSampler
from codec.discriminators.ensemble import Ensemble
from codec.formats.credit import Credit
from codec.inference.model import Model
from codec.inference.network import Network
from codec.losses import balancer
from codec.losses.objective import objective_of
from codec.module import Decoder, Encoder, initial_variables, normalise, quantizer_variables, with_quantizer_variables
from codec.nn.interface import Variables
from codec.nn.kernels import platforms
from codec.runs import models
from codec.training import optimizers
from codec.training.codec import chain, distillation
from parallel.mesh import to_host

Names = tuple[str, ...]
_KMEANS_BATCH = 8


class Average(NamedTuple):
    """The averaged weights, which are the run's model."""

    generator: Variables
    codebook: Variables
    """The quantizer's collection of that name, if it has one."""
    weight: Array
    """The sum of the decayed weights of all steps so far."""


class Start(NamedTuple):
    """Weights to fine-tune."""

    variables: Variables
    discriminator: Variables | None
    fingerprint: str
    credit: Credit
    replaced: ModelConfig | None = None
    """The model's own config if it gets a new decoder. `variables` then lack the layers after the kept ones."""


class TrainState(NamedTuple):
    generator: Variables
    """The parameters of the encoder, the decoder and, if they have any, the quantizer and the distillation."""
    quantizer: Variables
    """The quantizer's state, by collection."""
    discriminator: Variables
    """Present in every phase. The checkpoints of a run that has never used it leave it out."""
    generator_optimizer: Any
    discriminator_optimizer: Any
    balancer: balancer.Balancer
    average: Average
    skipped: Array
    """Steps dropped because something in them was not finite."""

    @property
    def moments(self) -> dict[str, Any]:
        return {
            "generator_optimizer": self.generator_optimizer,
            "discriminator_optimizer": self.discriminator_optimizer,
        }

    def with_moments(self, moments: dict[str, Any]) -> "TrainState":
        return self._replace(**moments)


def assemble(config: Config, variables: Variables, discriminator: Variables, own_losses: Names = ()) -> TrainState:
    """The state before step 1, in float32 or, for comparing layouts, float64."""
    params = dict(variables["params"])
    if head := distillation.initial_head(config):
        params["distillation"] = head
    quantizer = {name: part for name, part in quantizer_variables(variables).items() if name != "params"}
    state = TrainState(
        params,
        quantizer,
        discriminator,
        optimizers.for_generator(config).init(optimizers.trained(config, params)),
        optimizers.for_discriminator(config).init(discriminator),
        balancer.empty([*objective_of(config).weights, *own_losses]),
        Average(params, quantizer.get("codebook", {}), jnp.zeros((), jnp.float32)),
        jnp.zeros((), jnp.int32),
    )
    return jax.tree.map(lambda x: x.astype(float_dtype(config)) if jnp.issubdtype(x.dtype, jnp.floating) else x, state)


def float_dtype(config: Config) -> np.dtype:
    return np.dtype(np.float64 if config.train.precision == "float64" else np.float32)


def _initial_discriminator(config: Config, key: Array) -> Variables:
    samples = max(config.drawn_samples, *config.discriminator.windows, 1)
    audio = jnp.zeros((1, samples, config.model.channels), jnp.float32)
    return Ensemble(config.discriminator).init(key, audio)["params"]


@cache
def shapes(config: Config, own_losses: Names = ()) -> TrainState:
    """The state's shapes and dtypes. `own_losses` names those that the caller of `codec.train` adds."""
    for encoding in (True, False):
        Network(config.model, encoding).check()

    def build(key: Array) -> TrainState:
        return assemble(config, initial_variables(config.model, key), _initial_discriminator(config, key), own_losses)

    with jax.enable_x64(config.train.precision == "float64"):
        return jax.eval_shape(build, jax.random.key(0))


def initial(config: Config, sampler: ClipSampler, start: Start | None = None, own_losses: Names = ()) -> TrainState:
    """The state before step 1, on the host: `start` or random weights, with the quantizer fitted to the data.

    The CPU makes it, since an accelerator draws other numbers from the same key.
    """
    with platforms.on_the_cpu():
        keys, model = _first_keys(config), config.model
        variables = start.variables if start else jax.jit(initial_variables, static_argnums=0)(model, keys[0])
        if start and start.replaced:
            drawn = {"decoder": _drawn_decoder(model, keys[0])}
            variables = variables | {"params": chain.with_blocks(drawn, variables["params"])}
        discriminator = (start and start.discriminator) or _drawn_discriminator(config)
        if fits_quantizer(config):
            latents = _first_latents(config, variables, sampler)
            fitted = _start_quantizer(model, start is not None, quantizer_variables(variables), keys[2], latents)
            variables = with_quantizer_variables(variables, fitted)
        first = to_host(jax.jit(partial(assemble, config, own_losses=own_losses))(variables, discriminator))
    if start:  # Its arrays stay in memory anyway, so the weights and their average share them and are not copied.
        weights = first.generator | jax.tree.map(partial(np.asarray, dtype=float_dtype(config)), variables["params"])
        first = first._replace(generator=weights, average=first.average._replace(generator=weights))
    return first


def fits_quantizer(config: Config) -> bool:
    """Whether the quantizer is shown some of the data before the first step. A frozen one has no use for it."""
    learns = config.train.freeze == "nothing"
    return learns and config.quantizer.kmeans_frames > 0 and config.model.build_quantizer().starts_from_data


def with_first_discriminator(config: Config, state: TrainState) -> TrainState:
    """A state on the host, with the discriminator that `initial` draws in place of its own."""
    with platforms.on_the_cpu():
        drawn = to_host(_drawn_discriminator(config))
    return state._replace(discriminator=jax.tree.map(lambda leaf: leaf.astype(float_dtype(config)), drawn))


def _first_keys(config: Config) -> Array:
    """The random keys for the codec's weights, for the discriminator's, and for fitting the quantizer."""
    # The default generator takes three times as long to compile for so many shapes.
    return jax.random.split(jax.random.key(config.train.seed, impl="rbg"), 3)


@partial(jax.jit, static_argnums=0)
def _drawn_decoder(config: ModelConfig, key: Array) -> Variables:
    return Decoder(config).init(key, jnp.zeros((1, 1, config.latent_dim), jnp.float32))["params"]


def _drawn_discriminator(config: Config) -> Variables:
    return jax.jit(_initial_discriminator, static_argnums=0)(config, _first_keys(config)[1])


def _first_latents(config: Config, variables: Variables, sampler: ClipSampler) -> np.ndarray:
    wanted, per_clip = config.quantizer.kmeans_frames, config.model.frames(config.clip_samples)
    pieces = []
    for first in range(0, -(-wanted // per_clip), _KMEANS_BATCH):
        audio = chain.batch_of(config, sampler.batch(0, range(first, first + _KMEANS_BATCH))).input
        pieces.append(np.asarray(_latents(config.model, variables["params"]["encoder"], audio)))
    return np.concatenate(pieces)[:wanted]


@partial(jax.jit, static_argnums=0)
@jax.default_matmul_precision("highest")
def _latents(config: ModelConfig, params: Variables, audio: Array) -> Array:
    latents: Any = Encoder(config).apply({"params": params}, normalise(config, audio)[0])
    return latents.reshape(-1, config.latent_dim)


@partial(jax.jit, static_argnums=(0, 1))
def _start_quantizer(config: ModelConfig, trained: bool, variables: Variables, key: Array, latents: Array) -> Variables:
    return config.build_quantizer().start(variables, key, latents, trained)


def frozen_at_the_average(config: Config, state: TrainState) -> TrainState:
    """Set the frozen parts to their averages, so that a freeze which begins on resuming keeps the model's tokens."""
    if config.train.freeze == "nothing":
        return state
    codebook = {"codebook": state.average.codebook} if state.average.codebook else {}
    generator = chain.with_blocks(state.average.generator, optimizers.trained(config, state.generator))
    return state._replace(generator=generator, quantizer=state.quantizer | codebook)


def without_frozen_parts(config: Config, state: TrainState) -> TrainState:
    """The state as a step on stored clips needs it."""
    average = Average(optimizers.trained(config, state.average.generator), {}, state.average.weight)
    return state._replace(generator=optimizers.trained(config, state.generator), quantizer={}, average=average)


def with_frozen_parts(state: TrainState, whole: TrainState) -> TrainState:
    """The inverse, given any whole state of the run."""
    generator = chain.with_blocks(whole.generator, state.generator)
    averaged = chain.with_blocks(whole.generator, state.average.generator)
    average = Average(averaged, whole.average.codebook, state.average.weight)
    return state._replace(generator=generator, quantizer=whole.quantizer, average=average)


def averaged_model(config: Config, state: TrainState) -> Model:
    """The model of a state that is on the host."""
    return models.averaged(config.model, state.average.generator, state.average.codebook, state.quantizer)
