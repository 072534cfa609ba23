"""The balancer: each loss's gradient at the decoder's output gets a fixed share of the total norm.

It divides by running norms from earlier steps, since a step's own are known only after its last microbatch.
"""

from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from codec.config.schema import LossConfig

LOSSES = ("waveform", "mel", "adversarial", "feature")


class RunningNorm(NamedTuple):
    """A moving average without the bias of a start at zero."""

    total: Array
    weight: Array

    @property
    def known(self) -> Array:
        return self.weight > 0


Balancer = dict[str, RunningNorm]


def empty() -> Balancer:
    return {name: RunningNorm(jnp.zeros((), jnp.float32), jnp.zeros((), jnp.float32)) for name in LOSSES}


def weights(config: LossConfig, adversarial: bool) -> dict[str, float]:
    """The losses in use, and their shares."""
    used = {name: getattr(config, name) for name in (LOSSES if adversarial else LOSSES[:2])}
    return {name: weight / sum(used.values()) for name, weight in used.items() if weight > 0}


def scales(state: Balancer, shares: Mapping[str, float], reference_batch: int) -> dict[str, Array]:
    """What each loss is multiplied by; zero for one whose norm is not known yet."""
    return {
        name: reference_batch * share * state[name].weight / (state[name].total + 1e-12)
        for name, share in shares.items()
    }


def example_norm(cotangent: Array) -> Array:
    """The mean norm of one example's gradient, from the gradient of a mean over these examples."""
    return jnp.linalg.norm(cotangent.reshape(len(cotangent), -1) * len(cotangent), axis=1).mean()


def update(state: Balancer, norms: Mapping[str, Array], decay: float) -> Balancer:
    def updated(old: RunningNorm, norm: Array) -> RunningNorm:
        # Silence can give a norm of zero, which says nothing about the scale of later gradients.
        usable = jnp.isfinite(norm) & (norm > 0)
        return RunningNorm(
            jnp.where(usable, decay * old.total + norm, old.total),
            jnp.where(usable, decay * old.weight + 1, old.weight),
        )

    return state | {name: updated(state[name], norm) for name, norm in norms.items()}
