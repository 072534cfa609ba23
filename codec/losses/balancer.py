"""The balancer: each loss's gradient at the decoder's output gets a fixed share of the total norm.

It divides by running norms from earlier steps, since a step's own are known only after its last microbatch.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array


class RunningNorm(NamedTuple):
    """A moving average without the bias of a start at zero."""

    total: Array
    weight: Array

    @property
    def known(self) -> Array:
        return self.weight > 0

    @property
    def mean(self) -> Array:
        return self.total / self.weight


Balancer = dict[str, RunningNorm]


def empty(losses: Iterable[str]) -> Balancer:
    return {name: RunningNorm(jnp.zeros((), jnp.float32), jnp.zeros((), jnp.float32)) for name in losses}


def multipliers(state: Balancer, weights: Mapping[str, float], reference_batch: int) -> dict[str, Array]:
    """What each loss is multiplied by so that its gradient has its share; zero while its norm is not known."""
    total = sum(weights.values())
    return {
        name: reference_batch * (weight / total) * state[name].weight / (state[name].total + 1e-12)
        for name, weight in weights.items()
    }


def example_norm(cotangent: Array) -> Array:
    """The mean norm of one example's gradient, from the gradient of a mean over these examples."""
    return jnp.linalg.norm(cotangent.reshape(len(cotangent), -1) * len(cotangent), axis=1).mean()


def update(state: Balancer, norms: Mapping[str, Array], decay: float, steps: Array | int = 1) -> Balancer:
    """Add measurements that each count for so many `steps`. With 0, nothing changes."""

    def updated(old: RunningNorm, norm: Array) -> RunningNorm:
        each = jnp.asarray(decay, old.total.dtype)
        kept = each**steps
        added = jnp.where(steps == 1, 1, (1 - kept) / (1 - each))
        # Silence can give a norm of zero, which says nothing about the scale of later gradients.
        usable = jnp.isfinite(norm) & (norm > 0)
        return RunningNorm(
            jnp.where(usable, kept * old.total + added * norm, old.total),
            jnp.where(usable, kept * old.weight + added, old.weight),
        )

    return state | {name: updated(state[name], norm) for name, norm in norms.items()}
