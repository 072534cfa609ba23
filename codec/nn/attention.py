"""A causal transformer layer that attends to a sliding window, with rotary positions."""

import math
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt32

from codec.nn.interface import Layer, Variables
from codec.nn.layers import declare, declare_bias, upcast
from codec.nn.padding import Lengths, Signal, within

Heads = Float[Array, "batch heads _steps size"]
_BLOCK = 256
"""Queries are scored at most this many at a time against the keys that they share, so the cost is linear in time."""
_FEW_STEPS = 4
"""A stream's ring has room for this many steps beside the window's earlier ones."""


class Cache(NamedTuple):
    """What a layer remembers of the `window - 1` steps before the next one, oldest first."""

    keys: Array
    """[batch, heads, window - 1, size], already rotated."""
    values: Array
    filled: Array
    """[batch]: how many of the last slots hold a step. It is below their number only early in a recording."""
    position: Array
    """[batch]: the next step's position, modulo 2 ** 32."""


class TransformerLayer(Layer):
    """Attention and then a GELU MLP, each between a layer norm and a learned scale. No matrix has a bias.

    The columns of `qkv_kernel` are the queries, the keys and the values, each head by head. Value `i` of a head is
    rotated together with value `i + size / 2`.
    """

    heads: int
    mlp_dim: int
    window: int
    """The steps that a step attends to, itself included."""
    rope_base: float = 10000.0
    layer_scale: float = 0.01
    """The value at which the scales of the two branches start."""

    @property
    def recurrent(self) -> bool:
        return True

    @nn.nowrap
    def initial_carry(self, params: Variables, rows: int) -> Variables:
        zeros = np.zeros((rows, self.heads, self.window - 1, len(params["qkv_kernel"]) // self.heads), np.float32)
        return Cache(zeros, zeros, np.zeros(rows, np.int32), np.zeros(rows, np.uint32))._asdict()  # type: ignore[arg-type]

    @nn.compact
    def __call__(self, x: Signal, lengths: Lengths = None) -> Signal:
        width = x.shape[-1]
        x = x if lengths is None else jnp.where(within(x, lengths), x, 0)
        attended = self._attend(self._linear("qkv", self._norm("attention", x), 3 * width))
        x += self._scaled("attention", self._linear("out", attended, width))
        hidden = jax.nn.gelu(self._linear("mlp_in", self._norm("mlp", x), self.mlp_dim), approximate=False)
        return x + self._scaled("mlp", self._linear("mlp_out", hidden, width))

    @nn.nowrap
    def _linear(self, name: str, x: Signal, features: int) -> Signal:
        shape, bound = (x.shape[-1], features), math.sqrt(3 / x.shape[-1])
        kernel = declare(self, f"{name}_kernel", shape, lambda key: jax.random.uniform(key, shape, "f4", -bound, bound))
        return x @ kernel.astype(x.dtype)

    @nn.nowrap
    def _norm(self, branch: str, x: Signal) -> Signal:
        width, wide = x.shape[-1], upcast(x)
        scale = declare(self, f"{branch}_norm_scale", (width,), lambda _: jnp.ones(width, jnp.float32))
        centred = wide - wide.mean(-1, keepdims=True)
        normed = centred * jax.lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + 1e-5)
        return (normed * scale + declare_bias(self, width, f"{branch}_norm_bias")).astype(x.dtype)

    @nn.nowrap
    def _scaled(self, branch: str, x: Signal) -> Signal:
        shape = x.shape[-1:]
        scale = declare(self, f"{branch}_scale", shape, lambda _: jnp.full(shape, self.layer_scale, jnp.float32))
        return x * scale.astype(x.dtype)

    @nn.nowrap
    def _attend(self, qkv: Signal) -> Signal:
        batch, steps, _ = qkv.shape
        queries, keys, values = qkv.reshape(batch, steps, 3, self.heads, -1).transpose(2, 0, 3, 1, 4)
        if self.streaming:
            return self._attend_in_a_stream(queries, keys, values).swapaxes(1, 2).reshape(batch, steps, -1)
        carrying = self.is_mutable_collection("carry") and not self.is_initializing()
        cache = self._cache(keys, carrying)
        span = self.get_variable("window", "span")
        start, stop = (0, steps) if span is None else span
        positions = cache.position[:, None, None] + (jnp.arange(steps, dtype=jnp.int32) - start).astype(jnp.uint32)
        queries, keys = rotate(jnp.stack([queries, keys]), positions, self.rope_base)
        keys, values = (_after(old, new, span) for old, new in ((cache.keys, keys), (cache.values, values)))
        if carrying:
            slots, taken = self.window - 1, jnp.asarray(stop - start, jnp.int32)
            after = Cache(
                keys=jax.lax.dynamic_slice_in_dim(keys, stop, slots, axis=2),
                values=jax.lax.dynamic_slice_in_dim(values, stop, slots, axis=2),
                filled=jnp.minimum(cache.filled + taken, slots),
                position=cache.position + taken.astype(jnp.uint32),
            )
            for name, value in after._asdict().items():
                self.put_variable("carry", name, value)
        attended = attend(queries, keys, values, self.window, start - cache.filled[:, None])
        return attended.swapaxes(1, 2).reshape(batch, steps, -1)

    @nn.nowrap
    def _attend_in_a_stream(self, queries: Heads, keys: Heads, values: Heads) -> Heads:
        """A stream keeps its keys and values in rings, where step `t` has slot `t % slots`, so that none is moved."""
        (batch, _, steps, size), slots = keys.shape, 1 << (self.window + _FEW_STEPS - 2).bit_length()
        empty = jnp.zeros_like(keys, shape=(batch, self.heads, slots, size))
        # A CPU multiplies by the keys several times faster if their slots are the last axis.
        start = Cache(empty.mT, empty, jnp.zeros(batch, jnp.int32), jnp.zeros(batch, jnp.uint32))
        old = Cache(*(self.get_variable("past", name, value) for name, value in start._asdict().items()))
        positions = old.position[:, None] + jnp.arange(steps, dtype=jnp.uint32)
        queries, keys = rotate(jnp.stack([queries, keys]), positions[:, None], self.rope_base)

        rows, written = jnp.arange(batch)[:, None], positions[:, -slots:] % slots
        after = Cache(
            keys=old.keys.at[rows, :, :, written].set(keys[:, :, -slots:].swapaxes(1, 2)),
            values=old.values.at[rows, :, written].set(values[:, :, -slots:].swapaxes(1, 2)),
            filled=jnp.minimum(old.filled + steps, self.window - 1),
            position=positions[:, -1] + 1,
        )
        for name, value in after._asdict().items():
            self.put_variable("past", name, value)

        if steps > _FEW_STEPS:  # The later ones may have replaced steps that the first ones need.
            earlier = (old.position[:, None] - jnp.arange(self.window - 1, 0, -1, dtype=jnp.uint32)) % slots
            pairs = (old.keys.mT, keys), (old.values, values)
            keys, values = (_after(ring[rows, :, earlier].swapaxes(1, 2), new, None) for ring, new in pairs)
            return attend(queries, keys, values, self.window, -old.filled[:, None])
        ages = ((positions[..., None] - jnp.arange(slots, dtype=jnp.uint32)) % slots).astype(jnp.int32)
        oldest = jnp.minimum(old.filled[:, None] + jnp.arange(steps), self.window - 1)
        return _weighted(queries, after.keys.mT, after.values, (ages <= oldest[..., None])[:, None])

    @nn.nowrap
    def _cache(self, keys: Heads, carrying: bool) -> Cache:
        """The cache that the layer was given, or an empty one for keys like these."""
        if self.has_variable("carry", "keys"):
            return Cache(*(self.get_variable("carry", name) for name in Cache._fields))
        # A cache that is not handed on needs no slots, and its rows can share one position.
        slots, rows = (self.window - 1, len(keys)) if carrying else (0, 1)
        zeros = jnp.zeros_like(keys, shape=(*keys.shape[:2], slots, keys.shape[3]))
        return Cache(zeros, zeros, jnp.zeros(rows, jnp.int32), jnp.zeros(rows, jnp.uint32))


def _after(cached: Heads, new: Heads, span: Array | None) -> Heads:
    """The new steps after the cached ones. In a window, the cached ones replace those before the span's start."""
    joined = jnp.concatenate([cached, new], axis=2)
    return joined if span is None else jax.lax.dynamic_update_slice_in_dim(joined, cached, span[0], axis=2)


def rotate(x: Float[Array, "*batch steps size"], positions: UInt32[Array, "... steps"], base: float) -> Array:
    """Rotary position embedding.

    A float32 product of position and frequency is off by 0.004 radians after an hour at 25 steps a second. Here an
    angle is an integer count of 2 ** -32 turns, whose overflow drops whole turns, so it is as good at any position.
    """
    half, wide = x.shape[-1] // 2, upcast(x)
    turns_a_step = base ** (-np.arange(half) / half) / (2 * np.pi)
    phases = positions[..., None] * np.round(turns_a_step * 2**32).astype(np.uint32)
    angles = phases.astype(jnp.int32).astype(wide.dtype) * (2 * math.pi / 2**32)
    cos, sin, first, second = jnp.cos(angles), jnp.sin(angles), wide[..., :half], wide[..., half:]
    return jnp.concatenate([first * cos - second * sin, first * sin + second * cos], axis=-1).astype(x.dtype)


def attend(queries: Heads, keys: Heads, values: Heads, window: int, first: Int[Array, "..."]) -> Heads:
    """Each query's attention to its last `window` steps, but to none before step `first`, which may differ by row.

    Steps are counted from the first query. The keys and values end with the last query, and may start earlier.
    `first` is broadcast against [batch, heads].
    """
    batch, heads, steps, size = queries.shape
    blocks = -(-steps // _BLOCK)
    block = -(-steps // blocks)
    earlier = keys.shape[2] - steps
    history = min(window - 1, earlier + (blocks - 1) * block)

    def in_blocks(x: Array, before: int) -> Array:
        """[batch, heads, blocks, before + block, size]: each block of steps, after the `before` that precede it."""
        if blocks == 1:
            return x[:, :, None]
        shifts = -(-before // block)
        padding = shifts * block - (x.shape[2] - steps), blocks * block - steps
        x = jnp.pad(x, ((0, 0), (0, 0), padding, (0, 0))).reshape(batch, heads, shifts + blocks, block, size)
        shifted = [x[:, :, shift : shift + blocks] for shift in range(shifts + 1)]
        return jnp.concatenate(shifted, axis=3)[:, :, :, -(before + block) :]

    starts = block * jnp.arange(blocks)[:, None, None]
    query_steps, key_steps = starts + jnp.arange(block)[:, None], starts + jnp.arange(-history, block)
    seen = (key_steps <= query_steps) & (key_steps > query_steps - window) & (key_steps >= first[..., None, None, None])
    attended = _weighted(in_blocks(queries, 0), in_blocks(keys, history), in_blocks(values, history), seen)
    return attended.reshape(batch, heads, -1, size)[:, :, :steps]


def _weighted(queries: Array, keys: Array, values: Array, seen: Array) -> Array:
    """The values, weighted by each query's attention to the keys that it sees."""
    scores = upcast(queries @ keys.mT) / math.sqrt(queries.shape[-1])
    weights = jax.nn.softmax(jnp.where(seen, scores, jnp.finfo(scores.dtype).min))
    return weights.astype(values.dtype) @ values
