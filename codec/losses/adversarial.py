"""The losses that a discriminator gives. Each is a mean over examples, and is computed in at least float32."""

from collections.abc import Sequence

import jax.numpy as jnp
from jaxtyping import Array

from codec.losses.interface import Scalar
from codec.losses.reconstruction import l1
from codec.nn.layers import widen


def generator(decoded_logits: Array) -> Scalar:
    """Falls as the discriminator takes decoded audio for original."""
    return -jnp.mean(widen(decoded_logits))


def feature(decoded_maps: Sequence[Array], original_maps: Sequence[Array]) -> Scalar:
    """The L1 distance between the discriminator's feature maps, averaged over its layers."""
    if not decoded_maps:
        return jnp.zeros((), jnp.float32)
    return jnp.mean(jnp.stack([l1(a, b) for a, b in zip(decoded_maps, original_maps, strict=True)]))


def hinge(decoded_logits: Array, original_logits: Array) -> Scalar:
    """The loss that trains the discriminator."""
    return jnp.mean(jnp.maximum(1 + widen(decoded_logits), 0)) + jnp.mean(jnp.maximum(1 - widen(original_logits), 0))
