"""The arithmetic of one codebook: search, statistics and k-means."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from codec.nn.kernels import platforms

KMEANS_ITERATIONS = 10


def nearest(centroids: Float[Array, "codes dim"], frames: Float[Array, "frames dim"]) -> Int[Array, "frames"]:
    # GPUs and TPUs multiply in reduced precision by default, which flips near-tied codes.
    products = jnp.einsum("fd,cd->fc", frames, centroids, precision="highest")
    distances = jnp.sum(jnp.square(centroids), -1) - 2 * products
    return platforms.choose(distances, cpu=_by_two_minima, gpu=_by_argmin)


def nearest_on_a_cpu(centroids: Array, squared_norms: Array, frames: Array) -> Array:
    """For a few frames, where the norms would cost as much as the search, and asking for precision slows it."""
    return _by_two_minima(squared_norms - 2 * jnp.einsum("fd,cd->fc", frames, centroids))


def _by_argmin(distances: Array) -> Array:
    return jnp.argmin(distances, -1).astype(jnp.int32)


def _by_two_minima(distances: Array) -> Array:
    """15 times as fast as argmin on a CPU. The first of equals wins, and NaN gives code 0."""
    farther = distances > distances.min(-1, keepdims=True)
    return jnp.where(farther, jnp.inf, jnp.arange(distances.shape[-1], dtype=jnp.float32)).min(-1).astype(jnp.int32)


def statistics(
    frames: Float[Array, "frames dim"], codes: Int[Array, "frames"], size: int
) -> tuple[Float[Array, "codes"], Float[Array, "codes dim"]]:
    """Each code's share of the frames and the matching sum. Both are means over frames, so pieces average."""
    usage = jax.ops.segment_sum(jnp.ones_like(frames[:, 0]), codes, size)
    return usage / len(frames), jax.ops.segment_sum(frames, codes, size) / len(frames)


def means(usage: Array, sums: Array, fallback: Array) -> Array:
    """Centroids from statistics. A code with no usage to speak of keeps `fallback`."""
    used = usage[..., None] > 1e-20
    return jnp.where(used, sums / jnp.where(used, usage[..., None], 1), fallback)


def kmeans(key: Array, frames: Float[Array, "frames dim"], size: int) -> Float[Array, "codes dim"]:
    order = jax.random.permutation(key, len(frames))

    def improve(_: Array, centroids: Array) -> Array:
        return means(*statistics(frames, nearest(centroids, frames), size), centroids)

    return jax.lax.fori_loop(0, KMEANS_ITERATIONS, improve, frames[order[jnp.arange(size) % len(frames)]])
