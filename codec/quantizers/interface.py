"""What training and inference ask of a quantizer. Nothing outside a quantizer knows its variables."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from codec.config.schema import QuantizerConfig
from codec.nn.interface import Variables
from codec.nn.layers import AnyArray

NOTHING: Mapping[str, Any] = MappingProxyType({})


class Quantization(NamedTuple):
    """The result of quantizing some examples."""

    values: Array
    """What the decoder is given, in the shape of the latents. Gradients reach the encoder through it."""
    codes: Array
    """[batch, frames, codebooks] integers."""
    losses: Mapping[str, Array] = NOTHING
    """Means over the examples. `commitment` is weighted by `loss.commitment`, and any other is added as it is."""
    statistics: Any = None
    """A pytree of float means over the examples. `update` receives their mean over the whole global batch."""


class TrainingStep(NamedTuple):
    """What a quantizer may know about the training step beyond its own examples."""

    keys: Array
    """Two random keys, which depend only on the seed and the step."""
    positions: Array
    """The index of each example in the global batch."""
    batch_size: int
    """Examples in the global batch."""
    most_active: Array
    """The highest number of codebooks that any example of the global batch uses."""
    skip_share: float = 0.0
    """The chance that an example passes a quantizer unchanged. It is 0 unless the quantizer has `can_skip`."""
    semantic_commitment: float = 1.0
    """The factor on a semantic codebook's part of the commitment loss."""

    def example_keys(self) -> Array:
        """A random key for each example, which does not depend on how the batch is divided."""
        return jax.vmap(jax.random.fold_in, (None, 0))(self.keys[0], self.positions)

    def skipped(self) -> Array:
        """For each example, whether it skips quantization in this step."""
        return jax.vmap(lambda key: jax.random.uniform(key, dtype=jnp.float32))(self.example_keys()) < self.skip_share


class Update(NamedTuple):
    """The result of updating a quantizer's state."""

    state: Variables
    restarted: Any = None
    """Boolean masks over the `codebook` collection: the entries whose average should forget their past values."""
    metrics: Mapping[str, Array] = NOTHING


class Quantizer(nn.Module):
    """Turns each frame's latent vector into one code from each of several codebooks.

    A subclass implements `quantize` and `decode`, and declares its variables in `setup`. Its dataclass fields become
    the keys of `model.quantizer`. Each frame must be coded on its own, so that codes do not depend on chunking.

    The optimiser trains the `params` collection. All other collections are the quantizer's state, which only `start`
    and `update` change. Of the state, coding may read only the `codebook` collection, which is averaged over the steps
    as the weights are. A model's fingerprint covers the fields and, by default, `params` and `codebook`.
    """

    codebooks: int
    codebook_size: int
    dim: int

    unread_collections: ClassVar[tuple[str, ...]] = ()
    """State that `setup` can do without, and that inference therefore need not copy to the device."""
    can_skip: ClassVar[bool] = False
    """Whether `quantize` leaves the examples of `step.skipped()` unquantized, which `quantizer.skip_share` needs."""

    def quantize(
        self, latents: Float[Array, "batch frames dim"], active: Int[Array, "batch"], step: TrainingStep | None = None
    ) -> Quantization:
        """Quantize each example with its first `active` codebooks. `step` is None outside training."""
        raise NotImplementedError(f"{type(self).__name__} must implement quantize(latents, active, step).")

    def decode(self, codes: Int[AnyArray, "batch frames used"]) -> Float[Array, "batch frames dim"]:
        """The values of codes from any number of leading codebooks."""
        raise NotImplementedError(f"{type(self).__name__} must implement decode(codes).")

    def encode(self, latents: Float[AnyArray, "batch frames dim"], codebooks: int) -> Int[Array, "batch frames used"]:
        """The codes of the first `codebooks` codebooks. Fewer codebooks must give a prefix of the codes of more."""
        active = jnp.full(len(latents), codebooks, jnp.int32)
        return self.quantize(jnp.asarray(latents), active).codes[..., :codebooks].astype(jnp.int32)

    def unrounded(self, latents: Float[Array, "batch frames dim"]) -> Float[Array, "batch frames dim"]:
        """What the decoder would be given if nothing were rounded to a code: the latents, after any projections."""
        return latents

    def embeddings(self) -> Float[Array, "codebooks codes dim"]:
        """A vector for each code, near those of codes that sound alike. A language model starts from them."""
        rows = []
        for index in range(self.codebooks):
            zeros = jnp.zeros((1, self.codebook_size, index + 1), jnp.int32)
            codes = zeros.at[0, :, index].set(jnp.arange(self.codebook_size, dtype=jnp.int32))
            rows.append((self.decode(codes) - self.decode(zeros))[0])
        return jnp.stack(rows)

    # The methods below are plain functions of the variables that they are given.

    @nn.nowrap
    def check(self) -> None:
        """Raise ValueError, with the way out, if the fields do not fit together."""

    @property
    def code_dim(self) -> int:
        """The size of the vector that a code stands for, before any projection."""
        return self.dim

    @property
    def starts_from_data(self) -> bool:
        return type(self).start is not Quantizer.start

    @nn.nowrap
    def for_cpu_streams(self, variables: Variables, codebooks: int) -> Variables:
        """Further collections with which `encode` is faster for a frame or a few on a CPU."""
        return {}

    @nn.nowrap
    def start(self, variables: Variables, key: Array, latents: Float[Array, "frames dim"], trained: bool) -> Variables:
        """The variables before the first step, given latents of the training data. `trained` means fine-tuning."""
        return variables

    @nn.nowrap
    def update(self, state: Variables, statistics: Any, settings: QuantizerConfig) -> Update:
        """The state after a step. Whatever is not linear in the batch, such as a division by counts, belongs here."""
        return Update(state)

    @nn.nowrap
    def metrics(self, state: Variables, statistics: Any, used: int) -> Mapping[str, Array]:
        """Scalars to log as `codebook/NAME`. Training uses only the first `used` codebooks."""
        return {}

    @nn.nowrap
    def fingerprinted(self, variables: Variables) -> Variables:
        """The variables that decide what codes mean. Files hold their hash, so the choice must never change."""
        return {name: part for name, part in variables.items() if name in ("params", "codebook")}

    @nn.nowrap
    def with_codebook(self, state: Variables, codebook: Variables) -> Variables:
        """The state with its `codebook` collection replaced by the averaged one, for export."""
        return state | {"codebook": codebook}
