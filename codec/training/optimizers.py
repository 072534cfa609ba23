"""The optimisers and their learning rates."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from codec.config.run import RunConfig


def chosen(config: RunConfig) -> optax.GradientTransformation:
    """At a learning rate of 1. The step applies the rate, so that skipped steps do not shift the schedule."""
    if config.optimizer.name == "adam":
        return adam(config)
    b1, b2 = config.optimizer.betas
    return optax.contrib.muon(
        1.0, adam_b1=b1, adam_b2=b2, muon_weight_dimension_numbers=_as_matrices, consistent_rms=0.2
    )


def adam(config: RunConfig) -> optax.GradientTransformation:
    return optax.adam(1.0, *config.optimizer.betas)


def _as_matrices(params: Any) -> Any:
    """Which axes of each kernel are inputs and which outputs. Vectors and tables are left to Adam."""

    def axes(path: tuple, value: Array) -> Any:
        if "kernel" not in path[-1].key:
            return None
        inputs = 1 if path[-2].key.startswith("up_") else value.ndim - 1
        return optax.contrib.MuonDimensionNumbers(tuple(range(inputs)), tuple(range(inputs, value.ndim)))

    return jax.tree.map_with_path(axes, params)


def schedule(config: RunConfig, step: Array, first_step: int = 1) -> Array:
    """The share of its peak rate that a network which started at `first_step` has."""
    settings = config.optimizer
    warm = jnp.minimum((step - first_step + 1) / max(settings.warmup_steps, 1), 1)
    if settings.final_share == 1:  # The program then does not depend on train.steps, and stays in the cache.
        return warm
    return warm * optax.cosine_decay_schedule(1.0, config.train.steps, settings.final_share)(step - 1)
