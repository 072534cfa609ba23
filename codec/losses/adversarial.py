"""The losses that a discriminator gives. Each is a mean over examples, and is computed in at least float32."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jaxtyping import Array

from codec.config.schema import LossConfig
from codec.discriminators.interface import DiscriminatorOutput
from codec.losses.interface import Scalar
from codec.losses.reconstruction import l1
from codec.nn.layers import upcast

Term = Callable[[DiscriminatorOutput, DiscriminatorOutput], Scalar]
"""Takes one discriminator's outputs for the decoded audio and for the original, and returns a loss."""


def terms(settings: LossConfig) -> dict[str, Term]:
    """One discriminator's three losses by name, in the forms that the config chooses."""
    squares = settings.adversarial_form == "least_squares"
    for_generator = least_squares_generator if squares else generator
    for_discriminator = least_squares if squares else hinge
    summed = settings.adversarial_reduction == "sum"
    return {
        "adversarial": lambda fake, real: for_generator(fake[0]),
        "feature": lambda fake, real: feature(fake[1], real[1]) * (len(fake[1]) if summed else 1),
        "discriminator": lambda fake, real: for_discriminator(fake[0], real[0]),
    }


def loss_at_chance(settings: LossConfig, discriminators: int) -> float:
    """The lowest loss of so many discriminators that give decoded and original audio the same score."""
    each = 0.5 if settings.adversarial_form == "least_squares" else 2.0
    return each * discriminators if settings.adversarial_reduction == "sum" else each


def generator(decoded_logits: Array) -> Scalar:
    """Falls as the discriminator takes decoded audio for original."""
    return -jnp.mean(upcast(decoded_logits))


def feature(decoded_maps: Sequence[Array], original_maps: Sequence[Array]) -> Scalar:
    """The L1 distance between the discriminator's feature maps, averaged over its layers."""
    if not decoded_maps:
        return jnp.zeros((), jnp.float32)
    return jnp.mean(jnp.stack([l1(a, b) for a, b in zip(decoded_maps, original_maps, strict=True)]))


def hinge(decoded_logits: Array, original_logits: Array) -> Scalar:
    """The loss that trains a discriminator to score decoded audio below -1 and original audio above 1."""
    return jnp.mean(jnp.maximum(1 + upcast(decoded_logits), 0)) + jnp.mean(jnp.maximum(1 - upcast(original_logits), 0))


def least_squares_generator(decoded_logits: Array) -> Scalar:
    """Falls as the discriminator's score for decoded audio nears 1, which is its target for original audio."""
    return jnp.mean(jnp.square(1 - upcast(decoded_logits)))


def least_squares(decoded_logits: Array, original_logits: Array) -> Scalar:
    """The loss that trains a discriminator to score decoded audio 0 and original audio 1."""
    return jnp.mean(jnp.square(upcast(decoded_logits))) + jnp.mean(jnp.square(1 - upcast(original_logits)))
