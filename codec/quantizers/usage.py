"""How evenly a quantizer's codes are used."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int


def perplexity(usage: Float[Array, "*codebooks codes"]) -> Float[Array, "*codebooks"]:
    """The effective number of codes, from anything proportional to their counts."""
    return jnp.exp(jax.scipy.special.entr(usage / usage.sum(-1, keepdims=True)).sum(-1))


def perplexity_metrics(usage: Float[Array, "codebooks codes"]) -> dict[str, Array]:
    each = perplexity(usage)
    return {"perplexity": each.mean(), "lowest_perplexity": each.min()}


def mean_counts(
    codes: Int[Array, "batch frames codebooks"], active: Int[Array, "batch"], size: int
) -> Float[Array, "codebooks codes"]:
    """How often each code is chosen in an example, on average. An example counts only in the codebooks that it uses."""
    books = jnp.arange(codes.shape[-1])
    used = jnp.broadcast_to(books < active[:, None, None], codes.shape)
    return jnp.zeros((len(books), size), jnp.float32).at[books, codes].add(used / jnp.float32(len(codes)))


def batch_metrics(counts: Float[Array, "codebooks codes"]) -> dict[str, Array]:
    """From the counts of one batch, over the codebooks that it used. Unlike a moving average, they react at once.

    A batch may have fewer frames than there are codes. So usage is the number of different codes in it, as a share of
    the number that choosing evenly at random would give.
    """
    frames, size = counts.sum(-1), counts.shape[-1]
    used = frames > 0
    expected = size * (1 - (1 - 1 / size) ** frames)
    usage = jnp.where(used, jnp.minimum((counts > 0).sum(-1, dtype=counts.dtype) / expected, 1), 1)
    return {
        "usage": usage.mean(where=used),
        "lowest_usage": usage.min(),
        "batch_perplexity": perplexity(counts).mean(where=used),
    }
