"""The language model in integers, so that every device, batch size and JAX version gives the same frequencies.

Sums of integers do not depend on their order. This arithmetic is part of the `.ecdc` format: never change it.
"""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from codec.bitstream.language_network import BOUND
from codec.config.language import LanguageConfig

FRACTION = 8
"""Bits after the point in activations, biases and logits."""
TOTAL = 1 << 24
"""What the frequencies of a codebook add up to, which is the range coder's own precision."""
_LIMIT = BOUND << FRACTION
_COLUMN_SUM = (1 << 30) // _LIMIT
"""If a column's magnitudes add up to no more, its product with bounded activations fits in int32."""

Weights = Mapping[str, Any]


def _power_of_two(step: int) -> int:
    """The floor of 2 ** (24 - step / 256), from exact square roots."""
    value = 1 << ((24 << FRACTION) - step)
    for _ in range(FRACTION):
        value = math.isqrt(value)
    return value


_POWERS = np.array([_power_of_two(step) for step in range(1 << FRACTION)], np.int32)


def shapes(config: LanguageConfig, codebooks: int, size: int) -> dict[str, tuple[int, ...]]:
    """The shape of each integer weight, by name."""
    width, embedding = config.width, config.embedding
    kernels: dict[str, tuple[int, ...]] = {
        "summariser/input": (config.frames * embedding, width),
        "guesser/input": (embedding, width),
        "guesser/query": (width, embedding),
        "guesser/keys": (codebooks, embedding, size),
    }
    for part in ("summariser", "guesser"):
        for index in range(config.layers):
            kernels |= {f"{part}/expand_{index}": (width, 2 * width), f"{part}/mix_{index}": (width, width)}
    found = {
        "summariser/codes": (codebooks, size, embedding),
        "summariser/counts": (codebooks, width),
        "guesser/stages": (codebooks, width),
    }
    for name, shape in kernels.items():
        found |= {f"{name}/kernel": shape, f"{name}/bias": (*shape[:-2], shape[-1]), f"{name}/shift": (1,)}
    return found


def to_integers(params: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """The int16 weights that come nearest to the float ones of a `summariser` and a `guesser`."""

    def rounded(values: Any, bits: int, limit: int = (1 << 15) - 1) -> np.ndarray:
        return np.clip(np.rint(np.asarray(values, float) * 2.0**bits), -limit, limit).astype(np.int16)

    layers = {f"{part}/{name}": value for part in params for name, value in params[part].items()}
    layers["guesser/keys"] = {"kernel": layers["guesser/keys"], "bias": layers.pop("guesser/priors")}
    weights = {}
    for name, layer in layers.items():
        if not isinstance(layer, Mapping):
            weights[name] = rounded(layer, FRACTION, _LIMIT)
            continue
        size = np.abs(np.asarray(layer["kernel"], float))
        room = min((_COLUMN_SUM - size.shape[-2]) / (size.sum(-2).max() + 1e-9), (1 << 15) / (size.max() + 1e-9))
        shift = int(np.clip(np.log2(room), 1, 24))
        weights[f"{name}/kernel"] = rounded(layer["kernel"], shift)
        weights[f"{name}/bias"] = rounded(layer["bias"], FRACTION)
        weights[f"{name}/shift"] = np.array([shift], np.int16)
    return weights


def _bounded(x: Array) -> Array:
    return jnp.clip(x, -_LIMIT, _LIMIT)


def _shifted(x: Array, bits: Any) -> Array:
    """Divided by 2 ** bits, to the nearest."""
    return ((x >> (bits - 1)) + 1) >> 1


def _dense(weights: Weights, name: str, x: Array, which: Any = ...) -> Array:
    product = x @ jnp.asarray(weights[f"{name}/kernel"][which], jnp.int32)
    return _shifted(product, weights[f"{name}/shift"]) + weights[f"{name}/bias"][which]


def _blocks(weights: Weights, part: str, x: Array) -> Array:
    for index in range(sum(name.startswith(f"{part}/mix_") and name.endswith("/bias") for name in weights)):
        gate, value = jnp.split(_bounded(_dense(weights, f"{part}/expand_{index}", x)), 2, axis=-1)
        gated = _bounded(_shifted(jnp.maximum(gate, 0) * value, FRACTION))
        x = _bounded(x + _dense(weights, f"{part}/mix_{index}", gated))
    return x


def _vector(weights: Weights, codes: Array) -> Array:
    """The sum over the last axis of the codes' vectors. A code of -1 is absent."""
    picked = weights["summariser/codes"][jnp.arange(codes.shape[-1]), codes]
    return _bounded(jnp.sum(jnp.where(codes[..., None] < 0, 0, picked), axis=-2, dtype=jnp.int32))


@jax.jit
def summarise(weights: Weights, past: Int[Array, "*batch frames codebooks"]) -> Int[Array, "*batch width"]:
    """Summarise the codes of the frames before the present one, oldest first, with -1 before the start."""
    window = _vector(weights, past).reshape(*past.shape[:-2], -1)
    x = _dense(weights, "summariser/input", window) + weights["summariser/counts"][past.shape[-1] - 1]
    return _blocks(weights, "summariser", _bounded(x))


@jax.jit
def guess(
    weights: Weights, summary: Int[Array, "*batch width"], known: Int[Array, "*batch codebooks"]
) -> Int[Array, "*batch codes"]:
    """The odds of a frame's first unknown code. `known` has -1 from there on, in all rows alike."""
    stage = jnp.sum(known.reshape(-1, known.shape[-1])[0] >= 0)
    x = _dense(weights, "guesser/input", _vector(weights, known)) + summary + weights["guesser/stages"][stage]
    query = _bounded(_dense(weights, "guesser/query", _blocks(weights, "guesser", _bounded(x))))
    logits = _dense(weights, "guesser/keys", query, stage)
    below = jnp.clip(logits.max(-1, keepdims=True) - logits, 0, 25 << FRACTION)
    return jnp.asarray(_POWERS)[below & ((1 << FRACTION) - 1)] >> (below >> FRACTION)


def shares(odds: Any) -> Any:
    """Each code's part of `TOTAL`, rounded down and at least 1, from odds in 64 bits."""
    return odds * (TOTAL - odds.shape[-1]) // odds.sum(-1, keepdims=True) + 1


def frequencies(odds: Any) -> np.ndarray:
    """Integer frequencies that sum to `TOTAL`: code 0 gets what the shares leave. NumPy does this, for its 64 bits."""
    table = shares(np.asarray(odds).astype(np.int64))
    table[..., 0] += TOTAL - table.sum(-1)
    return table
