"""The optimisers and their learning rates."""

import math
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from codec.config import Config, ModelConfig
from codec.config.run import RunConfig
from codec.errors import CodecError
from codec.nn.interface import Variables, leading_input_axes
from codec.training.codec import chain

InputAxes = Callable[[Sequence[str], int], int]
"""Takes a parameter's path and its number of axes, and returns how many of those are a matrix's inputs."""


def for_generator(config: Config, norm: Array | None = None) -> optax.GradientTransformation:
    """The optimiser of the codec's `trained` weights, with clipping, weight decay and the encoder's share of the rate.

    `norm` is that of the whole gradient, for a caller that updates only a part of the weights.
    """
    optimizer = chosen(config, partial(_input_axes_in, config.model))
    encoder_rate = optax.masked(
        optax.scale(config.optimizer.encoder_rate_share),
        lambda params: {network: network in ("encoder", "quantizer") for network in params},  # type: ignore[union-attr]
    )
    return _wrapped([_clipping(config.optimizer.clip_norm, norm)], optimizer, [_decay(config), encoder_rate])


def trained(config: Config, networks: Variables) -> Variables:
    """The parts of the networks that `train.freeze` leaves to learn. Only they have moments."""
    blocks = chain.by_block(networks)
    return chain.by_network({name: params for name, params in blocks.items() if not chain.is_frozen(config, name)})


def for_discriminator(config: Config, norm: Array | None = None) -> optax.GradientTransformation:
    clipping = _clipping(config.optimizer.discriminator_clip_norm, norm)
    return _wrapped([clipping], _adam(config), [_decay(config, "discriminator")])


def chosen(config: RunConfig, input_axes: InputAxes | None = None) -> optax.GradientTransformation:
    """The optimiser that `optimizer.name` names, at a learning rate of 1.

    The step applies the rate, so that skipped steps do not shift the schedule.
    """
    if config.optimizer.name == "adam":
        return _adam(config)

    def as_matrix(path: tuple, value: Array) -> Any:
        """Muon takes each kernel as a matrix from its inputs to its outputs. Vectors and tables are left to Adam."""
        keys = [entry.key for entry in path]
        inputs = input_axes(keys, value.ndim) if input_axes else leading_input_axes(keys[-1], value.ndim)
        if not inputs:
            return None
        return optax.contrib.MuonDimensionNumbers(tuple(range(inputs)), tuple(range(inputs, value.ndim)))

    b1, b2 = config.optimizer.betas
    matrices = partial(jax.tree.map_with_path, as_matrix)
    return optax.contrib.muon(1.0, adam_b1=b1, adam_b2=b2, muon_weight_dimension_numbers=matrices, consistent_rms=0.2)


def _adam(config: RunConfig) -> optax.GradientTransformation:
    return optax.adam(1.0, *config.optimizer.betas)


def _input_axes_in(model: ModelConfig, path: Sequence[str], ndim: int) -> int:
    """A layer knows its own kernels. All others follow Flax's convention."""
    if path[0] not in ("encoder", "decoder"):
        return leading_input_axes(path[-1], ndim)
    layers = model.encoder_layers() if path[0] == "encoder" else model.whole_decoder()
    return next(layer for layer in layers if layer.name == path[1]).input_axes(path[-1], ndim)


def _clipping(limit: float | None, norm: Array | None) -> optax.GradientTransformation:
    if not limit:
        return optax.identity()
    return optax.clip_by_global_norm(limit) if norm is None else optax.scale(limit / jnp.maximum(norm, limit))


def _decay(config: Config, *network: str) -> optax.GradientTransformation:
    """Weight decay of the chosen blocks. `network` begins their names if the parameters are those of one network."""
    settings = config.optimizer

    def decays(path: tuple, _: Array) -> bool:
        block = chain.block_of([*network, *(entry.key for entry in path)])
        return any(fnmatchcase(block, pattern) for pattern in settings.weight_decay_blocks)

    if not settings.weight_decay:
        return optax.identity()
    # It follows an optimiser whose updates already point downhill, so its sign is negative.
    return optax.add_decayed_weights(-settings.weight_decay, partial(jax.tree.map_with_path, decays))


def check_decayed_blocks(config: Config, generator: Variables, discriminator: Variables) -> None:
    """Refuse a pattern that matches no block with weights, since that would turn the decay off in silence."""
    blocks = list(chain.by_block(generator | {"discriminator": discriminator}))
    for pattern in config.optimizer.weight_decay_blocks if config.optimizer.weight_decay else ():
        if not any(fnmatchcase(block, pattern) for block in blocks):
            raise CodecError(
                f"{pattern!r} in optimizer.weight_decay_blocks matches no block. Change it, or set "
                f"optimizer.weight_decay=0. The blocks with weights are {', '.join(blocks)}."
            )


def _wrapped(before: Sequence[Any], optimizer: Any, after: Sequence[Any]) -> optax.GradientTransformation:
    """`optax.chain` of stateless transformations around an optimiser, with the optimiser's state alone.

    A checkpoint then has the same structure whichever of them are on, so a run can switch them when it resumes.
    """

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        first, last = optax.chain(*before), optax.chain(*after)
        updates, _ = first.update(updates, first.init(params), params)
        updates, state = optimizer.update(updates, state, params)
        updates, _ = last.update(updates, last.init(params), params)
        return updates, state

    return optax.GradientTransformation(optimizer.init, update)


def schedule(config: RunConfig, step: Array, first_step: int = 1) -> Array:
    """The share of its peak rate that a network which started at `first_step` has."""
    settings = config.optimizer
    warm = jnp.minimum((step - first_step + 1) / max(settings.warmup_steps, 1), 1)
    if settings.rate_decay != 1:  # float32 would round a base this near to 1 by a large part of its distance.
        warm *= jnp.exp(math.log(settings.rate_decay) * (step - 1))
    if settings.final_share == 1:  # The program then does not depend on train.steps, and stays in the cache.
        return warm
    return warm * optax.cosine_decay_schedule(1.0, config.train.steps, settings.final_share)(step - 1)
