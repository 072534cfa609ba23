"""What training asks of a discriminator."""

import flax.linen as nn
from jax.typing import DTypeLike
from jaxtyping import Array, Float

DiscriminatorOutput = tuple[Array, list[Array]]
"""The logits, and the feature maps that led to them. Each has the batch as its first axis."""


class Discriminator(nn.Module, kw_only=True):
    """One network that scores audio, higher for original than for decoded. It is one block of the training step.

    A subclass's dataclass fields become the keys of its entry in `discriminator.extra`. It must score each example on
    its own, and have no variables but `params`.
    """

    dtype: DTypeLike | None = None
    """The precision that `train.precision` asks of its convolutions."""

    def __call__(self, audio: Float[Array, "batch samples channels"]) -> DiscriminatorOutput:
        raise NotImplementedError(f"{type(self).__name__} must implement __call__(audio).")
